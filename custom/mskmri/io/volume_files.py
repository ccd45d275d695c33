"""NIfTI and NRRD. Their libraries unpack without a bound and skip the checksum, so the bytes are read here."""

from __future__ import annotations

import bz2
import gzip
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nibabel
import nrrd
import numpy as np

from mskmri.errors import Cause, Objection, UserError
from mskmri.io.geometry import spacings
from mskmri.io.volume import MAX_HEADER_BYTES, Volume, check_size, grey, read_declared

_SLACK = 512  # bytes that some writers add after the voxels
_SAME_DIRECTION_COSINE = 0.8  # a registration may turn the sform this far from the qform
_NRRD_UNPACKERS: dict[str, Any] = {"gzip": gzip.open, "gz": gzip.open, "bzip2": bz2.open, "bz2": bz2.open}
_NRRD_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps"), (-1, -1, 1)),
}
_NO_ORIENTATION = "its header has no orientation"


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(f"its compressed data are damaged ({error}). Copy or convert it again") from None


def read_nifti(path: Path) -> Volume:
    with _unpacking(), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        start = stream.read(nibabel.Nifti2Header.sizeof_hdr)
        kind = nibabel.Nifti2Image if nibabel.Nifti2Header.may_contain_header(start) else nibabel.Nifti1Image
        if not kind.header_class.may_contain_header(start):
            raise UserError("it does not start with a NIfTI header. Copy or convert it again")
        header = kind.header_class(start[: kind.header_class.sizeof_hdr])
        check_size(shape := header.get_data_shape())
        offset = min(max(header.get_data_offset(), header.single_vox_offset), MAX_HEADER_BYTES)
        stream.seek(0)
        image = kind.from_stream(
            read_declared(stream, offset + math.prod(shape) * header.get_data_dtype().itemsize, _SLACK)
        )
    voxels = np.array(image.dataobj)
    if voxels.dtype.names:
        voxels = grey(np.stack([voxels[name] for name in voxels.dtype.names], axis=-1))
    if not (header["sform_code"] or header["qform_code"]):
        return Volume.without_orientation(voxels, _NO_ORIENTATION)
    volume = Volume(voxels, image.affine.copy())
    volume.affine[:3] *= {"meter": 1000, "micron": 0.001}.get(header.get_xyzt_units()[0], 1)
    if header["sform_code"] and header["qform_code"] and _disagree(header.get_sform(), header.get_qform()):
        text = "its two orientations, the sform and the qform, contradict each other; the sform would be used"
        volume.info.objections.append(Objection(Cause.NO_ORIENTATION, text))
    return volume


def _disagree(first: np.ndarray, second: np.ndarray) -> bool:
    cosines = (first[:3, :3] * second[:3, :3]).sum(axis=0) / (spacings(first) * spacings(second)).clip(1e-12)
    return bool(cosines.min() < _SAME_DIRECTION_COSINE)


def nifti_image(voxels: np.ndarray, affine: np.ndarray) -> nibabel.Nifti1Image:
    """With a qform too. ITK and 3D Slicer refuse an sform with any shear, which rounded DICOM positions give it."""
    image = nibabel.Nifti1Image(voxels, affine)
    image.set_qform(affine, "scanner", update_affine=False)
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    return image


def _nrrd_header(path: Path) -> tuple[dict[str, Any], int, str | None]:
    """The header, its length, and the name of any file that has the voxels."""
    with path.open("rb") as file:
        start = io.BytesIO(file.read(MAX_HEADER_BYTES // 16))
    header = nrrd.read_header(start)
    return header, start.tell(), header.get("data file", header.get("datafile"))


def with_data_file(path: Path) -> list[Path]:
    """A `.nhdr`, and the file beside it that has its voxels."""
    with suppress(Exception):  # reading it will say what is wrong
        if detached := _nrrd_header(path)[2]:
            return [path, path.with_name(Path(detached).name)]
    return [path]


def read_nrrd(path: Path) -> Volume:
    (header, offset, detached), source = _nrrd_header(path), path
    check_size(header["sizes"])
    if detached:
        source, offset = path.parent / detached, 0
        if Path(detached).name != detached.removeprefix("./") or not source.is_file():
            raise UserError(f"its voxels are in {Path(detached).name}, which must lie beside it. Copy both")
    with _unpacking(), source.open("rb") as file:
        file.seek(offset)
        voxels = _nrrd_voxels(header, file)

    signs = _NRRD_TO_RAS.get(header.get("space", "").lower())
    if signs is None or "space directions" not in header:
        return Volume.without_orientation(voxels, _NO_ORIENTATION)
    directions = np.asarray(header["space directions"], dtype=float)
    spatial = ~np.isnan(directions).any(axis=1)
    affine = np.eye(4)
    affine[:3] = np.diag(signs) @ np.column_stack([*directions[spatial][:3], header.get("space origin", np.zeros(3))])
    return Volume(voxels.transpose(np.argsort(~spatial, kind="stable")), affine)


def _nrrd_voxels(header: dict[str, Any], file: io.BufferedReader) -> np.ndarray:
    layout = {key: header[key] for key in ("type", "endian", "dimension", "sizes", "encoding") if key in header}
    for _ in range(min(header.get("line skip", header.get("lineskip", 0)), MAX_HEADER_BYTES)):
        file.readline(MAX_HEADER_BYTES)
    if header["encoding"] not in ("raw", *_NRRD_UNPACKERS):  # text, which is no smaller than its numbers
        return nrrd.read_data(layout, file)
    layout["encoding"] = "raw"
    one_voxel = nrrd.read_data(layout | {"dimension": 1, "sizes": np.array([1])}, io.BytesIO(bytes(8)))
    size = math.prod(header["sizes"].tolist()) * one_voxel.itemsize
    skip = header.get("byte skip", header.get("byteskip", 0))
    stream = _NRRD_UNPACKERS[header["encoding"]](file) if header["encoding"] != "raw" else file
    if skip < 0:  # the voxels are the last bytes
        content = read_declared(stream, size, MAX_HEADER_BYTES)
        content.seek(-size, io.SEEK_END)
    else:
        stream.read(min(skip, MAX_HEADER_BYTES))
        content = read_declared(stream, size, _SLACK)
    return nrrd.read_data(layout, content)
