"""Writing a trained model into a bundle, and changing its threshold afterwards."""

from __future__ import annotations

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mskmri.files import file_sha256, read_json, replacing, write_csv, write_json
from mskmri.model import store
from mskmri.model.building import component_name
from mskmri.model.decision import OperatingPoint
from mskmri.model.trained import Model

SPLIT_COLUMNS = ("exam", "series", "patient_id", "label", "split", "fingerprint")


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
    formats["outputs"]["pred"]["num_channels"] = len(model.classes)
    formats["outputs"]["pred"]["channel_def"] = {str(i): name for i, name in enumerate(model.classes)}
    if in_words:
        parts = [description.network.get(key) for key in ("attention", "head")]
        method = ", ".join([model.backbone, *map(component_name, filter(None, parts))])
        meta["task"] = f"Classification of whole MRI exams: {model.finding.name}"
        meta["description"] = f"Classifies a {model.plane} series as {' or '.join(model.classes)}, with {method}."
        meta["eval_metrics"] = {"validation_auc": round(model.finding.validation.auc, 4)}
    return meta


def promote(candidate: Path, bundle: Path) -> None:
    """Give `bundle` the model of the trained bundle `candidate`."""
    with store.publishing(bundle) as scratch:
        store.copy_bundle(candidate, scratch)
        for name in store.MODEL_FILES:
            with replacing(scratch / name) as file:
                shutil.copyfile(candidate / name, file)


def set_threshold(bundle: Path, **settings: Any) -> Model:
    """Choose another operating point on the stored validation scores. Exports move to `models/previous`.

    Args:
        settings: `operating_point`, `operating_class` and `target_sensitivity`, in that order.
    """
    with store.locked(bundle):
        model = Model.in_bundle(bundle).require_trained()
        finding = model.finding
        decision = OperatingPoint(finding.classes, *settings.values()).fit(*finding.validation.arrays())
        if decision != finding.decision:
            model.description.findings = [replace(finding, decision=decision)]
            model.description.recipe |= settings
            with store.publishing(bundle) as scratch:
                write_json(scratch / "models/model.json", model.description.to_json())
    return model
