"""Planes: which one a volume was acquired in, and how a radiologist displays it.

Directions are in RAS: +x is the patient's right, +y anterior, +z superior.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mskmri.errors import UserError

# Where the (slice, row, column) indices grow on the display.
DISPLAY = {
    "sagittal": np.array([[-1, 0, 0], [0, 0, -1], [0, -1, 0]]),
    "coronal": np.array([[0, 1, 0], [0, 0, -1], [-1, 0, 0]]),
    "axial": np.array([[0, 0, -1], [0, -1, 0], [-1, 0, 0]]),
}
PLANES = tuple(DISPLAY)
SIDES = ("left", "right")
OBLIQUE = "oblique"  # between coronal and sagittal, with nothing to tell which

OBLIQUE_DEGREES = 32  # further than this from both coronal and sagittal, the nearest axis says little in a shoulder
MAX_TILT_DEGREES = 72  # no description or choice makes a series this far from a plane belong to it
OFF_CENTRE_MM = 50  # a volume this far from the scanner's midline shows which side it is
MIN_COVERAGE = 0.3  # shortest over longest extent; a thinner slab gives only strips when it is resliced


def check_plane(plane: str) -> str:
    if plane not in PLANES:
        raise UserError(f"the plane {plane!r} is not one of {', '.join(PLANES)}.")
    return plane


def check_side(side: object) -> str | None:
    if side and str(side).lower() not in SIDES:
        raise UserError(f"the side {side!r} is not left or right.")
    return str(side).lower() if side else None


def spacings(affine: np.ndarray) -> np.ndarray:
    return np.linalg.norm(affine[:3, :3], axis=0)


def letters(affine: np.ndarray) -> list[str]:
    """For (slice, row, column): the side of the patient that lies at the top, right, bottom and left of a picture."""
    directions = -affine[:3, 1], affine[:3, 2], affine[:3, 1], -affine[:3, 2]
    return [("RAS" if way.max() > -way.min() else "LPI")[np.abs(way).argmax()] for way in directions]


def normal_of(affine: np.ndarray, axis: int) -> np.ndarray:
    """The unit normal of the slices that are stacked along `axis`."""
    normal = np.cross(*np.delete(affine[:3, :3], axis, axis=1).T)
    return normal / np.linalg.norm(normal)


def tilt(normal: np.ndarray, plane: str) -> float:
    """The angle in degrees between slices with this normal and `plane`."""
    return math.degrees(math.acos(min(1.0, abs(float(normal @ DISPLAY[plane][0])))))


def is_placeholder(affine: np.ndarray) -> bool:
    """Whether this is what a library writes when it is given an array and no geometry."""
    return bool((np.abs(affine) == np.eye(4)).all())


def centre_of(affine: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return (affine @ [*((np.array(shape) - 1) / 2), 1])[:3]


def side_from_position(affine: np.ndarray, shape: Sequence[int]) -> str | None:
    x = centre_of(affine, shape)[0]
    return None if abs(x) < OFF_CENTRE_MM else "right" if x > 0 else "left"


def plane_of(normal: np.ndarray, *, oblique: bool, side: str | None = None, named: str | None = None) -> str:
    """The plane of slices with this normal.

    With `oblique` (a shoulder) the coronal plane runs from posteromedial to anterolateral and may lie nearer to
    sagittal. The plane `named` in the description settles that, or else the `side` ("left" or "right").
    """
    nearest = min(PLANES, key=lambda plane: tilt(normal, plane))
    if nearest == "axial" or not oblique:
        return nearest
    if named in ("coronal", "sagittal") and tilt(normal, named) < MAX_TILT_DEGREES:
        return named
    turn = math.degrees(math.atan2(abs(normal[0]), abs(normal[1])))
    if min(turn, 90 - turn) <= OBLIQUE_DEGREES:
        return nearest
    if side is None:
        return OBLIQUE
    return "coronal" if (normal[0] * normal[1] < 0) == (side == "right") else "sagittal"


def can_reslice(affine: np.ndarray, shape: Sequence[int]) -> bool:
    """Whether this is a near-isotropic block, which looks right along any of its axes."""
    spacing = spacings(affine)
    ratio, extent = spacing.max() / spacing.min(), spacing * shape
    isotropic = ratio < 1.505 or (ratio < 3.005 and spacing.max() < 1.505)
    return bool(isotropic and extent.min() / extent.max() >= MIN_COVERAGE)


def stack_axis(affine: np.ndarray, shape: Sequence[int]) -> int:
    """The axis that slices were acquired along: a clearly coarsest one, or else the one with the fewest voxels."""
    spacing = spacings(affine)
    _, second, coarsest = np.argsort(spacing)
    if spacing[coarsest] > 1.995 * spacing[second]:
        return int(coarsest)
    return min(range(3), key=lambda axis: (shape[axis], -spacing[axis]))


def axis_across(affine: np.ndarray, plane: str, *, oblique: bool, side: str | None) -> int:
    """The axis of a near-isotropic block that crosses `plane`."""
    normals = [normal_of(affine, axis) for axis in range(3)]
    return min(
        range(3), key=lambda i: (plane_of(normals[i], oblique=oblique, side=side) != plane, tilt(normals[i], plane))
    )


def slice_axis(affine: np.ndarray, shape: Sequence[int], plane: str, *, oblique: bool) -> tuple[int, list[str]]:
    """The axis that crosses `plane` in a volume that has no DICOM headers, and any note for the user."""
    side = side_from_position(affine, shape)
    if can_reslice(affine, shape):
        return axis_across(affine, plane, oblique=oblique, side=side), []
    axis = stack_axis(affine, shape)
    found = plane_of(normal_of(affine, axis), oblique=oblique, side=side)
    if found == OBLIQUE and plane != "axial":
        return axis, [unconfirmed(plane)]
    if found != plane:
        raise UserError(
            f"it holds {shape[axis]} {found} slices, {spacings(affine)[axis]:.1f} mm apart, which cannot be resliced "
            f"to {plane}. Give the {plane} series, or train with another --plane"
        )
    return axis, []


def unconfirmed(plane: str) -> str:
    return f"oblique slices of an unknown side, taken as {plane} because they are the only ones given"


def axis_along(affine: np.ndarray, direction: np.ndarray) -> int:
    return int(np.abs(direction @ (affine[:3, :3] / spacings(affine))).argmax())


def to_display(voxels: np.ndarray, affine: np.ndarray, display: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Permute and flip to (slice, row, column) as in a `DISPLAY`. Returns a view and its affine."""
    directions = affine[:3, :3] / spacings(affine)
    agreement = display @ directions  # (display axis, array axis)
    column, row = sorted({0, 1, 2} - {axis}, key=lambda other: abs(agreement[1, other]))
    index = np.zeros((4, 4))
    index[3, 3] = 1
    voxels = voxels.transpose(axis, row, column)
    for new, old in enumerate((axis, row, column)):
        index[old, new] = 1
        if agreement[new, old] < 0:
            voxels = np.flip(voxels, new)
            index[old, new], index[old, 3] = -1, voxels.shape[new] - 1
    return voxels, affine @ index
