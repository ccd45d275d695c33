"""From probabilities to a class, by an operating point that is chosen on the validation exams."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mskmri.datasets.records import Labels
from mskmri.errors import UserError

RULES = ("accuracy", "youden", "sensitivity")


@dataclass(frozen=True)
class Decision:
    """The class `positive` if its probability reaches `threshold`, and otherwise the most probable of the rest."""

    rule: str = "most probable class"
    positive: int | None = None
    threshold: float | None = None

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """(..., K) -> (...)."""
        scores = np.array(probabilities, dtype=float)
        if self.positive is not None and self.threshold is not None:
            scores[..., self.positive] = np.where(scores[..., self.positive] >= self.threshold, 2, -1)
        return scores.argmax(axis=-1)

    def describe(self, classes: Sequence[str]) -> str:
        if self.positive is None:
            return f"the {self.rule}"
        return f"{classes[self.positive]} from a probability of {self.threshold:.3f} ({self.rule} on validation)"


class OperatingPoint:
    """How to choose a `Decision`.

    Args:
        rule: "accuracy" (the knee paper's), "youden" (the largest sensitivity + specificity), or "sensitivity" (the
            highest threshold that reaches `target_sensitivity`).
        positive: the class that the threshold is for, against the rest. Of two classes it is the second by default.
            With more and none named, the most probable class is predicted.
    """

    def __init__(
        self, classes: Sequence[str], rule: str = "accuracy", positive: object = None, target_sensitivity: float = 0.9
    ) -> None:
        if rule not in RULES:
            raise UserError(f"the operating point {rule!r} is not one of {', '.join(RULES)}.")
        if not 0 < target_sensitivity <= 1:
            raise UserError(f"the target sensitivity must be above 0 and at most 1, not {target_sensitivity}.")
        self.rule, self.target = rule, target_sensitivity
        self.positive = Labels(classes).get(positive) if positive is not None else 1 if len(classes) == 2 else None
        if self.positive is None and (positive is not None or rule != "accuracy"):
            raise UserError(f"the operating point {rule} needs --operating_class, one of {', '.join(classes)}.")

    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> Decision:
        if self.positive is None:
            return Decision()
        scores, truth = probabilities[:, self.positive].astype(float), labels == self.positive
        edges = np.unique([0.0, *scores, 1.0])
        thresholds = (edges[:-1] + edges[1:]) / 2  # as far as can be from any validation exam
        found = truth.sum() - np.searchsorted(np.sort(scores[truth]), thresholds)
        cleared = np.searchsorted(np.sort(scores[~truth]), thresholds)
        if self.rule == "sensitivity":
            reached = thresholds[found >= self.target * truth.sum() - 1e-9]
            return Decision(f"sensitivity of {self.target:g}", self.positive, float(reached.max(initial=0)))
        merit = found + cleared if self.rule == "accuracy" else found * (~truth).sum() + cleared * truth.sum()
        best = thresholds[merit == merit.max()]
        name = "best accuracy" if self.rule == "accuracy" else "Youden's index"
        return Decision(name, self.positive, float(best[np.abs(best - 0.5).argmin()]))
