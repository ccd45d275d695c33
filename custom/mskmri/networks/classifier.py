"""Whole-exam classifiers: the one model shape, and an ensemble of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from mskmri.errors import UserError
from mskmri.networks.calibration import Calibration, Calibrations
from mskmri.networks.encoder import SliceEncoder
from mskmri.networks.familiarity import Familiarity, summaries
from mskmri.networks.heads import HeadForEach, LocatingHead, LogSumExpHead
from mskmri.networks.series import place_in_series, same_series


@torch.jit.unused
def _refuse_raw_exam(image: torch.Tensor) -> None:
    if getattr(getattr(image, "meta", {}).get("exam"), "is_as_read", False):
        raise ValueError("The input is an exam as it was read, not preprocessed. Use mskmri.load(...).predict(path).")


def _peak(image: torch.Tensor) -> float:
    low, high = torch.aminmax(image)
    return max(-float(low), float(high))


class ExamClassifier(nn.Module):
    """Exams (B, 1, S, H, W) in [0, 1] -> calibrated logits (B, K).

    Exams of different lengths come with `lengths` (B,), a CPU tensor, and either lie end to end as (1, 1, sum, H, W)
    or are padded at their ends. No padding reaches the backbone, and no exam changes another's result. The series of
    one exam follow each other, and `lengths` is then (B, series), with 0 for each that an exam lacks.

    With several findings, K is the sum of their `sizes`, and each finding's logits have a softmax of their own.

    A subclass gives `features` and `scores`. Most have one output to train; one with P of them also gives `combine`.

    Args:
        flips: average over the exam and its mirror image. Training does not, as it calls `scores`.
    """

    __jit_unused_properties__ = ("device",)

    def __init__(self, num_classes: int, flips: bool = False) -> None:
        super().__init__()
        self.num_classes, self.sizes, self.flips = num_classes, [num_classes], flips
        self.calibration: Any = Calibration(num_classes)
        self.familiarity: Familiarity | None = None  # fitted when training ends
        self.largest_input = 0.0  # that preprocessing could give, once it is known

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        views = [key for key in state_dict if key.startswith(f"{prefix}familiarity.") and key.endswith(".mean")]
        self.familiarity = Familiarity([len(state_dict[key]) for key in views]) if views else None
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, image: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        return self.assess(image, lengths)[0]

    @torch.jit.export
    def assess(self, image: torch.Tensor, lengths: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and how unlike the training exams each stack is. Above 1, the logits should not be trusted."""
        if image.dim() != 5 or image.shape[1] != 1:
            raise ValueError("The input must be (batch, 1, slice, row, column).")
        if not torch.jit.is_tracing() and 0 < self.largest_input < _peak(image):
            raise ValueError(
                "The input's values show that it was not preprocessed. Use mskmri.load(...).predict(path)."
            )
        slices = image.flatten(0, 2).unsqueeze(1)
        if not torch.jit.is_scripting() and not torch.jit.is_tracing():
            _refuse_raw_exam(image)
            slices = slices.as_subclass(torch.Tensor)  # a MetaTensor would copy its metadata in every layer
        if image.shape[0] > 1:
            if lengths is None:
                lengths = torch.full([image.shape[0]], image.shape[2])
            slices = slices[(torch.arange(image.shape[2]) < lengths.reshape(image.shape[0], -1).sum(1, True)).flatten()]
        logits, unfamiliarity = self.uncalibrated(slices, lengths)
        logits = self.calibration(logits)
        if not torch.jit.is_scripting() and not torch.jit.is_tracing():
            logits = logits.as_subclass(type(image))  # MONAI Label expects a MetaTensor back
        return logits, unfamiliarity

    def uncalibrated(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        maps = self.features(slices, lengths)
        logits = self.combine(self.averaged_scores(slices, maps, lengths))
        if self.familiarity is None:
            return logits, logits.new_zeros([1])
        else:  # TorchScript leaves this branch out if there is no module
            return logits, self.familiarity(summaries(slices, maps.detach(), lengths))

    def averaged_scores(self, slices: torch.Tensor, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        scores = self.scores(maps, lengths)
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

    def divide(self, sizes: list[int]) -> None:
        """Make its outputs those of several findings."""
        self.sizes, self.calibration = sizes, Calibrations(sizes)

    def calibrations(self) -> list[Calibration]:
        return [module for module in self.calibration.modules() if isinstance(module, Calibration)]

    @property
    def device(self) -> torch.device:
        return next(self.calibration.buffers()).device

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
        self.head: Any = head if isinstance(head, nn.Module) else head(encoder.out_features, num_classes)
        self.make_head = None if isinstance(head, nn.Module) else head
        self.gives_places = isinstance(self.head, LocatingHead)

    def divide(self, sizes: list[int]) -> None:
        super().divide(sizes)
        width = self.encoder.out_features
        if isinstance(self.head, LogSumExpHead | LocatingHead):
            self.head, self.gives_places = LocatingHead(width, sizes, self.head.hidden, self.head.sharpness), True
        elif self.make_head:
            self.head = HeadForEach([self.make_head(width, size) for size in sizes])

    def features(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        return self.encoder.features(slices)

    def outputs(self, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        if self.attention is not None:
            maps = self.attention(maps, lengths)
        embeddings = self.encoder.embed(maps)
        if self.gives_places:
            embeddings = with_places(embeddings, 0 if self.encoder.has_tokens else int(maps.shape[2]), lengths)
        features, mask = by_exam(embeddings, lengths)
        return self.head(features, mask)

    def scores(self, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        outputs = self.outputs(maps, lengths)
        return outputs.reshape(outputs.shape[0], -1, self.num_classes)


class ModuleClassifier(ExamClassifier):
    """Any `module` from (B, 1, S, H, W) to (B, K). Exams of different lengths reach it one at a time."""

    def __init__(self, module: nn.Module, num_classes: int) -> None:
        super().__init__(num_classes)
        self.module = module

    def features(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        return slices

    def scores(self, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        if lengths is None or lengths.shape[0] == 1:
            return self.module(maps.transpose(0, 1)[None])[:, None]
        counts: list[int] = lengths.reshape(lengths.shape[0], -1).sum(dim=1).tolist()
        exams = [exam.transpose(0, 1)[None] for exam in maps.split(counts)]
        if min(counts) == max(counts):
            return self.module(torch.cat(exams))[:, None]
        return torch.cat([self.module(exam) for exam in exams])[:, None]

    @torch.jit.unused
    def try_on(self, image: torch.Tensor) -> None:
        try:
            with torch.no_grad():
                found = tuple(self.module(image).shape)
        except Exception as error:  # each network has its own kinds
            raise UserError(
                f"the network cannot take an exam of shape {tuple(image.shape)} ({error}). If it needs more slices or "
                "a fixed number, end preprocessing with SpatialPadd or Resized."
            ) from error
        if found != (1, self.num_classes):
            raise UserError(f"the network gives an output of shape {found} for one exam, not (1, {self.num_classes}).")


def with_places(embeddings: torch.Tensor, rows: int, lengths: torch.Tensor | None) -> torch.Tensor:
    """(N, L, D) -> (N, L, D + 3): each patch's slice, row and column, from -1 to 1. With no `rows`, they are square."""
    count, patches = embeddings.shape[0], int(embeddings.shape[1])
    rows = min(rows, patches) if rows > 0 else int(patches**0.5)
    same, patch = same_series(count, lengths), torch.arange(patches)
    slices = ((place_in_series(same) - 0.5) / same.sum(dim=1))[:, None].expand(-1, patches)
    row = (torch.div(patch, patches // rows, rounding_mode="floor") + 0.5) / rows
    column = (patch % (patches // rows) + 0.5) / (patches // rows)
    places = 2 * torch.stack([slices, row.expand(count, -1), column.expand(count, -1)], dim=2) - 1
    return torch.cat([embeddings, places.to(embeddings.device, embeddings.dtype, non_blocking=True)], dim=2)


def parts_of(sizes: Sequence[int]) -> list[slice]:
    """Where each finding's classes lie among the outputs."""
    return [slice(*ends) for ends in pairwise([0, *accumulate(sizes)])]


def for_findings(network: ExamClassifier, sizes: Sequence[int]) -> ExamClassifier:
    """`network` with its outputs divided among findings of these numbers of classes."""
    if len(sizes) > 1:
        network.divide(list(sizes))
    return network


def by_exam(embeddings: torch.Tensor, lengths: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Embeddings (N, L, D) of exams that lie end to end -> a head's features (B, S L, D) and mask."""
    instances = embeddings.flatten(0, 1)
    if lengths is None or lengths.shape[0] == 1:
        return instances.unsqueeze(0), None
    sizes = lengths.reshape(lengths.shape[0], -1).sum(dim=1) * embeddings.shape[1]
    counts: list[int] = sizes.tolist()
    mask = torch.arange(max(counts)) < sizes[:, None]
    return pad_sequence(list(instances.split(counts)), batch_first=True), mask.to(instances.device, non_blocking=True)


class Ensemble(ExamClassifier):
    """The mean of its members' calibrated probabilities."""

    def __init__(self, members: Sequence[ExamClassifier]) -> None:
        super().__init__(members[0].num_classes)
        self.members: Any = nn.ModuleList(members)
        for_findings(self, members[0].sizes)

    def uncalibrated(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        logits, distances = [], []
        for member in self.members:
            own, unfamiliarity = member.uncalibrated(slices, lengths)
            parts = member.calibration(own).split(self.sizes, dim=1)
            logits.append(torch.cat([part.log_softmax(dim=1) for part in parts], dim=1))
            distances.append(unfamiliarity)
        return torch.stack(logits).logsumexp(dim=0) - math.log(len(logits)), torch.stack(distances).mean(dim=0)
