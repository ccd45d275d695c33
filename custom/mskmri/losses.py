"""The papers' losses. Each takes logits (B, K) and class numbers (B,) or (B, 1).

The mean is over exams, not over their class weights, so that the weights also hold with one exam per step and
sixteen accumulated exams give the gradient of one batch of sixteen.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

_REDUCTIONS = ("mean", "sum", "none")


def _frequencies(class_counts: Sequence[float]) -> torch.Tensor:
    counts = torch.as_tensor(class_counts, dtype=torch.float32)
    if not (counts > 0).all():
        raise ValueError(f"Every class needs a positive count, not {counts.tolist()}.")
    return counts / counts.sum()


class _ExamLoss(nn.Module):
    def __init__(self, reduction: str) -> None:
        super().__init__()
        if reduction not in _REDUCTIONS:
            raise ValueError(f"The reduction {reduction!r} is not one of {', '.join(_REDUCTIONS)}.")
        self.reduction = reduction

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        losses = self.per_exam(logits.float(), target.reshape(logits.shape[0]).long())
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()

    def per_exam(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class PenaltyWeightLoss(_ExamLoss):
    """loss = sum_i W'[true, i] p_i, with W' = W + 1 off the diagonal and 0 on it: the knee paper's Equations 3 to 6.

    Args:
        num_classes: needed unless `penalty` or `class_counts` shows it.
        penalty: W, with a row for each true class. By default 1 + 2|i - j| (Chen et al. 2019).
        class_counts: the training exams of each class. Each row of W' is divided by its class's frequency; without
            that, a rare class is cheapest to never predict.
        squared: square each term, as Chen et al. do.
        unstick: its gradient fades as the network grows sure, right or wrong. So while an epoch's loss is near that of
            guessing, as at the start, training follows the class-balanced cross-entropy in `starter`.
    """

    weights: torch.Tensor

    def __init__(
        self,
        num_classes: int = 2,
        *,
        penalty: Sequence[Sequence[float]] | None = None,
        class_counts: Sequence[float] | None = None,
        squared: bool = False,
        unstick: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction)
        grades = torch.arange(num_classes if class_counts is None else len(class_counts))
        w = torch.as_tensor(1 + 2 * (grades[:, None] - grades).abs() if penalty is None else penalty).float()
        if w.dim() != 2 or w.shape[0] != w.shape[1]:
            raise ValueError(f"The penalty must be a square matrix, not of shape {tuple(w.shape)}.")
        weights = (w + 1).fill_diagonal_(0)
        if class_counts is not None:
            weights = weights / _frequencies(class_counts)[:, None]
        self.register_buffer("weights", weights)
        self.penalty, self.class_counts, self.squared = penalty, class_counts, squared
        self.starter = WeightedCrossEntropyLoss(class_counts, power=1, label_smoothing=0) if unstick else None

    def for_classes(self, part: slice) -> "PenaltyWeightLoss":
        """The loss of the finding that has this `part` of the classes."""
        counts, size = self.class_counts and self.class_counts[part], part.stop - part.start
        return PenaltyWeightLoss(size, penalty=self.penalty, class_counts=counts, squared=self.squared)

    def per_exam(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        terms = self.weights.to(logits.device)[target] * logits.softmax(dim=1)
        return (terms**2 if self.squared else terms).sum(dim=1)


class WeightedCrossEntropyLoss(_ExamLoss):
    """loss = -sum_c w_c y_c log p_c, with y smoothed and w = 1 / sqrt(frequency): the shoulder paper's Equations 5, 6.

    Args:
        class_counts: the training exams of each class. Without them, all weights are 1.
        power: w = frequency ** -power.
    """

    weight: torch.Tensor | None

    def __init__(
        self,
        class_counts: Sequence[float] | None = None,
        *,
        power: float = 0.5,
        label_smoothing: float = 0.1,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction)
        self.register_buffer("weight", None if class_counts is None else _frequencies(class_counts) ** -power)
        self.class_counts, self.power, self.label_smoothing = class_counts, power, float(label_smoothing)

    def for_classes(self, part: slice) -> "WeightedCrossEntropyLoss":
        """The loss of the finding that has this `part` of the classes."""
        counts = self.class_counts and self.class_counts[part]
        return WeightedCrossEntropyLoss(counts, power=self.power, label_smoothing=self.label_smoothing)

    def per_exam(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if weight is not None:
            weight = weight.to(logits.device)
        return F.cross_entropy(logits, target, weight, reduction="none", label_smoothing=self.label_smoothing)
