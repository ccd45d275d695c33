"""Writing a trained model into a bundle, and changing its threshold afterwards."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from mskmri.datasets.findings import output_names
from mskmri.errors import UserError
from mskmri.files import file_sha256, read_json, replacing, shipped, write_csv, write_json
from mskmri.model import store
from mskmri.model.building import component_name
from mskmri.model.decision import OPERATING_POINT, operating_points
from mskmri.model.trained import Model

SPLIT_COLUMNS = ("exam", "series", "patient_id", "label", "split", "fingerprint", "reason")


def save_model(bundle: Path, source: Path, model: Model, network: torch.nn.Module, config: dict | None) -> None:
    """Make `bundle` a trained copy of the bundle `source`, which may be itself. Sets the weights' hash in `model`.

    Args:
        config: the train.json that describes the model. None leaves the source's.
    """
    store.require_room(bundle, source)
    with store.publishing(bundle) as scratch:
        store.copy_bundle(source, scratch)
        with replacing(scratch / "models/model.pt") as file, file.open("wb") as stream:
            torch.save({key: value.cpu() for key, value in network.state_dict().items()}, stream)
        model.description.weights_sha256 = file_sha256(scratch / "models/model.pt")
        write_json(scratch / "models/model.json", model.description.to_json())
        write_json(scratch / "models/dataset.json", model.dataset)
        write_csv(scratch / "models/split.csv", SPLIT_COLUMNS, model.split)
        meta = _describing(read_json(source / "configs/metadata.json"), model, in_words=config is not None)
        if meta != read_json(source / "configs/metadata.json"):
            write_json(scratch / "configs/metadata.json", meta)
        if config is not None:
            as_written = json.loads(json.dumps(config | {"run": "%training"}).replace("::", "#"))
            write_json(scratch / "configs/train.json", as_written)


def _describing(meta: dict[str, Any], model: Model, *, in_words: bool) -> dict[str, Any]:
    """Hosts take the class names and the slice size from the metadata."""
    formats, description = meta["network_data_format"], model.description
    formats["inputs"]["image"]["spatial_shape"] = ["*", *description.input_size]
    outputs = output_names(model.label_columns)
    formats["outputs"]["pred"]["num_channels"] = len(outputs)
    formats["outputs"]["pred"]["channel_def"] = {str(i): name for i, name in enumerate(outputs)}
    if in_words:
        parts = [description.classifier.get(key) for key in ("attention", "head")]
        method = ", ".join([model.backbone, *map(component_name, filter(None, parts))])
        meta["task"] = f"Classification of whole MRI exams: {model.subject}"
        read = "a whole study" if description.reads_whole_study else f"a {model.plane} series"
        meta["description"] = f"Classifies {read} as {' or '.join(outputs)}, with {method}."
        meta["eval_metrics"] = {"validation_auc": round(mean(own.validation.auc for own in model.findings), 4)}
    return meta


def promote(candidate: Path, bundle: Path) -> None:
    """Give `bundle` the model of the trained bundle `candidate`."""
    with store.publishing(bundle) as scratch:
        store.copy_bundle(candidate, scratch)
        for name in store.MODEL_FILES:
            with replacing(scratch / name) as file:
                shutil.copyfile(candidate / name, file)


def set_threshold(
    bundle: Path, finding: str | None, operating_point: str, operating_class: str | None, target_sensitivity: float
) -> Model:
    """Choose another operating point on the stored validation scores. Exports move to `models/previous`.

    Args:
        finding: the one to change, or None for all. Later training then takes the new point too.
    """
    rule = operating_point, operating_class, target_sensitivity
    with store.locked(bundle):
        model = Model.in_bundle(bundle).require_trained()
        if not (chosen := [own for own in model.findings if (finding or own.name).casefold() == own.name.casefold()]):
            raise UserError(f"the model has no finding {finding}. It has {model.subject}.")
        before = [own.decision for own in chosen]
        for own, point in zip(chosen, operating_points([own.classes for own in chosen], *rule), strict=True):
            own.decision = point.fit(*own.validation.arrays())
        if before != [own.decision for own in chosen]:
            with store.publishing(bundle) as scratch:
                if chosen == model.findings:
                    _keep_for_training(bundle, scratch, model, dict(zip(OPERATING_POINT, rule, strict=True)))
                write_json(scratch / "models/model.json", model.description.to_json())
    return model


def _keep_for_training(bundle: Path, scratch: Path, model: Model, settings: dict[str, Any]) -> None:
    model.description.recipe |= settings
    if (bundle / "configs/train.json").exists() and not is_template(bundle):
        write_json(scratch / "configs/train.json", read_json(bundle / "configs/train.json") | settings)


def is_template(bundle: Path) -> bool:
    """`mskmri init` copies the configs of such a bundle, so they stay as they were shipped."""
    return bundle.resolve().parent == shipped("bundles").resolve()
