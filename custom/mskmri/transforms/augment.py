"""Augmentation of a whole exam at once, on whichever device holds it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.transforms import MapTransform, Randomizable, Transform


class RandSliceAugment(Randomizable, Transform):
    """One random affine, flip, brightness and contrast for all slices of a stack, so that they stay aligned.

    Takes (1, S, H, W), and keeps it within [0, 1] or its own wider range. The defaults are the shoulder paper's.

    Args:
        rotation: the largest angle, in degrees.
        scale: the zoom lies within 1 - `scale` and 1 + `scale`; likewise `brightness` and `contrast`.
        shift: the largest shift, as a share of the side.
        flip: the probability of a left-right flip.
        reverse: the probability of reversing the slice order, which varies between exams and between sides.
    """

    def __init__(
        self,
        *,
        rotation: float = 15,
        scale: float = 0.1,
        shift: float = 0.1,
        flip: float = 0.5,
        brightness: float = 0.1,
        contrast: float = 0.1,
        reverse: float = 0.5,
    ) -> None:
        self.ranges = np.array([math.radians(rotation), scale, 2 * shift, 2 * shift, brightness, contrast])
        self.probabilities = np.array([flip, reverse])

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        draws = self.R.random(8)
        angle, zoom, dx, dy, brighter, sharper = ((2 * draws[:6] - 1) * self.ranges).tolist()
        flip, reverse = (draws[6:] < self.probabilities).tolist()

        cos, sin, side = math.cos(angle) / (1 + zoom), math.sin(angle) / (1 + zoom), -1 if flip else 1
        height, width = image.shape[-2:]
        x = torch.linspace(1 / width - 1, 1 - 1 / width, width, device=image.device) * side
        y = torch.linspace(1 / height - 1, 1 - 1 / height, height, device=image.device)[:, None]
        grid = torch.stack([cos * x + (dx - sin * y), sin * x + (dy + cos * y)], dim=-1)

        low, high = image.float().aminmax()
        low, high = low.clamp(max=0), high.clamp(min=1)
        stack = (image.flip(1) if reverse else image).float() - low
        if image.device.type == "cpu":  # its kernel gives each thread whole entries of the batch
            count, threads = stack.shape[1], torch.get_num_threads()
            stack = stack.reshape(
                next(n for n in range(min(count, threads), count + 1) if count % n == 0), -1, height, width
            )
        stack = F.grid_sample(stack, grid.expand(len(stack), -1, -1, -1), align_corners=False).view(image.shape)
        gain = 1 + brighter
        offset = low + stack.mean() * (-sharper * gain)  # contrast turns about the exam's mean
        return torch.add(offset, stack, alpha=(1 + sharper) * gain, out=stack).clamp_(low, high)


class RandSampleSlices(Randomizable, Transform):
    """Keep at most `count` slices of (1, S, H, W), one from each of that many equal stretches, in their order."""

    def __init__(self, count: int = 24) -> None:
        self.count = count

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        if image.shape[1] <= self.count:
            return image
        edges = np.arange(self.count + 1) * image.shape[1] // self.count
        return torch.stack([image[:, i] for i in self.R.randint(edges[:-1], edges[1:])], dim=1)


class _RandOnKeys(Randomizable, MapTransform):
    kind: type

    def __init__(self, keys: str = "image", **options: float) -> None:
        MapTransform.__init__(self, keys)
        self.transform = self.kind(**options)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        self.transform.R = self.R
        return dict(data) | {key: self.transform(data[key]) for key in self.key_iterator(data)}


class RandSliceAugmentd(_RandOnKeys):
    """Dictionary form of `RandSliceAugment`."""

    kind = RandSliceAugment


class RandSampleSlicesd(_RandOnKeys):
    """Dictionary form of `RandSampleSlices`."""

    kind = RandSampleSlices
