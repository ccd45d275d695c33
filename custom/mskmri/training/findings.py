"""The loss and the AUC over a network's findings. Labels are (exams, findings), with `UNKNOWN` where there is none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from mskmri.networks.classifier import parts_of

UNKNOWN = -1


def as_tensor(labels: Sequence[Sequence[float | None]]) -> torch.Tensor:
    return torch.tensor([[UNKNOWN if label is None else label for label in row] for row in labels], dtype=torch.float32)


def as_classes(labels: torch.Tensor) -> torch.Tensor:
    """A soft label counts as the nearer class, and one half as neither."""
    return torch.where(labels == 0.5, UNKNOWN, labels.round()).long()


def known(logits: torch.Tensor, labels: torch.Tensor, sizes: Sequence[int]) -> Iterator[tuple[torch.Tensor, ...]]:
    """For each finding: the logits (..., exams, K) and classes of the exams that have its label, and which they are."""
    for own, classes in zip(logits.split(list(sizes), dim=-1), as_classes(labels).T, strict=True):
        rows = (classes != UNKNOWN).nonzero()[:, 0]
        yield own[..., rows, :], classes[rows], rows


def auc_of(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """The second class's AUC or, for more classes, the macro mean of each against the rest."""
    if logits.shape[1] == 2:  # from the logits, because saturated probabilities would tie
        return float(roc_auc_score(labels, logits[:, 1] - logits[:, 0]))
    return float(roc_auc_score(np.asarray(labels), logits.double().softmax(dim=1).numpy(), multi_class="ovr"))


def mean_auc(logits: torch.Tensor, labels: torch.Tensor, sizes: Sequence[int]) -> float:
    return float(np.mean([auc_of(own, classes) for own, classes, _ in known(logits, labels, sizes)]))


class FindingsLoss:
    """Applies a loss of logits and class numbers to each finding, and takes the mean over exams and findings.

    An unknown label adds nothing. A soft label p counts as the second class with weight p, and the first with 1 - p.
    """

    def __init__(self, loss: Any, sizes: Sequence[int], device: torch.device) -> None:
        self.parts = parts_of(sizes)
        can_divide = len(sizes) > 1 and hasattr(loss, "for_classes")
        self.losses = [loss.for_classes(part).to(device) if can_divide else loss for part in self.parts]

    def __call__(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Scores are (B, P, K), and the P outputs' losses add up. The labels are on the CPU, so nothing waits."""
        total = scores.sum() * 0  # so that every head has a gradient, as DDP requires
        for loss, part, own in zip(self.losses, self.parts, labels.T.tolist(), strict=True):
            if hard := [row for row, label in enumerate(own) if label != UNKNOWN and label.is_integer()]:
                total = total + _summed(loss, scores[..., part], hard, [int(own[row]) for row in hard])
            for row, p in enumerate(own):
                if not p.is_integer():
                    first, second = (_summed(loss, scores[..., part], [row], [label]) for label in (0, 1))
                    total = total + (1 - p) * first + p * second
        return total / labels.numel()


def _summed(loss: Callable, scores: torch.Tensor, rows: list[int], classes: list[int]) -> torch.Tensor:
    logits = torch.cat([scores[row] for row in rows])
    targets = torch.tensor(classes).repeat_interleave(scores.shape[1]).to(scores.device, non_blocking=True)
    return loss(logits, targets).mean() * len(logits)
