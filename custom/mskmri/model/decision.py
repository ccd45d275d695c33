"""From probabilities to a class, by an operating point that is chosen on the validation exams."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mskmri.datasets.findings import Labels
from mskmri.errors import UserError

RULES = ("youden", "accuracy", "sensitivity")

OPERATING_POINT = ("operating_point", "operating_class", "target_sensitivity")  # the settings that choose one


@dataclass(frozen=True)
class Decision:
    """The class `positive` if its probability reaches `threshold`, and otherwise the most probable of the rest.

    With `shares`, each probability is first divided by its class's share, so that a rare class is found as readily
    as a common one.
    """

    rule: str = "most probable class"
    positive: int | None = None
    threshold: float | None = None
    shares: list[float] | None = None

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """(..., K) -> (...)."""
        scores = np.array(probabilities, dtype=float)
        if self.shares is not None:
            scores /= self.shares
        if self.positive is not None and self.threshold is not None:
            scores[..., self.positive] = np.where(scores[..., self.positive] >= self.threshold, 2, -1)
        return scores.argmax(axis=-1)

    def strength(self, probabilities: np.ndarray) -> float:
        """How strongly one exam shows the finding: 0 if surely not, a half at the threshold, and 1 if surely."""
        border = 1 - self.shares[0] if self.shares else 0.5
        if self.threshold is not None:
            border = 1 - self.threshold if self.positive == 0 else self.threshold
        return float(np.interp(probabilities[1:].sum(), [0, border, 1], [0, 0.5, 1]))

    def describe(self, classes: Sequence[str]) -> str:
        if self.shares is not None:
            shares = ", ".join(f"{name} {share:.3f}" for name, share in zip(classes, self.shares, strict=True))
            return f"the class whose probability is largest against its mean on validation ({shares})"
        if self.positive is None:
            return f"the {self.rule}"
        name = classes[self.positive]
        return f"{name} only if its probability is {self.threshold:.3f} or more ({self.rule} on validation)"


class OperatingPoint:
    """How to choose a `Decision`.

    Args:
        rule: "youden" (the largest sensitivity + specificity), "accuracy" (the knee paper's, which gives up on a rare
            class), or "sensitivity" (the highest threshold that reaches `target_sensitivity`).
        positive: the class that the threshold is for, against the rest. Of two classes it is the second by default.
            With more and none named, "youden" weighs all classes alike and "accuracy" takes the most probable.
    """

    def __init__(
        self, classes: Sequence[str], rule: str = "youden", positive: object = None, target_sensitivity: float = 0.9
    ) -> None:
        if rule not in RULES:
            raise UserError(f"the operating point {rule!r} is not one of {', '.join(RULES)}.")
        if not 0 < target_sensitivity <= 1:
            raise UserError(f"the target sensitivity must be above 0 and at most 1, not {target_sensitivity}.")
        self.rule, self.target = rule, target_sensitivity
        self.positive = Labels(classes).get(positive) if positive is not None else 1 if len(classes) == 2 else None
        if self.positive is None and (positive is not None or rule == "sensitivity"):
            raise UserError(f"the operating point {rule} needs --operating_class, one of {', '.join(classes)}.")

    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> Decision:
        if self.positive is None:
            shares = probabilities.mean(axis=0, dtype=float).round(6).clip(1e-6).tolist()
            return Decision("balanced classes", shares=shares) if self.rule == "youden" else Decision()
        scores, truth = probabilities[:, self.positive].astype(float), labels == self.positive
        edges = np.unique([0.0, *scores, 1.0])
        # As far as can be from any validation exam, except for the default: it stays as near to the class's mean
        # probability as validation allows, because a few tears say little about how faint the next one will be.
        thresholds = (edges[:-1] + edges[1:]) / 2
        if self.rule == "youden":
            margins = np.diff(edges) / 4
            thresholds = np.clip(scores.mean(), edges[:-1] + margins, edges[1:] - margins)
        found = truth.sum() - np.searchsorted(np.sort(scores[truth]), thresholds)
        cleared = np.searchsorted(np.sort(scores[~truth]), thresholds)
        if self.rule == "sensitivity":
            reached = thresholds[found >= self.target * truth.sum() - 1e-9]
            return Decision(f"sensitivity of {self.target:g}", self.positive, float(reached.max(initial=0)))
        if self.rule == "accuracy":
            name, merit, centre = "best accuracy", found + cleared, 0.5
        else:
            name, merit, centre = "Youden's index", found * (~truth).sum() + cleared * truth.sum(), scores.mean()
        best = thresholds[merit == merit.max()]
        return Decision(name, self.positive, float(best[np.abs(best - centre).argmin()]))


def operating_points(
    findings: Sequence[Sequence[str]], rule: str, positive: object = None, target_sensitivity: float = 0.9
) -> list[OperatingPoint]:
    """One for each finding's classes. `positive` holds for those that have such a class."""
    has_it = [Labels(classes).get(positive) is not None for classes in findings]
    return [
        OperatingPoint(classes, rule, positive if own or not any(has_it) else None, target_sensitivity)
        for classes, own in zip(findings, has_it, strict=True)
    ]
