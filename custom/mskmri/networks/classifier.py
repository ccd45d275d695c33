"""Whole-exam classifiers: the one model shape, and an ensemble of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from mskmri.networks.calibration import Calibration
from mskmri.networks.encoder import SliceEncoder


class ExamClassifier(nn.Module):
    """Exams (B, 1, S, H, W) in [0, 1] -> calibrated logits (B, K).

    Exams of different lengths come with `lengths` (B,), a CPU tensor, and either lie end to end as (1, 1, sum, H, W)
    or are padded at their ends. No padding reaches the backbone, and no exam changes another's result.

    A subclass gives `features` and `scores`. Most have one output to train; one with P of them also gives `combine`.

    Args:
        flips: average over the exam and its mirror image. Training does not, as it calls `scores`.
    """

    def __init__(self, num_classes: int, flips: bool = False) -> None:
        super().__init__()
        self.num_classes, self.flips = num_classes, flips
        self.calibration = Calibration(num_classes)

    def forward(self, image: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        if image.dim() != 5 or image.shape[1] != 1:
            raise ValueError("The input must be (batch, 1, slice, row, column).")
        slices = image.flatten(0, 2).unsqueeze(1)
        if image.shape[0] > 1:
            if lengths is None:
                lengths = torch.full([image.shape[0]], image.shape[2])
            slices = slices[(torch.arange(image.shape[2]) < lengths.reshape(image.shape[0], -1).sum(1, True)).flatten()]
        logits = self.calibration(self.logits(slices, lengths))
        if not torch.jit.is_scripting() and not torch.jit.is_tracing():
            logits = logits.as_subclass(type(image))  # MONAI Label expects a MetaTensor back
        return logits

    def logits(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        return self.combine(self.averaged_scores(slices, lengths))

    def averaged_scores(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        scores = self.scores(self.features(slices, lengths), lengths)
        if self.flips:
            scores = (scores + self.scores(self.features(slices.flip(3), lengths), lengths)) / 2
        return scores

    def features(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        """Slices (N, 1, H, W) -> maps (N, C, h, w): all that a frozen backbone computes."""
        raise NotImplementedError

    def scores(self, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        """Maps -> (B, P, K): the logits of each output that the loss is applied to."""
        raise NotImplementedError

    def combine(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.mean(dim=1)

    def fit_combination(self, scores: torch.Tensor, labels: torch.Tensor) -> None:
        """Fit whatever `combine` takes from the validation exams."""

    def first_plane(self) -> Any:
        """The part with the `encoder`, `attention` and `head` that explanations look into."""
        return self

    def encoders(self) -> list[SliceEncoder]:
        return [module for module in self.modules() if isinstance(module, SliceEncoder)]


class SliceClassifier(ExamClassifier):
    """Slice encoder -> optional slice weighting -> pooling over slices and head. Both papers are settings of it.

    Args:
        head: a head's class or factory (`"_mode_": "callable"`), called with the feature size and `num_classes`,
            or a head that is already built.
        attention: weights the feature maps, as `TDistributionSliceAttention` does.
    """

    def __init__(
        self,
        encoder: SliceEncoder,
        head: Callable[[int, int], nn.Module] | nn.Module,
        num_classes: int,
        attention: nn.Module | None = None,
        flips: bool = False,
    ) -> None:
        super().__init__(num_classes, flips)
        self.encoder, self.attention = encoder, attention
        self.head = head if isinstance(head, nn.Module) else head(encoder.out_features, num_classes)

    def features(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        return self.encoder.features(slices)

    def outputs(self, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        if lengths is not None:
            lengths = lengths.flatten()
        if self.attention is not None:
            maps = self.attention(maps, lengths)
        features, mask = by_exam(self.encoder.embed(maps), lengths)
        return self.head(features, mask)

    def scores(self, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        outputs = self.outputs(maps, lengths)
        return outputs.reshape(outputs.shape[0], -1, self.num_classes)


def by_exam(embeddings: torch.Tensor, lengths: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Embeddings (N, L, D) of exams that lie end to end -> a head's features (B, S L, D) and mask."""
    instances = embeddings.flatten(0, 1)
    if lengths is None or lengths.shape[0] == 1:
        return instances.unsqueeze(0), None
    sizes = lengths * embeddings.shape[1]
    counts: list[int] = sizes.tolist()
    mask = torch.arange(max(counts)) < sizes[:, None]
    return pad_sequence(list(instances.split(counts)), batch_first=True), mask.to(instances.device, non_blocking=True)


class Ensemble(ExamClassifier):
    """The mean of its members' calibrated probabilities."""

    def __init__(self, members: Sequence[ExamClassifier]) -> None:
        super().__init__(members[0].num_classes)
        self.members = nn.ModuleList(members)

    def logits(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        image = slices.transpose(0, 1).unsqueeze(0)
        each = torch.stack([member(image, lengths).log_softmax(dim=1) for member in self.members])
        return each.logsumexp(dim=0) - math.log(each.shape[0])
