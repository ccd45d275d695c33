"""Keeping the folds of a cross-validation as one trained bundle."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from mskmri.console import log
from mskmri.files import read_csv, read_json
from mskmri.model.decision import OperatingPoint
from mskmri.model.profile import profile_of
from mskmri.model.saving import save_model
from mskmri.model.trained import Model
from mskmri.networks.classifier import Ensemble
from mskmri.training.publish import validation_summary


def save_ensemble(target: Path, folders: Sequence[Path]) -> None:
    """Its threshold is chosen on the out-of-fold probabilities: no exam is unseen by all members."""
    members = [Model.in_bundle(folder) for folder in folders]
    first, identities = members[0], [member.identity for member in members]
    if (target / "models/model.json").exists() and Model.in_bundle(target).description["training"].get(
        "identities"
    ) == identities:
        return
    table = [line for folder in folders for line in read_csv(folder / "eval/predictions.csv")]
    labels = np.array([first.classes.index(line["label"]) for line in table])
    probabilities = np.array([[float(line[f"p_{name}"]) for name in first.classes] for line in table])
    settings = read_json(folders[0] / "configs/train.json") | first.recipe
    point = OperatingPoint(
        first.classes, *(settings[k] for k in ("operating_point", "operating_class", "target_sensitivity"))
    )

    rows = list({(row["exam"], row["series"]): row | {"split": "train"} for m in members for row in m.split}.values())
    patients = sorted({id for member in members for ids in member.dataset["patients"].values() for id in ids})
    description = first.description | {
        "network": {"_target_": "mskmri.Ensemble", "members": [member.description["network"] for member in members]},
        "profile": profile_of([], *(member.description["profile"] for member in members)),
        "training": {
            "members": len(members),
            "identities": identities,
            "exams": {"train": np.bincount(labels).tolist()},
            "patients": {"train": len({row["patient_id"] or row["exam"] for row in rows})},
            "started_from": None,
        },
        "validation": validation_summary(torch.from_numpy(probabilities.clip(1e-12)).log(), torch.from_numpy(labels)),
        "seen": {"train": sorted(set().union(*(member.seen("train", "val") for member in members))), "val": []},
    }
    model = Model(description).with_decision(point.fit(probabilities, labels))
    dataset = first.dataset | {"sha256": None, "patients": {"train": patients, "val": []}}
    save_model(target, folders[0], model, Ensemble([member.network() for member in members]), rows, dataset)
    log.info(f"The ensemble is the trained bundle {target}")
