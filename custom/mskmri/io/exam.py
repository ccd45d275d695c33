"""`read_exam`: the one way from a file or folder to voxels."""

from __future__ import annotations

import os
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from mskmri.errors import UserError
from mskmri.files import OUTPUT_MARKER
from mskmri.io import formats, geometry
from mskmri.io.dicom import headers as dicom
from mskmri.io.dicom.pixels import read_stack
from mskmri.io.series import SeriesRules, choose_series
from mskmri.io.volume import MAX_FILES, MAX_UNPACKED_BYTES, Volume


def read_exam(
    path: str | os.PathLike,
    plane: str | None = None,
    *,
    series: str | int | None = None,
    rules: SeriesRules | None = None,
    files: Sequence[Path] | None = None,
) -> MetaTensor:
    """Read one exam on its own grid.

    Args:
        path: a DICOM file, series or study, a zip of one, a NIfTI, NRRD, `.npy` or `.pck` file, or a folder of
            slice images.
        plane: "sagittal", "coronal" or "axial". It picks the series, and refuses thick slices of another plane.
        series: a DICOM series' number, UID or description, in place of the `rules`.
        files: the exam's own files, where `path` holds several studies.

    Returns:
        Rescaled values as float32 of shape (1, X, Y, Z), with a RAS affine and an `ExamInfo` in `meta["exam"]`.
        An array without geometry keeps its (slice, row, column) order and has the identity affine.

    Raises:
        UserError: the exam is missing, damaged, ambiguous or too large. The message starts with its path.
    """
    path, rules = Path(path), rules or SeriesRules()
    if plane is not None:
        geometry.check_plane(plane)
    try:
        if not path.exists():
            raise UserError("no such file or folder. Check the path")
        with opened(path) as source, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pydicom")  # about values that do not bear on the image
            volume = _read(source, files, plane, rules, None if series is None else str(series))
        voxels = _checked(volume)
        info = volume.info
        if plane and info.has_geometry and info.slice_axis is None:
            info.slice_axis, info.notes = geometry.slice_axis(volume.affine, voxels.shape, plane, oblique=rules.oblique)
        info.plane = plane
    except UserError as error:
        raise UserError(f"{path}: {error}.") from None
    except Exception as error:  # a parser can raise anything on a damaged file, and one exam must not stop a batch
        reason = " ".join(str(error).split())[:200]
        raise UserError(
            f"{path}: it cannot be read ({type(error).__name__}: {reason}). Copy or export it again."
        ) from error
    return MetaTensor(torch.from_numpy(voxels)[None], affine=torch.from_numpy(volume.affine), meta={"exam": info})


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def files_in(path: Path) -> list[Path]:
    """An exam's files in a stable order, less the clutter of operating systems."""
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    for folder, names in walk(path):
        found += [folder / name for name in names]
        if len(found) > MAX_FILES:
            raise UserError(f"it holds more than {MAX_FILES:,} files, the limit for one exam. Give one study's folder")
    return found


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder under `root` but our own results, with its file names. Links are followed, unless they loop."""
    for top, folders, names in os.walk(root, followlinks=True):
        here = Path(top)
        inner = [
            name for name in sorted(folders) if not is_clutter(name) and not (here / name / OUTPUT_MARKER).exists()
        ]
        folders[:] = [name for name in inner if not here.resolve().is_relative_to((here / name).resolve())]
        yield here, sorted(name for name in names if not is_clutter(name))


@contextmanager
def opened(path: Path) -> Iterator[Path]:
    """`path` itself or, for a zip, a private scratch folder with its contents."""
    if path.suffix.lower() != ".zip" or path.is_dir():
        yield path
        return
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(prefix="mskmri-") as scratch:
        members = archive.infolist()
        if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise UserError(
                f"it unpacks to more than the limit of {MAX_FILES:,} files or {MAX_UNPACKED_BYTES >> 30} GiB. "
                "Zip one study at a time"
            )
        if len({member.filename for member in members}) < len(members):
            raise UserError("it holds several files under one name. Zip the study with its folders")
        archive.extractall(scratch)  # drops "..", drives and leading slashes, and makes no links
        yield Path(scratch)


def _read(
    path: Path, files: Sequence[Path] | None, plane: str | None, rules: SeriesRules, series: str | None
) -> Volume:
    files = files or files_in(path)
    volumes = [(reader, file) for file in files if (reader := formats.reader_for(file))]
    images = [file for file in files if file.suffix.lower() in formats.IMAGE_SUFFIXES]
    others = sorted(set(files) - set(images) - {file for _, file in volumes})
    if dicoms := [file for file in others if dicom.looks_like_dicom(file)]:
        choice = choose_series(dicom.find_stacks(dicoms), plane, rules, series)
        volume = read_stack(choice.stack)
        volume.info.contrast, volume.info.slice_axis, volume.info.notes = (
            choice.contrast,
            choice.slice_axis,
            choice.notes,
        )
        return volume
    if len(volumes) > 1:
        raise UserError(f"it holds {len(volumes)} volumes ({volumes[0][1].name}, ...). Give the file of one")
    if volumes:
        return volumes[0][0](volumes[0][1])
    if len(images) == 1:
        raise UserError("it is a single image file. Give the folder with all slices of the exam")
    if images:
        return formats.read_slice_images(images)
    raise UserError(
        "it holds no DICOM, NIfTI, NRRD, .npy, .pck or slice images. Check the path, or convert it to one of these"
    )


def _checked(volume: Volume) -> np.ndarray:
    voxels = volume.voxels
    while voxels.ndim > 3 and voxels.shape[-1] == 1:
        voxels = voxels[..., 0]
    if voxels.ndim != 3 or voxels.size == 0:
        raise UserError(f"it is {voxels.ndim}D, of shape {voxels.shape}. An exam is one 3D stack: save a single volume")
    if voxels.dtype.kind not in "uif":
        raise UserError(f"its values are {voxels.dtype}, not real numbers. Save the magnitude image")
    if not np.isfinite(volume.affine).all() or abs(np.linalg.det(volume.affine[:3, :3])) < 1e-9:
        raise UserError("its voxel size or orientation is invalid. Convert it again from DICOM")
    voxels = voxels.astype(np.float32, copy=False)
    low, high = voxels.min(), voxels.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        raise UserError("it has NaN or infinite voxels. Replace them, or convert the exam again")
    if low == high:
        raise UserError(f"it is constant (every voxel is {low:g}). Export the exam again")
    return voxels
