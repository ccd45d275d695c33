"""`mskmri export`: the checked model files, a zip of the bundle, and what `monai-deploy package` needs."""

from __future__ import annotations

import shutil
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from mskmri.console import command, log
from mskmri.datasets.findings import output_names
from mskmri.errors import UserError
from mskmri.files import file_sha256, read_json, write_json
from mskmri.inference.runtime import DESCRIPTION, embedded_description
from mskmri.model import store
from mskmri.model.description import Description
from mskmri.model.profile import MEASURES
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder
from mskmri.reports.metrics import Outcomes, summarise
from mskmri.tools import wheels
from mskmri.tools.export import graphs, privacy

_NOTHING_WRITTEN = "Nothing was written. Export without --int8."
INT8 = "model.int8.onnx"
_WORKFLOWS = ("train.json", "evaluate.json", "inference.json")
_OUTPUTS = {"evaluate.json": "eval", "inference.json": "predictions"}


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
    folder, recipe = OutputFolder(bundle), model.description.recipe
    model.description.recipe = {key: value for key, value in recipe.items() if privacy.without_paths(value) == value}
    folder.require_free("models/model.ts", "models/model.onnx", "export/model_card.md")
    if int8:
        from mskmri.tools.export import int8 as quantisation

        if dataset_dir is None:
            raise UserError(
                "--int8 calibrates on your training exams and is checked on validation. Give --dataset_dir."
            )
        train, val = quantisation.splits_of(model, dataset_dir, labels)

    with tempfile.TemporaryDirectory(prefix=".export-", dir=bundle) as scratch:
        copy = Path(scratch, model.description.name)
        _copy_without_private_parts(model, bundle, copy)
        files = [copy / "models/model.ts", copy / "models/model.onnx"]
        _write_graphs(files, model, copy / "configs")
        differences = graphs.verify(model, files)
        counts = ", ".join(map(str, graphs.slice_counts(model)))
        for name, difference in differences.items():
            log.info(f"{name} agrees with PyTorch to {difference:.1e} at {counts} slices.")

        cost = None
        if int8:
            files.append(copy / "models" / INT8)
            quantisation.quantise(files[1], files[2], model, train)
            graphs.describe_onnx(files[2], model.description.to_json())
            cost = quantisation.measure(files[2], model, val)
            _accept(cost, max_auc_loss)
            graphs.describe_onnx(files[2], model.description.to_json() | {"int8": cost})
        elif folder.matching(f"models/{INT8}") and (cost := _int8_cost(bundle / "models" / INT8, model)):
            shutil.copyfile(bundle / "models" / INT8, copy / "models" / INT8)

        export = _package(model, copy, int8=cost, checks=differences)
        exported = sorted(path.name for path in export.iterdir())
        new = {f"models/{path.name}": path for path in files}
        new |= {path.relative_to(scratch).as_posix(): path for path in export.rglob("*") if path.is_file()}
        with store.locked(bundle):
            if Model.in_bundle(bundle).identity != model.identity:
                raise UserError(f"the model in {bundle} changed during the export. Run it again.")
            folder.require_free(*new)
            folder.remove("export/*")
            for name, path in new.items():
                with folder.writing(name) as target:
                    path.replace(target)
    written = [*(bundle / "models" / path.name for path in files), *(bundle / "export" / name for name in exported)]
    log.info("\n  ".join(["Wrote:", *map(str, written)]))
    if not model.is_proven:
        log.info("The model is unproven, so these files score nothing without --accept unproven.")
    log.info(f"Next:\n  {command('mskmri', 'deploy', '-m', bundle, '-i', 'DICOM', '-o', 'OUT')}")
    log.info(f"  {command('mskmri', 'label', bundle, '--studies', 'EXAMS')}")


def _package(model: Model, copy: Path, **measured: Any) -> Path:
    """Add the wheel and the model card to `copy`, and make the `export` folder beside it."""
    export, wheel = copy.with_name("export"), wheels.own_wheel(copy / "wheels")
    card = _render("model_card.md", model=model, wheel=wheel.name, **measured, **_card_facts(model))
    (copy / "docs/README.md").write_text(card, encoding="utf-8")
    _lay_out_deploy(export / "deploy", model, copy, wheel)
    (export / "model_card.md").write_text(card, encoding="utf-8")
    inside = OutputFolder(copy)  # so that the unzipped bundle can be trained and exported again
    for path in sorted(copy.glob("models/model.*")):
        inside.record(f"models/{path.name}", file_sha256(path))
    with zipfile.ZipFile(export / f"{copy.name}.zip", "w", strict_timestamps=False) as archive:
        for path in sorted(copy.rglob("*")):
            archive.write(path, path.relative_to(copy.parent))
    return export


def _copy_without_private_parts(model: Model, bundle: Path, copy: Path) -> None:
    """Named files only, so that no split, run or earlier model comes along. Paths go back to their defaults."""
    (copy / "docs").mkdir(parents=True)
    write_json(copy / "models" / DESCRIPTION, model.description.to_json())
    for name in _WORKFLOWS:
        config = privacy.shareable(read_json(bundle / "configs" / name))
        if name in _OUTPUTS and not config["output_dir"]:
            config["output_dir"] = _OUTPUTS[name]
        write_json(copy / "configs" / name, config)
    if (bundle / "scripts").is_dir():
        shutil.copytree(bundle / "scripts", copy / "scripts", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("configs/metadata.json", "configs/logging.conf", "LICENSE", "models/model.pt"):
        if (bundle / name).exists():
            shutil.copyfile(bundle / name, copy / name)


def _write_graphs(files: list[Path], model: Model, configs: Path) -> None:
    literal = {"network_def": model.description.network, "preprocessing": model.description.preprocessing}
    literal["inferer"] = {"_target_": "mskmri.Guard", **model.limits()}
    embedded = {name: read_json(configs / name) for name in (*_WORKFLOWS, "metadata.json")}
    embedded["inference.json"] |= literal  # a host that has only this file cannot look into models/
    try:
        graphs.write_torchscript(files[0], model, embedded | {DESCRIPTION: model.description.to_json()})
        graphs.write_onnx(files[1], model)
    except (UserError, OSError):
        raise
    except Exception as error:  # each exporter has its own kinds
        raise UserError(
            f"{model.backbone} cannot be exported ({' '.join(str(error).split())[:300]}). "
            "The bundle itself still runs inference, `mskmri deploy` and `mskmri label`."
        ) from error


def _int8_cost(path: Path, model: Model) -> dict[str, Any] | None:
    """What an earlier export measured, if that was of this model."""
    description = Description.from_json(embedded_description(path), path)
    return description.int8 if description.identity == model.identity else None


def _accept(cost: dict[str, Any], max_auc_loss: float) -> None:
    found = (
        f"on {cost['exams']} validation exams the AUC goes from {cost['auc_float']:.4f} to {cost['auc']:.4f}, a "
        f"probability changes by at most {cost['largest_change']:.3f}, and {cost['flipped_decisions']} decisions flip"
    )
    if not cost["auc_float"] - cost["auc"] <= max_auc_loss + 1e-12:
        raise UserError(f"int8 loses more AUC than --max_auc_loss {max_auc_loss:g}: {found}. {_NOTHING_WRITTEN}")
    if cost["newly_unfamiliar"] > 0.02 * cost["exams"]:
        raise UserError(
            f"int8 is refused: it would find {cost['newly_unfamiliar']} of {cost['exams']} validation exams "
            f"unfamiliar that the exact model scores. {_NOTHING_WRITTEN}"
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
    validation = {}
    for finding in model.findings:
        scores, labels = finding.validation.arrays()
        outcomes = Outcomes(finding.classes, labels, finding.decision(scores), scores, np.arange(len(labels)))
        validation[finding.name] = summarise(outcomes, count=0)
    return {"validations": validation, "measures": MEASURES, "outputs": output_names(model.label_columns)}


def _lay_out_deploy(folder: Path, model: Model, copy: Path, wheel: Path) -> None:
    shutil.copytree(copy, folder / "models" / copy.name, ignore=shutil.ignore_patterns("*.ts", "*.onnx", "wheels"))
    (folder / "app").mkdir()
    shutil.copyfile(wheel, folder / "app" / wheel.name)
    (folder / "app/__main__.py").write_text(_render("deploy_main.py.txt", wheel=wheel.name))
    needed = dict.fromkeys(
        [*wheels.requirements(), *wheels.requirements("deploy"), f"timm=={metadata.version('timm')}"]
    )
    (folder / "app/requirements.txt").write_text("".join(f"{line}\n" for line in needed))
    (folder / "app.yaml").write_text(_render("app.yaml", model=model))
