"""From a volume on its own grid to a stack of square slices in [0, 1]. The affine follows every step."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from nibabel.affines import from_matvec

from mskmri.errors import Cause, Objection, UserError
from mskmri.io import geometry
from mskmri.io.volume import ExamInfo, Grid

MAX_SLICES = 1024
_MIDDLE_MM = 20  # nearer to the scanner's midline, a joint's position says nothing of its side


def _with(voxels: torch.Tensor, affine: np.ndarray | torch.Tensor, info: ExamInfo | None) -> MetaTensor:
    meta = {"original_channel_dim": 0} | ({"exam": replace(info, is_as_read=False)} if info else {})
    return MetaTensor(voxels, affine=torch.as_tensor(affine), meta=meta)


def _parts(image: torch.Tensor) -> tuple[torch.Tensor, np.ndarray, ExamInfo | None]:
    if isinstance(image, MetaTensor):
        return image.as_tensor(), image.affine.cpu().numpy(), image.meta.get("exam")
    return image, np.eye(4), ExamInfo(has_geometry=False)


def fingerprint(stack: np.ndarray) -> str:
    """A hash of the pixels that is the same for any file format, axis order and slice order."""
    slices = sorted(hashlib.sha256(np.ascontiguousarray(image, dtype=np.float32).data).digest() for image in stack)
    return hashlib.sha256(b"".join(slices)).hexdigest()[:32]


class OrientSlices(Transform):
    """Permute and flip (1, X, Y, Z) to (1, slice, row, column) as a radiologist displays `plane`.

    Nothing is interpolated, and an array without geometry stays as it was read.

    Args:
        plane: by default, and for each series of a whole study, the one that it was loaded for.
        mirror: show a left joint as if it were a right one, so that medial and lateral lie the same way in all.

    Raises:
        UserError: thick slices of another plane, or more than `MAX_SLICES`.
    """

    def __init__(self, plane: str | None = None, mirror: bool = False) -> None:
        self.plane, self.mirror = plane and geometry.check_plane(plane), mirror

    def __call__(self, image: torch.Tensor) -> MetaTensor:
        tensor, affine, info = _parts(image)
        voxels = tensor.reshape(tensor.shape[-3:]).cpu().numpy()
        info = replace(info or ExamInfo())
        info.grid = info.grid or Grid(voxels.shape, affine)
        plane = info.plane if info.left_out is not None else self.plane or info.plane
        if not info.has_geometry:
            display, info.slice_axis = np.eye(3), 0
        elif plane is None:
            raise UserError("OrientSlices needs a plane, given to it or to the loader.")
        else:
            display = geometry.DISPLAY[plane]
            if info.plane != plane or info.slice_axis is None:
                info.slice_axis, info.notes = geometry.slice_axis(
                    info.grid.affine, info.grid.shape, plane, oblique=True
                )
        axis = geometry.axis_along(affine, info.grid.affine[:3, info.slice_axis])  # a transform may have moved it
        voxels, affine = geometry.to_display(voxels, affine, display, axis)
        if len(voxels) > MAX_SLICES:
            raise UserError(f"it has {len(voxels)} slices, past the limit of {MAX_SLICES}. Crop it to the joint.")
        stack = np.require(voxels, np.float32, ["C", "W"])
        info.display, info.fingerprint = Grid(stack.shape, affine), fingerprint(stack)
        oriented = torch.from_numpy(stack)[None]
        if self.mirror and plane and _is_left(info):
            axis, flip = 0 if plane == "sagittal" else 2, np.eye(4)
            flip[axis, axis], flip[axis, 3] = -1, stack.shape[axis] - 1
            oriented, affine, info.is_mirrored = oriented.flip(axis + 1), affine @ flip, True
        return _with(oriented, affine, info)


def _is_left(info: ExamInfo) -> bool:
    """By the headers or the table, or else by where it lay. An array of no stated side is taken as it is."""
    if info.identity.side or not (info.has_geometry and info.grid):
        return info.identity.side == "left"
    x = geometry.centre_of(info.grid.affine, info.grid.shape)[0]
    if abs(x) < _MIDDLE_MM:
        text = "nothing tells whether it is a left or a right joint, which this model must know; a side column does"
        info.objections = [*info.objections, Objection(Cause.NO_ORIENTATION, text)]
        return False
    info.notes = [*info.notes, f"no side is stated, and it is taken as {'left' if x < 0 else 'right'} by its position"]
    return x < 0


class AverageSlices(Transform):
    """Average thin slices into slabs of about `thickness` millimetres. Thick slices and arrays stay as they are."""

    def __init__(self, thickness: float = 3.0) -> None:
        self.thickness = thickness

    def __call__(self, image: torch.Tensor) -> MetaTensor:
        tensor, affine, info = _parts(image)
        count = min(tensor.shape[1], int(self.thickness / geometry.spacings(affine)[0] + 0.49))
        if count < 2 or (info and not info.has_geometry):
            return _with(tensor, affine, info)
        slabs, spare = divmod(tensor.shape[1], count)
        to_old = np.diag([float(count), 1, 1, 1])
        to_old[0, 3] = spare // 2 + (count - 1) / 2
        tensor = tensor[:, spare // 2 : spare // 2 + slabs * count].unflatten(1, (slabs, count)).mean(dim=2)
        return _with(tensor, affine @ to_old, info)


class ScaleExamIntensity(Transform):
    """Map the exam's `lower` and `upper` percentiles to 0 and 1, and clip. Bit depth and gain then do not matter."""

    _SAMPLE = 2**17  # percentiles of a larger exam come from evenly spaced rows and columns of every slice

    def __init__(self, lower: float = 0.5, upper: float = 99.5) -> None:
        self.percentiles = lower, upper

    def __call__(self, image: torch.Tensor) -> MetaTensor:
        tensor, affine, info = _parts(image)
        step = max(1, int((tensor.numel() / self._SAMPLE) ** 0.5))
        low, high = np.percentile(tensor[..., ::step, ::step].cpu().numpy(), self.percentiles).tolist()
        if high <= low:  # nearly all background
            low, high = tensor.min().item(), tensor.max().item()
        return _with((tensor - low).div_(high - low or 1.0).clamp_(0, 1), affine, info)


class ResizeSlices(Transform):
    """Fit each slice into `size` x `size`, keeping its proportions in millimetres, centred on background.

    Args:
        field_of_view: the millimetres that `size` spans, about the slice's centre. By default, and in an array that
            has no geometry, the whole slice.
    """

    def __init__(self, size: int, mode: str = "bicubic", field_of_view: float | None = None) -> None:
        if mode not in ("bicubic", "bilinear"):
            raise UserError(f"the mode of ResizeSlices is bicubic or bilinear, not {mode!r}.")
        self.size, self.mode, self.field_of_view = size, mode, field_of_view

    def __call__(self, image: torch.Tensor) -> MetaTensor:
        tensor, affine, info = _parts(image)
        lowest, highest = tensor.aminmax()
        low, high, spacing = min(0, lowest.item()), max(1, highest.item()), geometry.spacings(affine)[1:]
        field = self.field_of_view if info is None or info.has_geometry else None
        if field:
            top, left = margins = np.maximum(0, (tensor.shape[-2:] - field / spacing) // 2).astype(int)
            tensor = tensor[..., top : tensor.shape[-2] - top, left : tensor.shape[-1] - left]
            affine = affine @ from_matvec(np.eye(3), [0, *margins])
        old = np.array(tensor.shape[-2:])
        extent = old * spacing
        # The small offset keeps an exact half from rounding differently after a header's loss of precision.
        new = np.maximum(1, np.floor(self.size * extent / (field or extent.max()) + 0.5013)).astype(int)
        if (new != old).any():
            tensor = F.interpolate(tensor, new.tolist(), mode=self.mode, antialias=True).clamp_(low, high)
        top, left = before = (self.size - new) // 2
        bottom, right = self.size - new - before
        if (new != self.size).any():
            tensor = F.pad(tensor, (left, right, top, bottom), value=low)
        to_old = np.diag([1, *(old / new), 1])
        to_old[1:3, 3] = (0.5 - before) * old / new - 0.5
        return _with(tensor, affine @ to_old, info)


class _OnKeys(MapTransform):
    transform: Callable[[torch.Tensor], MetaTensor]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        return item | {key: self.transform(item[key]) for key in self.key_iterator(item)}


class OrientSlicesd(_OnKeys):
    """Dictionary form of `OrientSlices`."""

    def __init__(self, keys: KeysCollection, *, plane: str | None = None, mirror: bool = False) -> None:
        super().__init__(keys)
        self.transform = OrientSlices(plane, mirror)


class AverageSlicesd(_OnKeys):
    """Dictionary form of `AverageSlices`."""

    def __init__(self, keys: KeysCollection, *, thickness: float = 3.0) -> None:
        super().__init__(keys)
        self.transform = AverageSlices(thickness)


class ScaleExamIntensityd(_OnKeys):
    """Dictionary form of `ScaleExamIntensity`."""

    def __init__(self, keys: KeysCollection, *, lower: float = 0.5, upper: float = 99.5) -> None:
        super().__init__(keys)
        self.transform = ScaleExamIntensity(lower, upper)


class ResizeSlicesd(_OnKeys):
    """Dictionary form of `ResizeSlices`."""

    def __init__(
        self, keys: KeysCollection, *, size: int, mode: str = "bicubic", field_of_view: float | None = None
    ) -> None:
        super().__init__(keys)
        self.transform = ResizeSlices(size, mode, field_of_view)


class JoinPlanesd(MapTransform):
    """Put the stacks under `keys` end to end as `name`, with their slice counts as "lengths".

    The result has the first plane's affine and facts, with those of the others inside.
    """

    def __init__(self, keys: KeysCollection, *, name: str = "image") -> None:
        super().__init__(keys)
        self.name = name

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        stacks = [item.pop(key) for key in self.keys]
        info = replace(stacks[0].meta["exam"], others=[stack.meta["exam"] for stack in stacks[1:]])
        item[self.name] = _with(torch.cat([stack.as_tensor() for stack in stacks], dim=1), stacks[0].affine, info)
        item["lengths"] = [stack.shape[1] for stack in stacks]
        return item
