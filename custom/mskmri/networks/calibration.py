"""Calibration is the network's last layer, so every route to a prediction, and every export, applies it."""

import torch
from torch import nn


class Calibration(nn.Module):
    """z' = scale z + bias, then drawn in so that no two logits differ by more than 1 / `damping`.

    It starts as the identity; `mskmri.evaluation.calibration` fits it. The order of binary scores never changes.
    """

    scale: torch.Tensor
    bias: torch.Tensor
    damping: torch.Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("bias", torch.zeros(num_classes))
        self.register_buffer("damping", torch.zeros(()))

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        z = logits.to(self.scale.dtype)
        z = (z - z.mean(dim=1, keepdim=True)) * self.scale + self.bias
        spread = z.amax(dim=1, keepdim=True) - z.amin(dim=1, keepdim=True)
        return z / torch.sqrt(1 + (spread * self.damping) ** 2)
