"""Writing a trained model into a bundle, and changing its threshold afterwards."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mskmri.files import file_sha256, read_json, replacing, write_csv, write_json
from mskmri.model import store
from mskmri.model.decision import OperatingPoint
from mskmri.model.description import Description
from mskmri.model.trained import Model

SPLIT_COLUMNS = ("exam", "series", "patient_id", "label", "split", "fingerprint")


def save_model(bundle: Path, source: Path, model: Model, network: torch.nn.Module) -> None:
    """Make `bundle` a trained copy of the bundle `source`, which may be itself. Sets the weights' hash in `model`."""
    store.require_room(bundle, source)
    with store.publishing(bundle) as scratch:
        store.copy_bundle(source, scratch)
        with replacing(scratch / "models/model.pt") as file, file.open("wb") as stream:
            torch.save({key: value.cpu() for key, value in network.state_dict().items()}, stream)
        model.description.weights_sha256 = file_sha256(scratch / "models/model.pt")
        write_json(scratch / "models/model.json", model.description.to_json())
        write_json(scratch / "models/dataset.json", model.dataset)
        write_csv(scratch / "models/split.csv", SPLIT_COLUMNS, model.split)
        meta = read_json(source / "configs/metadata.json")
        if (fitted := _describing(read_json(source / "configs/metadata.json"), model.description)) != meta:
            write_json(scratch / "configs/metadata.json", fitted)


def _describing(meta: dict[str, Any], description: Description) -> dict[str, Any]:
    """Hosts take the class names and the slice size from the metadata."""
    formats, size = meta["network_data_format"], description.settings["image_size"]
    classes = description.findings[0].classes
    formats["inputs"]["image"]["spatial_shape"] = ["*", size, size]
    formats["outputs"]["pred"]["num_channels"] = len(classes)
    formats["outputs"]["pred"]["channel_def"] = {str(i): name for i, name in enumerate(classes)}
    return meta


def promote(candidate: Path, bundle: Path) -> None:
    """Give `bundle` the model of the trained bundle `candidate`."""
    with store.publishing(bundle) as scratch:
        store.copy_bundle(candidate, scratch)
        for name in store.MODEL_FILES:
            with replacing(scratch / name) as file:
                shutil.copyfile(candidate / name, file)


def set_threshold(bundle: Path, point_for: Callable[[Sequence[str]], OperatingPoint]) -> Model:
    """Choose another operating point on the stored validation scores. Exports move to `models/previous`."""
    with store.locked(bundle):
        model = Model.in_bundle(bundle).require_trained()
        finding = model.finding
        decision = point_for(finding.classes).fit(*finding.validation.arrays())
        if decision != finding.decision:
            model.description.findings = [replace(finding, decision=decision)]
            with store.publishing(bundle) as scratch:
                write_json(scratch / "models/model.json", model.description.to_json())
    return model
