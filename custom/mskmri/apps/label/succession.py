"""Whether a newly trained model may take the place of the one that is serving."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from mskmri.datasets.records import Record
from mskmri.interface import load
from mskmri.model.trained import Model
from mskmri.spelling import canonical
from mskmri.training.validation import auc_of


def judge(new: Model, current: Model, validation: Sequence[Record]) -> tuple[bool, str]:
    """The verdict and its reason.

    Args:
        validation: the new model's validation exams. Those that the current one was trained on do not count.
    """
    if not current.is_trained:
        return True, "there was no model before it"
    if not new.finding.is_proven:
        count = len(new.finding.validation.labels)
        return False, f"it is unproven: its {count} validation exams cannot tell it from chance. Label more exams"
    trained_on, patients = current.seen("train"), set(current.dataset.get("patients", {}).get("train", []))
    served = [load(str(model.bundle), accept="all") for model in (new, current)]
    labels, scores = [], []
    for record in validation:
        both = [model.score(record)[0].details for model in served]
        is_known = both[1].fingerprint in trained_on or canonical(record.patient) in patients
        if not is_known and all(prediction.probabilities is not None for prediction in both):
            labels.append(record.label)
            scores.append([prediction.probabilities for prediction in both])
    if len(set(labels)) < len(new.classes):
        return False, "the exams that neither model was trained on lack a class, so the two cannot be compared"
    logits = torch.from_numpy(np.array(scores)).clamp(min=1e-12).log()
    own, other = (auc_of(logits[:, i], torch.tensor(labels)) for i in (0, 1))
    return (
        own >= other - 1e-9,
        f"on {len(labels)} exams that neither was trained on, its AUC is {own:.3f} against {other:.3f}",
    )
