"""One network for each plane, fused as MRNet (Bien et al. 2018) or as Belton et al. 2021 do it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from mskmri.errors import UserError
from mskmri.networks.classifier import ExamClassifier, SliceClassifier
from mskmri.networks.heads import MaxPoolHead, without_padding
from mskmri.networks.series import series_of

FUSIONS = ("logistic", "slices", "features")


class _Planes(ExamClassifier):
    """Each exam's planes lie end to end, and `lengths` is (B, planes)."""

    def __init__(self, network: SliceClassifier, count: int) -> None:
        super().__init__(network.num_classes, network.flips)
        self.planes: Any = nn.ModuleList(copy.deepcopy(network) for _ in range(count))

    def divide(self, sizes: list[int]) -> None:
        raise UserError("three_planes is for one finding. For several, use the whole_study overlay.")

    def first_plane(self) -> Any:
        return self.planes[0]

    def _rows(self, x: torch.Tensor, lengths: torch.Tensor | None) -> list[torch.Tensor]:
        """The rows of `x` that belong to each plane."""
        if lengths is None:
            raise ValueError(
                "A model of several planes needs `lengths`. Use the bundle, mskmri deploy or mskmri label."
            )
        stack = series_of(x.shape[0], lengths)
        return [
            (stack % len(self.planes) == i).nonzero()[:, 0].to(x.device, non_blocking=True)
            for i in range(len(self.planes))
        ]

    def features(self, slices: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        rows = self._rows(slices, lengths)
        maps = [plane.features(slices[rows[i]], None) for i, plane in enumerate(self.planes)]
        return torch.cat(maps)[torch.cat(rows).argsort()]

    def _outputs(self, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        """(B, planes, whatever each plane's head gives)."""
        rows, outputs = self._rows(maps, lengths), []
        assert lengths is not None
        for i, plane in enumerate(self.planes):
            outputs.append(plane.outputs(maps[rows[i]], lengths[:, i] if lengths.shape[0] > 1 else None))
        return torch.stack(outputs, dim=1)


class LogisticFusion(_Planes):
    """Each plane is trained on its own loss. A logistic regression on their probabilities is fitted on validation."""

    weight: torch.Tensor
    bias: torch.Tensor

    def __init__(self, network: SliceClassifier, count: int) -> None:
        super().__init__(network, count)
        self.register_buffer("weight", torch.eye(self.num_classes).repeat(count, 1))
        self.register_buffer("bias", torch.zeros(self.num_classes))

    def scores(self, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        return self._outputs(maps, lengths)

    def combine(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.float().softmax(dim=2).flatten(1) @ self.weight + self.bias

    def fit_combination(self, scores: torch.Tensor, labels: torch.Tensor) -> None:
        from sklearn.linear_model import LogisticRegression

        inputs = scores.softmax(dim=2).flatten(1).double()
        spread = inputs.std(dim=0).mean().clamp(min=0.05)  # so that the penalty does not depend on how sure they are
        fitted = LogisticRegression(max_iter=1000).fit((inputs / spread).numpy(), labels.numpy())
        free = slice(-len(fitted.intercept_), None)  # for two classes it fits the second against the first
        self.weight.zero_()[:, free] = (torch.from_numpy(fitted.coef_.T) / spread).to(self.weight)
        self.bias.zero_()[free] = torch.from_numpy(fitted.intercept_).to(self.bias)


class _MaxOverSlices(nn.Module):
    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return without_padding(features, mask, float("-inf")).amax(dim=1)


class FeatureFusion(_Planes):
    """One head on all planes: on the maximum over all their slices, or on each plane's maximum `side_by_side`."""

    def __init__(self, network: SliceClassifier, count: int, side_by_side: bool) -> None:
        network.head = _MaxOverSlices()
        super().__init__(network, count)
        self.side_by_side = side_by_side
        width = network.encoder.out_features * (count if side_by_side else 1)
        self.head = MaxPoolHead(width, self.num_classes)

    def scores(self, maps: torch.Tensor, lengths: torch.Tensor | None) -> torch.Tensor:
        features = self._outputs(maps, lengths)
        return self.head(features.flatten(1).unsqueeze(1) if self.side_by_side else features).unsqueeze(1)


def fuse_planes(network: SliceClassifier, planes: Sequence[str], fusion: str = "logistic") -> ExamClassifier:
    """A copy of `network` for each plane. `fusion` is "logistic", "slices" or "features"."""
    if fusion not in FUSIONS:
        raise UserError(f"the fusion {fusion!r} is not one of {', '.join(FUSIONS)}.")
    if fusion == "logistic":
        return LogisticFusion(network, len(planes))
    return FeatureFusion(network, len(planes), side_by_side=fusion == "features")
