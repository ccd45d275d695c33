"""Our reading of Kim et al. 2020, who published no code."""

import torch
from torch import nn

from mskmri.networks.heads import without_padding


class WeightedSumHead(nn.Module):
    """A learned weight for each of `positions` slices, the weighted sum of their embeddings, and a linear layer.

    For another slice count the weights are interpolated along the stack.
    """

    def __init__(self, in_features: int, num_classes: int, positions: int = 16) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(positions))
        self.linear = nn.Linear(in_features, num_classes)

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        present = without_padding(torch.ones_like(features[:, :, :1], dtype=torch.float32), mask, 0.0)
        count, positions = present.sum(dim=1, keepdim=True), self.weights.shape[0]
        place = ((present.cumsum(dim=1) - 0.5) / count * positions - 0.5).clamp(0, positions - 1)
        nearness = (1 - (place - torch.arange(positions, device=place.device)).abs()).clamp(min=0)
        weights = (nearness * self.weights).sum(dim=2, keepdim=True) / count
        return self.linear((without_padding(features, mask, 0.0) * weights).sum(dim=1))
