"""Whether a newly trained model may take the place of the one that is serving."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from mskmri.datasets.records import Record
from mskmri.interface import load
from mskmri.model.trained import Model
from mskmri.spelling import canonical
from mskmri.training.findings import as_tensor, mean_auc


def judge(new: Model, current: Model, validation: Sequence[Record]) -> tuple[bool, str]:
    """The verdict and its reason.

    Args:
        validation: the new model's validation exams. Those that the current one was trained on do not count.
    """
    if not current.is_trained:
        return True, "there was no model before it"
    if not new.is_proven:
        count = len(new.finding.validation.labels)
        return False, f"it is unproven: its {count} validation exams cannot tell it from chance. Label more exams"
    if lost := [f.name for f, old in zip(new.findings, current.findings, strict=False) if old.is_proven > f.is_proven]:
        return False, f"it is unproven for {', '.join(lost)}, which the current model answers. Label more exams"
    trained_on, patients = current.seen("train"), set(current.dataset.get("patients", {}).get("train", []))
    served = [load(str(model.bundle), accept="all") for model in (new, current)]
    records, scores = [], []
    for record in validation:
        both = [model.score(record)[0].details for model in served]
        is_known = not trained_on.isdisjoint(both[1].facts.fingerprints) or canonical(record.patient) in patients
        if not is_known and all(prediction.answers for prediction in both):
            records.append(record)
            scores.append([np.concatenate([own.probabilities for own in p.answers.values()]) for p in both])
    if len({own for record in records for own in record.classes}) < sum(new.sizes):
        return False, "the exams that neither model was trained on lack a class, so the two cannot be compared"
    logits, labels = torch.from_numpy(np.array(scores)).clamp(min=1e-12).log(), as_tensor([r.labels for r in records])
    own, other = (mean_auc(logits[:, i], labels, new.sizes) for i in (0, 1))
    reason = f"on {len(labels)} exams that neither was trained on, its AUC is {own:.3f} against {other:.3f}"
    return own >= other - 1e-9, reason
