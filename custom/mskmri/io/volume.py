"""What every reader returns, and the limits that each checks in the headers before it allocates."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mskmri.errors import Cause, Objection, UserError

MAX_VOXELS = 2**29
MAX_SIDE = 4096
MAX_FILES = 20_000
MAX_UNPACKED_BYTES = 4 * 2**30
MAX_HEADER_BYTES = 32 * 2**20
_CHUNK = 2**22


class Grid(NamedTuple):
    shape: tuple[int, ...]
    affine: np.ndarray  # array index -> RAS millimetres


class Identity(NamedTuple):
    """Which exam this is, by its DICOM headers. What they do not say is empty."""

    study_uid: str = ""
    accession: str = ""
    side: str = ""  # "left" or "right"


class Origin(NamedTuple):
    """Where an exam was made and of whom, by its DICOM headers. What they do not say is empty."""

    scanner: str = ""
    site: str = ""
    sex: str = ""
    age: str = ""  # in years


@dataclass
class ExamInfo:
    """What is known about an exam besides its voxels. It travels in `MetaTensor.meta["exam"]`."""

    has_geometry: bool = True
    plane: str | None = None
    slice_axis: int | None = None  # the axis of `grid` that crosses `plane`
    series: str = ""
    contrast: str | None = None
    role: str | None = None  # what the series is, if it is no ordinary image: see `Role`
    patient: str | None = None
    identity: Identity = field(default_factory=Identity)
    origin: Origin = field(default_factory=Origin)
    side_is_stated: bool = False  # or else it comes from where the joint lay in the scanner
    notes: list[str] = field(default_factory=list)
    objections: list[Objection] = field(default_factory=list)  # a model refuses the exam unless they are accepted
    sources: list[tuple[Path, int | None]] = field(default_factory=list)  # DICOM (file, frame) along the last axis
    others: list[ExamInfo] = field(default_factory=list)  # of any further planes
    grid: Grid | None = None  # as read
    is_as_read: bool = False
    left_out: list[str] | None = None  # set for each series of a whole study: which others were not read, and why
    # Set by `OrientSlices`:
    display: Grid | None = None  # as (slice, row, column)
    fingerprint: str = ""
    is_mirrored: bool = False


class Unreadable(UserError):
    """An exam that gives no voxels, with whatever its headers said of its `identity`."""

    def __init__(self, message: str, identity: Identity | None = None) -> None:
        super().__init__(message)
        self.identity = identity or Identity()


class BothSides(Unreadable):
    """A study of the left and the right joint, which is two exams."""


@dataclass
class Volume:
    voxels: np.ndarray
    affine: np.ndarray  # array index -> RAS millimetres
    info: ExamInfo = field(default_factory=ExamInfo)

    @classmethod
    def without_geometry(cls, voxels: np.ndarray) -> Volume:
        return cls(voxels, np.eye(4), ExamInfo(has_geometry=False))

    @classmethod
    def without_orientation(cls, voxels: np.ndarray, why: str) -> Volume:
        """A NIfTI or NRRD that is only an array: (column, row, slice) if its last axis is the shortest."""
        while voxels.ndim > 3 and voxels.shape[-1] == 1:
            voxels = voxels[..., 0]
        volume = cls.without_geometry(voxels.T if voxels.shape[-1] < voxels.shape[0] else voxels)
        text = f"{why}, so its plane and which way is up are unknown; converting it again from DICOM mends that"
        volume.info.objections.append(Objection(Cause.NO_ORIENTATION, text))
        return volume


def check_size(shape: Sequence[int]) -> None:
    sides = [int(side) for side in shape]
    if math.prod(sides) > MAX_VOXELS or max(sides, default=0) > MAX_SIDE or min(sides, default=0) < 0:
        raise UserError(
            f"its header declares {' x '.join(map(str, sides))} voxels, past the limit of {MAX_VOXELS:,} in all and "
            f"{MAX_SIDE} along one axis. If the header is right, crop or downsample the exam"
        )


def read_declared(stream: Any, size: int, slack: int = 0) -> io.BytesIO:
    """The `size` bytes that a header declares. Reading on to the stream's end makes a decompressor check its sum.

    Memory grows with what the stream really holds, and never beyond `size` and `slack`.
    """
    content = io.BytesIO()
    while chunk := stream.read(min(_CHUNK, size + slack + 1 - content.tell())):
        content.write(chunk)
    if not size <= content.tell() <= size + slack:
        found = "less" if content.tell() < size else "more"
        raise UserError(
            f"it is damaged: it holds {found} than the {size:,} bytes that its header declares. Copy it again"
        )
    content.seek(0)
    return content


def grey(pixels: np.ndarray) -> np.ndarray:
    """Drop a trailing RGB or RGBA axis whose colours are all equal."""
    if not ((pixels[..., 0] == pixels[..., 1]).all() and (pixels[..., 0] == pixels[..., 2]).all()):
        raise UserError("it is in colour (RGB that is not grey). Give the grey MR images, without overlays")
    return pixels[..., 0]
