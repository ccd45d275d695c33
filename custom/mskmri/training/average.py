"""A moving average of the weights, which validation and the saved model get in place of the latest ones."""

from __future__ import annotations

import torch
from torch import nn


class WeightAverage:
    """Between epochs the network holds the average, and `other` the weights that training goes on from.

    Args:
        decay: for each update. It starts lower, so that a short run soon forgets its first weights.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.own, self.decay = [parameter for parameter in network.parameters() if parameter.requires_grad], decay
        self.other = [parameter.detach().clone() for parameter in self.own]

    @torch.no_grad()
    def update(self, updates: int) -> None:
        weight = 1 - min(self.decay, updates / (updates + 9))
        for average, latest in zip(self.other, self.own, strict=True):
            average.lerp_(latest, weight)

    @torch.no_grad()
    def swap(self) -> None:
        for other, own in zip(self.other, self.own, strict=True):
            held = own.clone()
            own.copy_(other)
            other.copy_(held)
