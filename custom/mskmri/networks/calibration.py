"""Calibration is the network's last layer, so every route to a prediction, and every export, applies it."""

import torch
from torch import nn


class Calibration(nn.Module):
    """z' = scale z + bias, then limited so that no class has odds beyond 1 + 1 / `floor` against another.

    It starts by changing no probability; `mskmri.training.calibration` fits it.
    """

    scale: torch.Tensor
    bias: torch.Tensor
    floor: torch.Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.is_binary = num_classes == 2
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("bias", torch.zeros(num_classes))
        self.register_buffer("floor", torch.zeros(()))

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        z = logits.to(self.scale.dtype)
        z = (z - z.mean(dim=1, keepdim=True)) * self.scale + self.bias
        if self.is_binary:  # it nears the limit so slowly that sure exams never tie, and the AUC stays as it is
            return z / torch.sqrt(1 + ((z[:, 1:] - z[:, :1]) / torch.log(1 + 1 / self.floor)) ** 2)
        return (z.softmax(dim=1) + self.floor).clamp(min=1e-30).log()  # this keeps the order of each class's exams


class Calibrations(nn.Module):
    """A `Calibration` for each finding, whose logits lie side by side."""

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.sizes, self.each = sizes, nn.ModuleList(Calibration(size) for size in sizes)

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        parts = logits.split(self.sizes, dim=1)
        return torch.cat([calibration(parts[i]) for i, calibration in enumerate(self.each)], dim=1)
