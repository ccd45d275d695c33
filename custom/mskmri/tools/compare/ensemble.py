"""Keeping the folds of a cross-validation as one trained bundle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np
import torch

from mskmri.config.migration import own_config
from mskmri.console import log
from mskmri.datasets.records import LEFT_OUT
from mskmri.model.decision import OPERATING_POINT, operating_points
from mskmri.model.description import Finding, Training
from mskmri.model.profile import profile_of
from mskmri.model.proof import p_against_chance
from mskmri.model.saving import save_model
from mskmri.model.trained import Model
from mskmri.networks.classifier import Ensemble
from mskmri.reports.metrics import Outcomes
from mskmri.training.job import TrainingJob
from mskmri.training.provenance import dataset_facts, split_rows
from mskmri.training.publish import validation_summary


def save_ensemble(target: Path, folders: Sequence[Path], outcomes: Sequence[Outcomes], job: TrainingJob) -> None:
    """Its threshold is chosen on the out-of-fold probabilities: no exam is unseen by all members.

    Args:
        job: that of the whole table, which the ensemble remembers as any trained bundle does.
    """
    members = [Model.in_bundle(folder) for folder in folders]
    first, identities = members[0], [member.identity for member in members]
    earlier = Model.in_bundle(target) if (target / "models/model.json").exists() else None
    patients = sorted({id for member in members for ids in member.dataset["patients"].values() for id in ids})
    dataset = dataset_facts(job) | {"patients": {"train": patients, "val": []}}
    if earlier and (earlier.description.training.identities, earlier.dataset) == (identities, dataset):
        return
    rule = [first.description.recipe[key] for key in OPERATING_POINT]
    points = operating_points([own.classes for own in outcomes], *rule)
    findings = []
    for finding, point, own, shortcuts in zip(first.findings, points, outcomes, job.audit.shortcuts, strict=True):
        logits = torch.from_numpy(own.probabilities.clip(1e-12)).log()
        p = p_against_chance(logits[None].numpy(), own.labels, own.patients.tolist())
        validation = validation_summary(logits, torch.from_numpy(own.labels), p, shortcuts)
        findings.append(
            Finding(finding.name, finding.classes, point.fit(own.probabilities, own.labels), {}, validation)
        )

    unused = (LEFT_OUT, "test") if job.audit.is_split else (LEFT_OUT,)
    rows = [row if row["split"] in unused else row | {"split": "train"} for row in split_rows(job)]
    description = replace(
        first.description,
        findings=findings,
        network={"_target_": "mskmri.Ensemble", "members": [member.description.network for member in members]},
        profile=profile_of([], *(member.description.profile for member in members)),
        training=Training(
            exams={"train": [count for own in outcomes for count in np.bincount(own.labels).tolist()]},
            patients={"train": len({row["patient_id"] or row["exam"] for row in rows if row["split"] == "train"})},
            unfamiliarity=mean(member.description.training.unfamiliarity or 0 for member in members),
            members=len(members),
            identities=identities,
        ),
        seen={"train": sorted(set().union(*(member.seen("train", "val") for member in members))), "val": []},
    )
    network = Ensemble([member.network() for member in members])
    save_model(target, folders[0], Model(description, None, dataset, rows), network, own_config(folders[0]))
    log.info(f"The ensemble is the trained bundle {target}")
