"""Whether validation can tell a model from chance."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax
from scipy.stats import rankdata

LEVEL = 0.025  # one-sided, as a 95% interval that leaves out 0.5
_PERMUTATIONS = 4000


def p_against_chance(logits: np.ndarray, labels: np.ndarray, patients: Sequence[object]) -> float:
    """How often shuffled labels give the best of all epochs an AUC as high as that of the first.

    Taking the best again for each shuffle pays for having chosen the epoch on these exams (Westfall and Young 1993).
    A patient's exams of one class count once, by their mean score.

    Args:
        logits: (epochs, exams, classes), with the epoch that was kept first.
    """
    classes = logits.shape[2]
    scores = logits[..., 1:] - logits[..., :1] if classes == 2 else softmax(logits.astype(float), axis=2)
    owners = np.unique(np.asarray(patients), return_inverse=True)[1]
    cases, case_of = np.unique(owners * classes + labels, return_inverse=True)
    means = np.zeros((len(cases), len(logits), scores.shape[2]))
    np.add.at(means, case_of, scores.swapaxes(0, 1) / np.bincount(case_of)[case_of, None, None])
    ranks, truth = rankdata(means.round(9), axis=0), cases % classes

    shuffles = np.random.default_rng(0).permuted(np.tile(truth, (_PERMUTATIONS + 1, 1)), axis=1)
    shuffles[0] = truth
    aucs = np.zeros((len(shuffles), len(logits)))
    for column, label in enumerate(range(classes - scores.shape[2], classes)):
        count = (truth == label).sum()
        aucs += ((shuffles == label) @ ranks[..., column] - count * (count + 1) / 2) / (count * (len(truth) - count))
    return float((aucs.max(axis=1) >= aucs[0, 0] - 1e-9).mean())
