"""`mskmri export`: the checked model files, a zip of the bundle, and what `monai-deploy package` needs."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from mskmri.config.workflows import BUNDLES
from mskmri.console import command, log
from mskmri.errors import UserError
from mskmri.files import read_json, shipped, write_json
from mskmri.inference.runtime import DESCRIPTION, embedded_description, runnable
from mskmri.model.profile import MEASURES
from mskmri.model.trained import PATH_SETTINGS, Model
from mskmri.reports.metrics import Outcomes, summarise
from mskmri.tools import wheels
from mskmri.tools.export import graphs

INT8 = "model.int8.onnx"
_WORKFLOWS = ("train.json", "evaluate.json", "inference.json")
_PRIVATE = (*PATH_SETTINGS, "pretrained")
_LOCAL_PATH = re.compile(r"""(?:^|(?<!\+ )["'])(?:/\w|~/|[A-Za-z]:\\)""")


def export_bundle(
    bundle: Path,
    *,
    int8: bool = False,
    dataset_dir: Path | None = None,
    labels: Path | None = None,
    max_auc_loss: float = 0.01,
) -> None:
    """Write `models/model.ts`, `models/model.onnx` and `export/`. Nothing is written unless every check passes."""
    model = Model.in_bundle(bundle).require_trained()
    model.description["recipe"] = {key: value for key, value in model.recipe.items() if _without_paths(value) == value}
    if int8:
        from mskmri.tools.export import int8 as quantisation

        if dataset_dir is None:
            raise UserError(
                "--int8 calibrates on your training exams and is checked on validation. Give --dataset_dir."
            )
        train, val = quantisation.splits_of(model, dataset_dir, labels)

    with tempfile.TemporaryDirectory(prefix=".export-", dir=bundle) as scratch:
        copy = Path(scratch, model.description["name"])
        _copy_without_private_parts(model, bundle, copy)
        files = [copy / "models/model.ts", copy / "models/model.onnx"]
        network = runnable(model)
        _write_graphs(files, network, model, copy / "configs")
        differences = graphs.verify(model, files)
        for name, difference in differences.items():
            log.info(
                f"{name} agrees with PyTorch to {difference:.1e} at {', '.join(map(str, graphs.SLICE_COUNTS))} slices."
            )

        cost = None
        if int8:
            files.append(copy / "models" / INT8)
            quantisation.quantise(files[1], files[2], model, train, transformer=network.encoders()[0].has_tokens)
            cost = quantisation.measure(files[2], model, val)
            _accept(cost, max_auc_loss)
            graphs.describe_onnx(files[2], model.description | {"int8": cost})
        elif (earlier := bundle / "models" / INT8).exists() and (cost := _int8_cost(earlier, model)):
            shutil.copyfile(earlier, copy / "models" / INT8)

        export = _package(model, copy, int8=cost, checks=differences)
        if Model.in_bundle(bundle).identity != model.identity:
            raise UserError(f"the model in {bundle} changed during the export. Run it again.")
        (bundle / "export").mkdir(exist_ok=True)
        shutil.rmtree(bundle / "export/deploy", ignore_errors=True)
        written = [path.replace(bundle / path.parent.name / path.name) for path in (*files, *sorted(export.iterdir()))]
    log.info("\n  ".join(["Wrote:", *map(str, written)]))
    log.info(f"Next:\n  {command('mskmri', 'deploy', '-m', bundle, '-i', 'DICOM', '-o', 'OUT')}")
    log.info(f"  {command('mskmri', 'label', bundle, '--studies', 'EXAMS')}")


def _package(model: Model, copy: Path, **measured: Any) -> Path:
    """Add the wheel and the model card to `copy`, and make the `export` folder beside it."""
    export, wheel = copy.with_name("export"), wheels.own_wheel(copy / "wheels")
    card = _render("model_card.md", model=model, wheel=wheel.name, **measured, **_card_facts(model))
    (copy / "docs/README.md").write_text(card, encoding="utf-8")
    _lay_out_deploy(export / "deploy", model, copy, wheel)
    (export / "model_card.md").write_text(card, encoding="utf-8")
    with zipfile.ZipFile(export / f"{copy.name}.zip", "w", strict_timestamps=False) as archive:
        for path in sorted(copy.rglob("*")):
            archive.write(path, path.relative_to(copy.parent))
    return export


def _copy_without_private_parts(model: Model, bundle: Path, copy: Path) -> None:
    """Named files only, so that no split, run or earlier model comes along. Paths go back to their defaults."""
    (copy / "docs").mkdir(parents=True)
    write_json(copy / "models" / DESCRIPTION, model.description)
    for name in _WORKFLOWS:
        config, untouched = (
            read_json(bundle / "configs" / name),
            read_json(shipped("bundles") / BUNDLES["knee"] / "configs" / name),
        )
        config |= {key: untouched[key] for key in _PRIVATE if key in untouched and isinstance(config.get(key), str)}
        write_json(copy / "configs" / name, _without_paths(config))
    for name in ("configs/metadata.json", "configs/logging.conf", "LICENSE", "models/model.pt"):
        if (bundle / name).exists():
            shutil.copyfile(bundle / name, copy / name)


def _without_paths(config: Any) -> Any:
    if isinstance(config, dict):
        return {key: _without_paths(value) for key, value in config.items()}
    if isinstance(config, list):
        return [_without_paths(item) for item in config]
    return None if isinstance(config, str) and _LOCAL_PATH.search(config) else config


def _write_graphs(files: list[Path], network: Any, model: Model, configs: Path) -> None:
    literal = {"network_def": model.description["network"], "preprocessing": model.description["preprocessing"]}
    embedded = {name: read_json(configs / name) for name in (*_WORKFLOWS, "metadata.json")}
    embedded["inference.json"] |= literal  # a host that has only this file cannot look into models/
    try:
        graphs.write_torchscript(files[0], network, embedded | {DESCRIPTION: model.description})
        graphs.write_onnx(files[1], network, model)
    except (UserError, OSError):
        raise
    except Exception as error:  # each exporter has its own kinds
        raise UserError(
            f"{model.backbone} cannot be exported ({' '.join(str(error).split())[:300]}). "
            "The bundle itself still runs inference, `mskmri deploy` and `mskmri label`."
        ) from error


def _int8_cost(path: Path, model: Model) -> dict[str, Any] | None:
    """What an earlier export measured, if that was of this model."""
    description = embedded_description(path)
    return description.get("int8") if Model(description).identity == model.identity else None


def _accept(cost: dict[str, Any], max_auc_loss: float) -> None:
    found = (
        f"on {cost['exams']} validation exams the AUC goes from {cost['auc_float']:.4f} to {cost['auc']:.4f}, a "
        f"probability changes by at most {cost['largest_change']:.3f}, and {cost['flipped_decisions']} decisions flip"
    )
    if not cost["auc_float"] - cost["auc"] <= max_auc_loss + 1e-12:
        raise UserError(
            f"int8 is refused: {found}. That is more than --max_auc_loss {max_auc_loss:g}; export without --int8."
        )
    log.info(f"{INT8}: {found}.")


def _render(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("mskmri.tools.export")
    options: dict[str, Any] = {"trim_blocks": True, "keep_trailing_newline": True, "undefined": jinja2.StrictUndefined}
    return (
        jinja2.Environment(loader=loader, autoescape=template.endswith(".md"), **options)
        .get_template(template)
        .render(values)
    )


def _card_facts(model: Model) -> dict[str, Any]:
    labels, probabilities = (np.array(model.description["validation"][key]) for key in ("labels", "probabilities"))
    outcomes = Outcomes(model.classes, labels, model.decision(probabilities), probabilities, np.arange(len(labels)))
    return {"validation": summarise(outcomes, count=0), "measures": MEASURES}


def _lay_out_deploy(folder: Path, model: Model, copy: Path, wheel: Path) -> None:
    shutil.copytree(copy, folder / "models" / copy.name, ignore=shutil.ignore_patterns("*.ts", "*.onnx", "wheels"))
    (folder / "app").mkdir()
    shutil.copyfile(wheel, folder / "app" / wheel.name)
    (folder / "app/__main__.py").write_text(_render("deploy_main.py.txt", wheel=wheel.name))
    needed = [*wheels.requirements(), *wheels.requirements("deploy"), f"timm=={metadata.version('timm')}"]
    (folder / "app/requirements.txt").write_text("".join(f"{line}\n" for line in needed))
    (folder / "app.yaml").write_text(_render("app.yaml", model=model))
