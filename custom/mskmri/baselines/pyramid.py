"""MRPyrNet (Dunnhofer et al. 2021): a feature pyramid, pooled over concentric squares, with an output per level."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from mskmri.baselines.backbones import AlexNet, ELNet, Pretrained, make_convolution
from mskmri.networks.classifier import SliceClassifier
from mskmri.networks.encoder import SliceEncoder
from mskmri.networks.heads import MaxPoolHead

# The squares' sides at each level, for slices of 256 pixels. At other sizes they keep their share of the map.
_SIDES = {
    "mrnet": [[31, 25, 19, 13, 7], *[[15, 13, 9, 7, 3]] * 3, [7, 5, 3, 1]],
    "elnet": [[62, 52, 42, 30, 20, 10], [29, 25, 19, 13, 9, 3], [13, 11, 9, 5, 3, 1], [5, 3, 1], [5, 3, 1]],
}


class _Merge(nn.Module):
    def __init__(self, above: int, channels: int, norm: bool) -> None:
        super().__init__()
        self.down = nn.Sequential(
            make_convolution(above, channels, 1, norm=False), make_convolution(channels, channels, 3, norm=norm)
        )
        self.lateral = make_convolution(channels, channels, 1, norm=norm)

    def forward(self, above: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        return self.down(F.interpolate(above, [own.shape[2], own.shape[3]], mode="bilinear")) + self.lateral(own)


class Pyramid(nn.Module):
    """A backbone whose map is (N, all levels' details, 1, 1), the top level first.

    Args:
        over: "mrnet" or "elnet".
    """

    def __init__(self, over: str, pretrained: Pretrained = True) -> None:
        super().__init__()
        base = AlexNet(pretrained) if over == "mrnet" else ELNet(last_pool=False)
        self.stages, self.pretrained_cfg, self.feature_info = base.stages, base.pretrained_cfg, base.feature_info
        channels, self.sides = base.channels[::-1], _SIDES[over][::-1]
        self.merges = nn.ModuleList(_Merge(a, b, over == "elnet") for a, b in pairwise(channels))
        self.widths = [width * len(sides) for width, sides in zip(channels, self.sides, strict=True)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.forward_features(x)

    def forward_features(self, x: torch.Tensor) -> torch.Tensor:
        levels: list[torch.Tensor] = []
        for stage in self.stages:
            x = stage(x)
            levels.insert(0, x)
        for i, merge in enumerate(self.merges):
            levels[i + 1] = merge(levels[i], levels[i + 1])
        details = []
        for level, sides in zip(levels, self.sides):  # noqa: B905 - TorchScript has no `strict`
            size = int(level.shape[2])
            for side in sides:
                margin = (sides[0] - side) * size // (2 * sides[0])
                details.append(level[:, :, margin : size - margin, margin : size - margin].mean(dim=(2, 3)))
        return torch.cat(details, dim=1)[:, :, None, None]

    def forward_head(self, x: torch.Tensor) -> torch.Tensor:
        return x.flatten(1)


class _LevelHeads(nn.Module):
    def __init__(self, widths: list[int], num_classes: int, one_logit: bool) -> None:
        super().__init__()
        self.widths = widths
        self.levels = nn.ModuleList(MaxPoolHead(width, num_classes, one_logit) for width in widths)

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        parts = features.split(self.widths, dim=2)
        return torch.cat([level(parts[i], mask) for i, level in enumerate(self.levels)], dim=1)


class PyramidClassifier(SliceClassifier):
    """Every level is trained, and the one that is surest of a finding gives the prediction."""

    def __init__(self, encoder: SliceEncoder, num_classes: int, one_logit: bool = False, **options: Any) -> None:
        super().__init__(encoder, _LevelHeads(encoder.backbone.widths, num_classes, one_logit), num_classes, **options)

    def combine(self, scores: torch.Tensor) -> torch.Tensor:
        each = []
        for own in scores.split(self.sizes, dim=2):
            level = own.log_softmax(dim=2)[:, :, :1].argmin(dim=1, keepdim=True)
            each.append(own.gather(1, level.expand(-1, -1, own.shape[2]))[:, 0].log_softmax(dim=1))
        return torch.cat(each, dim=1)
