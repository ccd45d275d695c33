"""How unlike the training exams a stack of slices is. It is part of the network, so every export carries it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

COMPONENTS = 128  # directions with a variance of their own; all others share one


def texture(slices: torch.Tensor) -> torch.Tensor:
    """Slices (N, 1, H, W) -> (N, 32): the brightness in a 4 x 4 grid, and the size of edges at four scales."""
    side = min(int(slices.shape[2]), int(slices.shape[3]))
    x = F.avg_pool2d(slices, side // 128) if side >= 256 else slices
    features = [F.avg_pool2d(x, [int(x.shape[2]) // 4, int(x.shape[3]) // 4])[:, 0, :4, :4].flatten(1)]
    for _ in range(4):
        for edges in [x[:, :, :, 1:] - x[:, :, :, :-1], x[:, :, 1:] - x[:, :, :-1]]:
            features += [edges.abs().mean(dim=(2, 3)), (edges * edges).mean(dim=(2, 3))]
        x = F.avg_pool2d(x, 2)
    return torch.cat(features, dim=1)


def summaries(slices: torch.Tensor, maps: torch.Tensor, lengths: torch.Tensor | None) -> list[torch.Tensor]:
    """Two views of each stack: its texture, and the mean of the network's own feature maps at unit length."""
    rows = torch.cat([texture(slices.float()), maps.float().mean(dim=(2, 3))], dim=1)
    if lengths is None:
        means = rows.mean(dim=0, keepdim=True)
    else:
        counts, places = lengths.flatten()[:, None], torch.arange(rows.shape[0])
        inside = (places < counts.cumsum(0)) & (places >= counts.cumsum(0) - counts)
        means = (inside / counts.clamp(min=1)).to(rows.device) @ rows
    edges = torch.cat([means[:, 16:32:2], means[:, 17:32:2].sqrt()], dim=1)
    return [torch.cat([means[:, :16], (edges + 1e-3).log()], dim=1), F.normalize(means[:, 32:], dim=1)]


class Mahalanobis(nn.Module):
    """The distance from `mean`, with a standard deviation of 1 / `gains` along `axes` and 1 / `rest` across them."""

    mean: torch.Tensor
    axes: torch.Tensor
    gains: torch.Tensor
    rest: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("axes", torch.zeros(min(size, COMPONENTS), size))
        self.register_buffer("gains", torch.zeros(min(size, COMPONENTS)))
        self.register_buffer("rest", torch.zeros(()))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        centred = rows - self.mean
        along = centred @ self.axes.t()
        return (
            torch.cat([along * self.gains, (centred - along @ self.axes) * self.rest], dim=1).square().sum(dim=1).sqrt()
        )


class Familiarity(nn.Module):
    """The geometric mean of the views' distances. `mskmri.training.familiarity` scales it so that the limit is 1.

    Args:
        sizes: of the views that count, from the first.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.views = nn.ModuleList(Mahalanobis(size) for size in sizes)

    def forward(self, rows: list[torch.Tensor]) -> torch.Tensor:
        distances = torch.stack([view(rows[i]) for i, view in enumerate(self.views)])
        return distances.clamp(min=1e-6).log().mean(dim=0).exp()
