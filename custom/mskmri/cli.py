"""The `mskmri` command. Each subcommand imports what it needs, so that `--help` answers at once."""

from __future__ import annotations

import argparse
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from mskmri import __version__
from mskmri.config.workflows import BUNDLES, find_bundle, find_overlay, init_bundle
from mskmri.errors import Cause, UserError, user_error_behind
from mskmri.spelling import BOOLEANS

Arguments = argparse.Namespace
_ACCEPT = f"score in spite of these, with a note: all, or some of {','.join(Cause)}"
_OVERRIDES = "Any other --name value is passed on to the bundle's training config, such as --epochs 5."


def _require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UserError(
            f"{extra} is not set up here. Run `mskmri install {extra}`, or `make {extra}-env` in a checkout."
        )


def true_or_false(word: str) -> bool:
    if word.lower() not in BOOLEANS:
        raise ValueError(word)
    return BOOLEANS[word.lower()]


def _demo(arguments: Arguments) -> None:
    from mskmri.tools.demo import run_demo

    run_demo(arguments.folder)


def _init(arguments: Arguments) -> None:
    from mskmri.console import command, workflow_command

    init_bundle(arguments.name, arguments.folder)
    print(f"Copied {arguments.name} and the overlays to {arguments.folder}. Next:")
    print(f"  {command('mskmri', 'check', 'DATA', '--bundle', arguments.folder)}")
    print(f"  {workflow_command(arguments.folder, 'train', '--dataset_dir', 'DATA')}")


def _check(arguments: Arguments) -> None:
    bundle = find_bundle(arguments.bundle)
    overlays = [find_overlay(name, bundle) for name in arguments.overlays]
    from mskmri.tools.check import check_dataset

    check_dataset(arguments.data, bundle, arguments.output_dir, overlays, **arguments.overrides)


def _threshold(arguments: Arguments) -> None:
    from mskmri.model.saving import set_threshold
    from mskmri.model.verdicts import verdicts

    point = arguments.operating_point, arguments.operating_class, arguments.target_sensitivity
    print(verdicts(set_threshold(arguments.bundle, arguments.finding, *point)))
    print("Export it again if you had.")


def _export(arguments: Arguments) -> None:
    from mskmri.tools.export.package import export_bundle

    options = {key: getattr(arguments, key) for key in ("int8", "dataset_dir", "labels", "max_auc_loss")}
    export_bundle(arguments.bundle, **options)


def _deploy(arguments: Arguments) -> None:
    _require("holoscan", "deploy")
    os.environ.setdefault("HOLOSCAN_LOG_LEVEL", "ERROR")
    from mskmri.apps.deploy import run_application

    options = {"series": arguments.series, "explain": arguments.explain, "accept": Cause.named(arguments.accept)}
    run_application(arguments.model, arguments.input, arguments.output, **options)


def _label(arguments: Arguments) -> None:
    _require("monailabel", "label")
    from mskmri.apps.label.server import serve

    options = {key: getattr(arguments, key) for key in ("host", "port", "labels_dir", "overrides")}
    serve(arguments.bundles, arguments.studies, accept=Cause.named(arguments.accept), **options)


def _watch(arguments: Arguments) -> None:
    if importlib.util.find_spec("highdicom") is None:
        raise UserError("DICOM reports need `pip install highdicom`, which on this Python needs a C++ compiler.")
    from mskmri.apps.watch.watcher import watch

    options = {key: getattr(arguments, key) for key in ("send_to", "explain", "backlog")}
    watch(arguments.bundles, arguments.orthanc, arguments.state_dir, accept=Cause.named(arguments.accept), **options)


def _health(arguments: Arguments) -> None:
    from mskmri.apps.watch.health import check_health

    print(check_health(arguments.state_dir))


def _drift(arguments: Arguments) -> None:
    from mskmri.apps.watch.drift import write_drift

    write_drift(arguments.state_dir, arguments.output_dir)


def _compare(arguments: Arguments) -> None:
    bundle = find_bundle(arguments.bundle)
    from mskmri.tools.compare.rows import parse_rows

    rows = parse_rows([*arguments.sets, *arguments.rows], bundle)
    from mskmri.tools.compare.runner import compare

    options = {key: getattr(arguments, key) for key in ("folds", "split", "ensemble", "overrides")}
    compare(arguments.data, bundle, rows, arguments.output_dir, **options)


def _crossvalidate(arguments: Arguments) -> None:
    bundle = find_bundle(arguments.bundle)
    overlays = [find_overlay(name, bundle) for name in arguments.overlays]
    from mskmri.tools.compare.rows import Row
    from mskmri.tools.compare.runner import cross_validate

    row = Row("Cross-validation", "", overlays)
    cross_validate(arguments.data, bundle, row, arguments.output_dir, arguments.folds, arguments.overrides)


def _cache(arguments: Arguments) -> None:
    from mskmri.datasets.upkeep import manage

    print(manage(arguments.cache_dir, arguments.clear))


def _install(arguments: Arguments) -> None:
    from mskmri.tools.install import install

    install(arguments.extra)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mskmri",
        description="MONAI bundles that classify knee and shoulder MRI exams. For research only.",
        epilog="Training, evaluation and inference run through `python -m monai.bundle run`.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[Arguments], None], summary: str, takes_settings: bool = False) -> Callable:
        epilog = _OVERRIDES if takes_settings else None
        own = commands.add_parser(
            run.__name__[1:], help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        own.set_defaults(run=run, parser=own, takes_settings=takes_settings)
        return own.add_argument

    add = command(_demo, "draw phantoms, then train and evaluate both bundles on them")
    add("folder", nargs="?", type=Path, default=Path("demo"), help="where everything goes (default: demo)")

    add = command(_init, "copy a bundle and the overlays out of the package")
    add("name", choices=list(BUNDLES.values()))
    add("folder", type=Path, help="it becomes the bundle")

    add = command(_check, "audit a dataset before training", takes_settings=True)
    add("data", type=Path, help="the dataset's folder")
    add("--bundle", required=True, help="a bundle's folder or name")
    add("--overlays", nargs="+", default=[], metavar="NAME", help="those that training will use")
    add(
        "--output_dir", "-o", type=Path, default=Path("check"), help="for the table and contact sheets (default: check)"
    )

    add = command(_threshold, "choose another operating point for a trained bundle, on its validation scores")
    add("bundle", type=Path)
    add("--operating_point", choices=["youden", "accuracy", "sensitivity"], required=True)
    add("--target_sensitivity", type=float, default=0.9, help="(default: 0.9)")
    add("--finding", help="the one to change, where there are several (default: all)")
    add("--operating_class", help="the class that the threshold is for, where there are more than two")

    add = command(_export, "write TorchScript, ONNX, a zip of the bundle and the Deploy package")
    add("bundle", type=Path)
    add("--int8", action="store_true", help="also write models/model.int8.onnx; needs --dataset_dir")
    add("--dataset_dir", type=Path, help="the training dataset")
    add("--labels", type=Path, help="its table, if that is not the one used in training")
    add("--max_auc_loss", type=float, default=0.01, help="refuse int8 that loses more validation AUC (default: 0.01)")

    add = command(_deploy, "run the MONAI Deploy application: DICOM studies in, structured reports out")
    add("--model", "-m", type=Path, help="a trained bundle, or an exported .ts or .onnx file")
    add("--input", "-i", type=Path, help="a study, or a folder of studies")
    add("--output", "-o", type=Path)
    add("--series", help="a series' number or description, in place of the bundle's rules")
    add("--accept", default=os.environ.get("MSKMRI_ACCEPT", ""), help=_ACCEPT)
    explain = {"nargs": "?", "const": "true", "default": os.environ.get("MSKMRI_EXPLAIN") or "false"}
    add("--explain", type=true_or_false, help="add a series of heatmaps", **explain)

    add = command(_label, "start the MONAI Label app", takes_settings=True)
    add("bundles", nargs="+", type=Path, metavar="BUNDLE", help="a bundle, or an exported file in its models folder")
    add("--studies", required=True, help="a folder of exams, or a DICOMweb URL")
    add("--host", default="127.0.0.1", help="(default: 127.0.0.1; the server has no login)")
    add("--port", type=int, default=8000, help="(default: 8000)")
    add("--accept", default="", help=_ACCEPT)
    add("--labels_dir", type=Path, help="where labels are kept (default: STUDIES/labels, or your user data folder)")

    add = command(_watch, "score each study that reaches an Orthanc server, and store the results there")
    add("bundles", nargs="+", type=Path, metavar="BUNDLE", help="a trained bundle, or an exported file")
    add("--orthanc", required=True, metavar="URL", help="a login goes in ORTHANC_USERNAME and ORTHANC_PASSWORD")
    add("--state_dir", type=Path, required=True, metavar="DIR", help="for the audit log")
    add("--send_to", metavar="MODALITY", help="have Orthanc send results on to this one of its DicomModalities")
    add("--backlog", action="store_true", help="also score the studies that Orthanc already has")
    add("--explain", type=true_or_false, nargs="?", const=True, default=True, help="add heatmaps (default: true)")
    add("--accept", default="", help=_ACCEPT)

    add = command(_health, "say whether a watcher is well, and exit with 1 if it is not")
    add("state_dir", type=Path)

    add = command(_drift, "draw a watcher's results by week and scanner")
    add("state_dir", type=Path)
    add("--output_dir", "-o", type=Path, default=Path("drift"), help="(default: drift)")

    summary = "score every exam with a model that never saw its patient, and list doubtful labels"
    add = command(_crossvalidate, summary, takes_settings=True)
    add("data", type=Path, help="the dataset's folder")
    add("--bundle", required=True, help="a bundle's folder or name")
    add("--overlays", nargs="+", default=[], metavar="NAME", help="the recipe, such as recommended")
    add("--folds", type=int, default=5, help="(default: 5)")
    add("--output_dir", "-o", type=Path, default=Path("crossvalidation"), help="(default: crossvalidation)")

    add = command(_compare, "train several systems on the same splits, and tabulate them", takes_settings=True)
    add("data", type=Path, help="the dataset's folder")
    add("--bundle", required=True, help="a bundle's folder or name")
    rows = "each is `default`, or overlays and name=value settings joined by +. The first is the reference"
    add("--rows", "--overlays", nargs="+", default=[], metavar="ROW", help=rows)
    sets = "knee_ablation, knee_backbones, knee_systems, knee_planes, shoulder_systems or beyond"
    add("--set", dest="sets", nargs="+", default=[], metavar="SET", help=sets)
    add("--folds", type=int, help="cross-validate by patient, leaving any test split untouched")
    add("--split", choices=["test", "val"], default="test", help="what is scored without --folds (default: test)")
    add("--ensemble", action="store_true", help="keep each row's folds as one trained bundle")
    add("--output_dir", "-o", type=Path, default=Path("comparison"), help="(default: comparison)")

    add = command(_cache, "show the cache's size, and remove what is outdated")
    add("--clear", action="store_true", help="remove all of it")
    add("--cache_dir", type=Path, help="as given to training (default: your user cache folder)")

    add = command(_install, "add MONAI Deploy, MONAI Label or XGBoost to this environment")
    add("extra", choices=["deploy", "label", "xgboost"])
    return parser


def _parse(argv: Sequence[str] | None) -> Arguments:
    """An unknown `--name value` is a setting of the bundle's, and `--name` alone is true."""
    parser = _parser()
    first, rest = parser.parse_known_args(argv)
    flags = {word.partition("=")[0] for word in rest if word.startswith("--") and first.takes_settings}
    for flag in flags:
        first.parser.add_argument(flag, dest=flag, nargs="?", const="true", action="append", help=argparse.SUPPRESS)
    arguments, rest = parser.parse_known_args(argv)
    if rest:
        first.parser.error(f"unrecognised argument: {rest[0]}")
    arguments.overrides = {}
    for flag in sorted(flags):
        from mskmri.config.settings import from_text

        name, (text, *more) = flag[2:].replace("-", "_"), getattr(arguments, flag)
        if more or name in arguments.overrides:
            first.parser.error(f"--{name} is given twice")
        arguments.overrides[name] = from_text(name, text)
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    log = logging.getLogger("mskmri")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stdout)], False
    log.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", "Current stack size")  # Holoscan's, whenever MONAI is imported beside it
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        print("\nInterrupted. Finished epochs and rows are kept.", file=sys.stderr)
        return 130
    except Exception as error:
        cause = user_error_behind(error) or (error if isinstance(error, OSError) and error.filename else None)
        if cause is None:
            raise
        print(f"\nerror: {cause}", file=sys.stderr)
        return 1
    return 0
