"""Rebuilds the bundles that `format_*/` pins, and the exams that they scored. Changing a draw voids the pins."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import torch

from tests.helpers import write_series

HERE = Path(__file__).parent
POSES = {"upright": np.s_[:], "upside_down": np.s_[:, ::-1], "mirrored": np.s_[:, :, ::-1], "shorter": np.s_[1:-1]}


def draw_weights(shapes):
    """Random weights of a size at which a signal neither dies out nor saturates."""
    random = np.random.RandomState(0)  # the generator whose stream never changes
    weights = {}
    for key, shape in shapes.items():
        values = torch.tensor(random.normal(0, 1, shape), dtype=torch.float32)
        if key.endswith(("running_var", "std")):
            values = 0.5 + values.abs() / 4
        elif key.endswith("weight") and len(shape) > 1:
            values = values / values[0].numel() ** 0.5
        elif key.endswith(("weight", "gamma")):
            values = 1 + values / 10
        else:
            values = values / 10
        weights[key] = values.long() if key.endswith("num_batches_tracked") else values
    return weights


def restore(pin, bundle):
    """The trained bundle of a pin's file, with the configs of its release."""
    stored = json.loads(pin.read_text())
    shutil.copytree(pin.parents[1] / "configs", bundle / "configs")
    shutil.copytree(pin.parents[1] / stored["model"]["name"], bundle / "configs", dirs_exist_ok=True)
    weights = draw_weights(stored["shapes"]) | {key: torch.tensor(value) for key, value in stored["fitted"].items()}
    (bundle / "models").mkdir()
    torch.save(weights, path := bundle / "models/model.pt")
    description = stored["model"] | {"weights_sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    (bundle / "models/model.json").write_text(json.dumps(description))
    return stored


def write_exams(folder):
    """One oblique study of three planes in each of the `POSES`."""
    slices, rows, columns = np.indices((6, 40, 28))
    for study, (name, pose) in enumerate(POSES.items()):
        for number, plane in enumerate(("sagittal", "coronal", "axial"), 1):
            pixels = 20 * rows + 300 * np.sin(columns * rows / (25 + 9 * number) + slices) ** 2
            pixels[4:, 4:14, 3 + number : 12] += 900
            geometry = {"spacing": (0.6, 0.9, 3.5), "turn": (9, -7, 14), "origin": (-70, 12, 30)}
            tags = {"StudyInstanceUID": f"1.2.{study}", "SeriesNumber": number, "SeriesDescription": "PD FS"}
            write_series(folder / name, pixels[pose].astype(np.uint16), plane, **geometry, **tags)
    return folder
