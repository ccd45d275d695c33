"""Fitting a network's `Familiarity` to the exams that it was trained and tuned on."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.covariance import ledoit_wolf_shrinkage

from mskmri.networks.familiarity import Familiarity, Mahalanobis

LIMIT = 2.6  # times the distance of a typical unseen patient
_FEW, _LIMIT_FOR_FEW = 200, 2.2  # with fewer exams, that typical distance is itself longer
_TAIL = 0.995  # a varied cohort raises the limit to this quantile
_FOLDS = 10


def _fit(rows: torch.Tensor) -> Mahalanobis:
    """With Ledoit and Wolf's covariance, which also serves when there are fewer exams than features."""
    distance, centred = Mahalanobis(rows.shape[1]), rows - rows.mean(dim=0)
    shrinkage = float(np.clip(ledoit_wolf_shrinkage(centred.numpy(), assume_centered=True), 0.01, 1))
    _, values, axes = torch.linalg.svd(centred, full_matrices=False)
    variances, kept = values**2 / len(rows), min(len(values), len(distance.gains))
    floor = shrinkage * variances.sum() / rows.shape[1] + 1e-12
    distance.mean.copy_(rows.mean(dim=0))
    distance.axes[:kept] = axes[:kept]
    distance.gains[:kept] = ((1 - shrinkage) * variances[:kept] + floor) ** -0.5
    distance.rest.fill_(((1 - shrinkage) * variances[kept:].sum() / max(1, rows.shape[1] - kept) + floor) ** -0.5)
    return distance


def fit_familiarity(views: Sequence[torch.Tensor], patients: Sequence[int]) -> tuple[Familiarity, float]:
    """The scale comes from cross-validation by patient: an exam that was fitted lies closer than a new one would.

    Returns the module, and the median unfamiliarity of unseen patients.

    Args:
        views: each (stacks, features). One that never varies is left out.
    """
    views = [views[0], *(rows for rows in views[1:] if rows.shape[1] > 1)]
    folds = torch.from_numpy(np.unique(patients, return_inverse=True)[1] % _FOLDS)
    familiarity, unseen = Familiarity([]), torch.zeros(len(views), len(folds))
    for own, rows in zip(unseen, views, strict=True):
        for fold in folds.unique():
            own[folds == fold] = _fit(rows[folds != fold].double())(rows[folds == fold])
        familiarity.views.append(_fit(rows.double()))
    typical = unseen.median(dim=1).values.clamp(min=1e-6)
    scores = (unseen / typical[:, None]).prod(dim=0) ** (1 / len(views))
    limit = _LIMIT_FOR_FEW if len(scores) < _FEW else max(LIMIT, float(scores.quantile(_TAIL, interpolation="lower")))
    for view, scale in zip(familiarity.views, typical * limit, strict=True):
        for buffer in (view.get_buffer("gains"), view.get_buffer("rest")):
            buffer /= scale
    return familiarity, float(scores.median()) / limit
