"""`read_exam`: the one way from a file or folder to voxels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from mskmri.errors import Cause, Objection, UserError, user_error_behind
from mskmri.io import formats, geometry, vocabulary
from mskmri.io.dicom.files import looks_like_dicom
from mskmri.io.dicom.pixels import read_stack
from mskmri.io.dicom.stacks import find_stacks
from mskmri.io.discovery import without_masks
from mskmri.io.series.choice import Series, SeriesRules, choose_series, describe, sides_in, tie
from mskmri.io.series.completeness import blanked
from mskmri.io.volume import BothSides, Grid, Identity, Unreadable, Volume
from mskmri.io.walk import files_in, opened


def read_exam(
    path: str | os.PathLike,
    plane: str | None = None,
    *,
    series: str | int | None = None,
    side: str | None = None,
    rules: SeriesRules | None = None,
    files: Sequence[Path] | None = None,
    trust_placeholder: bool = False,
) -> MetaTensor:
    """Read one exam on its own grid. What a model may hold against it is in the `objections` of its `ExamInfo`.

    Args:
        path: a DICOM file, series or study, a zip of one, a NIfTI, NRRD, `.npy` or `.pck` file, or a folder of
            slice images.
        plane: "sagittal", "coronal" or "axial". It picks the series, and refuses thick slices of another plane.
        series: a DICOM series' number, UID or description, in place of the `rules`.
        side: "left" or "right", for a study of both.
        files: the exam's own files, where `path` holds several studies.
        trust_placeholder: orient by an identity affine too, as the models of format 1 were trained.

    Returns:
        Rescaled values as float32 of shape (1, X, Y, Z), with a RAS affine and an `ExamInfo` in `meta["exam"]`.
        An array without geometry keeps its (slice, row, column) order and has the identity affine.

    Raises:
        Unreadable: the exam is missing, damaged, ambiguous or too large. The message starts with its path.
    """
    path, rules, side = Path(path), rules or SeriesRules(), geometry.check_side(side)
    if plane is not None:
        geometry.check_plane(plane)
    with reading(path) as source:
        files = files or files_in(source)
        if dicoms := dicom_files(files):
            volume = _read_study(dicoms, plane, rules, None if series is None else str(series), side)
        else:
            volume = as_stack(read_other(_named_volume(source, files, series, plane), trust_placeholder))
            volume.info.identity = Identity(side=side or "")
        return as_image(volume, plane, rules)


def as_image(volume: Volume, plane: str | None, rules: SeriesRules) -> MetaTensor:
    voxels, info = volume.voxels, volume.info
    if plane and info.has_geometry and info.slice_axis is None:
        info.slice_axis, info.notes = geometry.slice_axis(volume.affine, voxels.shape, plane, oblique=rules.oblique)
    info.plane, info.grid, info.is_as_read = plane, Grid(voxels.shape, volume.affine), True
    meta = {"exam": info, "original_channel_dim": 0}
    return MetaTensor(torch.from_numpy(voxels)[None], affine=torch.from_numpy(volume.affine), meta=meta)


def sides_of_exam(path: Path, files: Sequence[Path] | None = None) -> set[str]:
    """The sides that a study's headers show. No pixel is read."""
    with reading(path) as source:
        dicoms = dicom_files(files or files_in(source))
        return sides_in(describe(find_stacks(dicoms), SeriesRules())) if dicoms else set()


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Open `path`, and turn whatever goes wrong into an `Unreadable` that starts with it."""
    try:
        if not path.exists():
            raise UserError("no such file or folder. Check the path")
        with opened(path) as source, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pydicom")  # about values that do not bear on the image
            yield source
    except Unreadable as error:
        raise type(error)(f"{path}: {error}.", error.identity) from None
    except Exception as error:  # a parser can raise anything on a damaged file, and one exam must not stop a batch
        if cause := user_error_behind(error):
            raise Unreadable(f"{path}: {str(cause).removesuffix('.')}.") from None
        reason = error.strerror if isinstance(error, OSError) and error.strerror else " ".join(str(error).split())[:200]
        message = f"{path}: it cannot be read ({type(error).__name__}: {reason}). Copy or export it again."
        raise Unreadable(message) from None


def dicom_files(files: Sequence[Path]) -> list[Path]:
    others = [
        file for file in files if not formats.reader_for(file) and file.suffix.lower() not in formats.IMAGE_SUFFIXES
    ]
    return [file for file in sorted(others) if looks_like_dicom(file)]


def _read_study(
    files: Sequence[Path], plane: str | None, rules: SeriesRules, name: str | None, side: str | None
) -> Volume:
    with described(files, rules, side) as (study, identity):
        chosen, *equals = choose_series(study, plane, rules, name, side)
        volume = read_series(chosen, identity, rules, side)
        if any(not np.array_equal(read_stack(other.stack).voxels, volume.voxels) for other in equals):
            raise tie([chosen, *equals])
    return volume


@contextmanager
def described(files: Sequence[Path], rules: SeriesRules, side: str | None) -> Iterator[tuple[list[Series], Identity]]:
    """A study's series and its identity, which any refusal inside carries too."""
    stacks = find_stacks(files)
    frame = stacks[0].first
    identity = Identity(frame.text("StudyInstanceUID"), frame.text("AccessionNumber"), side or "")
    try:
        study = describe(stacks, rules)
        if len(sides := sides_in(study)) == 1:
            identity = identity._replace(side=sides.pop())
        yield study, identity
    except UserError as error:
        raise (BothSides if isinstance(error, BothSides) else Unreadable)(str(error), identity) from None


def read_series(chosen: Series, identity: Identity, rules: SeriesRules, side: str | None) -> Volume:
    volume = as_stack(read_stack(chosen.stack))
    info = volume.info
    info.contrast, info.role, info.slice_axis = chosen.contrast, chosen.role, chosen.slice_axis
    info.origin = chosen.stack.first.origin
    info.notes, info.objections = chosen.notes, info.objections + chosen.objections(rules)
    info.identity, info.side_is_stated = identity._replace(side=side or chosen.side or ""), chosen.side_is_stated
    return volume


def _named_volume(root: Path, files: Sequence[Path], series: str | int | None, plane: str | None) -> Sequence[Path]:
    """Of a folder's volumes, the one called `series`, or else the only one named after `plane` that is no mask."""
    volumes = [file for file in files if formats.reader_for(file)]
    if series is None or not volumes or not root.is_dir():
        files = without_masks(root, files)
        named = [file for file in files if formats.reader_for(file) and plane and plane_named(file) == plane]
        return named if len(named) == 1 else files
    wanted = str(series).lower()
    if not (named := [file for file in volumes if wanted in (file.name.lower(), formats.stem_of(file.name).lower())]):
        raise UserError(f"no series is called {series!r}. Name one of its files, such as {volumes[0].name}")
    return named


def plane_named(path: Path) -> str | None:
    planes = vocabulary.PLANES | {"axial": vocabulary.AXIAL}
    named = vocabulary.meanings(vocabulary.plain(path.name), planes)
    return named[0] if len(named) == 1 else None


def read_other(files: Sequence[Path], trust_placeholder: bool) -> Volume:
    volumes = [(reader, file) for file in files if (reader := formats.reader_for(file))]
    images = [file for file in files if file.suffix.lower() in formats.IMAGE_SUFFIXES]
    if len(volumes) > 1:
        raise UserError(
            f"it holds {len(volumes)} volumes ({volumes[0][1].name}, ...). Give the file of one, or --series"
        )
    if volumes:
        volume = volumes[0][0](volumes[0][1])
        if volume.info.has_geometry and geometry.is_placeholder(volume.affine):
            array = Volume.without_orientation(volume.voxels, "its affine is the identity, which is only a placeholder")
            volume.info.objections = array.info.objections
            return volume if trust_placeholder else array
        return volume
    if len(images) == 1:
        raise UserError("it is a single image file. Give the folder with all slices of the exam")
    if images:
        return formats.read_slice_images(images)
    raise UserError(
        "it holds no DICOM, NIfTI, NRRD, .npy, .pck or slice images. Check the path, or convert it to one of these"
    )


def as_stack(volume: Volume) -> Volume:
    """Make the voxels 3D and float32, if they are an image at all."""
    voxels = volume.voxels
    while voxels.ndim > 3 and voxels.shape[-1] == 1:
        voxels = voxels[..., 0]
    if voxels.ndim != 3 or voxels.size == 0:
        raise UserError(f"it is {voxels.ndim}D, of shape {voxels.shape}. An exam is one 3D stack: save a single volume")
    if voxels.dtype.kind not in "uif":
        raise UserError(f"its values are {voxels.dtype}, not real numbers. Save the magnitude image")
    if not np.isfinite(volume.affine).all() or abs(np.linalg.det(volume.affine[:3, :3])) < 1e-9:
        raise UserError("its voxel size or orientation is invalid. Convert it again from DICOM")
    volume.voxels = voxels = voxels.astype(np.float32, copy=False)
    layers = np.moveaxis(voxels, int(np.argmax(np.abs(voxels.strides))), 0)  # as the file has them
    lows, highs = layers.min(axis=(1, 2)), layers.max(axis=(1, 2))
    low, high = lows.min(), highs.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        raise UserError("it has NaN or infinite voxels. Replace them, or convert the exam again")
    if low == high:
        raise UserError(f"it is constant (every voxel is {low:g}). Export the exam again")
    if sign := blanked(layers, lows == highs):
        volume.info.objections.append(Objection(Cause.INCOMPLETE, f"{sign}, as after an interrupted copy"))
    return volume
