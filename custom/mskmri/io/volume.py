"""What every reader returns, and the limits that each checks in the headers before it allocates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mskmri.errors import UserError

MAX_VOXELS = 2**29
MAX_SIDE = 4096
MAX_FILES = 20_000
MAX_UNPACKED_BYTES = 4 * 2**30


class Grid(NamedTuple):
    shape: tuple[int, ...]
    affine: np.ndarray  # array index -> RAS millimetres


@dataclass
class ExamInfo:
    """What is known about an exam besides its voxels. It travels in `MetaTensor.meta["exam"]`."""

    has_geometry: bool = True
    plane: str | None = None
    slice_axis: int | None = None  # the array axis that crosses `plane`
    series: str = ""
    contrast: str | None = None
    patient: str | None = None
    notes: list[str] = field(default_factory=list)
    sources: list[tuple[Path, int | None]] = field(default_factory=list)  # DICOM (file, frame) along the last axis
    other_sources: list[tuple[Path, int | None]] = field(default_factory=list)  # those of any further planes
    # Set by `OrientSlices`:
    grid: Grid | None = None  # as read
    display: Grid | None = None  # as (slice, row, column)
    fingerprint: str = ""


@dataclass
class Volume:
    voxels: np.ndarray
    affine: np.ndarray  # array index -> RAS millimetres
    info: ExamInfo = field(default_factory=ExamInfo)

    @classmethod
    def without_geometry(cls, voxels: np.ndarray) -> Volume:
        return cls(voxels, np.eye(4), ExamInfo(has_geometry=False))


def check_size(shape: Sequence[int]) -> None:
    sides = [int(side) for side in shape]
    if math.prod(sides) > MAX_VOXELS or max(sides, default=0) > MAX_SIDE:
        raise UserError(
            f"its header declares {' x '.join(map(str, sides))} voxels, past the limit of {MAX_VOXELS:,} in all and "
            f"{MAX_SIDE} along one axis. If the header is right, crop or downsample the exam"
        )


def grey(pixels: np.ndarray) -> np.ndarray:
    """Drop a trailing RGB or RGBA axis whose colours are all equal."""
    if not ((pixels[..., 0] == pixels[..., 1]).all() and (pixels[..., 0] == pixels[..., 2]).all()):
        raise UserError("it is in colour (RGB that is not grey). Give the grey MR images, without overlays")
    return pixels[..., 0]
