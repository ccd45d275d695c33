"""Writing a trained model into a bundle, and changing its threshold afterwards."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mskmri import __version__
from mskmri.files import file_sha256, read_json, replacing, write_csv, write_json
from mskmri.model import store
from mskmri.model.decision import OperatingPoint
from mskmri.model.trained import FORMAT_VERSION, Model
from mskmri.networks.classifier import ExamClassifier

SPLIT_COLUMNS = ("exam", "series", "patient_id", "label", "split", "fingerprint")


def save_model(
    bundle: Path,
    source: Path,
    model: Model,
    network: ExamClassifier,
    split: Sequence[Mapping[str, Any]],
    dataset: Mapping[str, Any],
) -> None:
    """Make `bundle` a trained copy of the bundle `source`, which may be itself. Completes `model.description`."""
    meta = read_json(source / "configs/metadata.json")
    with store.publishing(bundle, None if bundle.resolve() == source.resolve() else source) as scratch:
        with replacing(scratch / "models/model.pt") as file, file.open("wb") as stream:
            torch.save({key: value.cpu() for key, value in network.state_dict().items()}, stream)
        header = {
            "format_version": FORMAT_VERSION,
            "name": meta["name"],
            "version": meta["version"],
            "created": datetime.date.today().isoformat(),
            "packages": {"mskmri": __version__} | {name: metadata.version(name) for name in ("monai", "torch", "timm")},
            "weights_sha256": file_sha256(scratch / "models/model.pt"),
            "calibration": {key: value.tolist() for key, value in network.calibration.state_dict().items()},
        }
        model.description = header | model.description | header
        write_json(scratch / "models/model.json", model.description)
        write_json(scratch / "models/dataset.json", dataset)
        write_csv(scratch / "models/split.csv", SPLIT_COLUMNS, split)
        if (fitted := _describing(read_json(source / "configs/metadata.json"), model)) != meta:
            write_json(scratch / "configs/metadata.json", fitted)


def _describing(meta: dict[str, Any], model: Model) -> dict[str, Any]:
    """Hosts take the class names and the slice size from the metadata."""
    formats, size = meta["network_data_format"], model.settings["image_size"]
    formats["inputs"]["image"]["spatial_shape"] = ["*", size, size]
    formats["outputs"]["pred"]["num_channels"] = len(model.classes)
    formats["outputs"]["pred"]["channel_def"] = {str(i): name for i, name in enumerate(model.classes)}
    return meta


def set_threshold(model: Model, point: OperatingPoint) -> Model:
    """Choose another operating point on the stored validation scores. Exports move to `models/previous`."""
    validation, bundle = model.description["validation"], model.weights_file.parents[1]
    changed = model.with_decision(point.fit(np.array(validation["probabilities"]), np.array(validation["labels"])))
    if changed.description != model.description:
        with store.publishing(bundle) as scratch:
            write_json(scratch / "models/model.json", changed.description)
    return changed
