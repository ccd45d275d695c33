"""Exams without geometry: NumPy arrays and folders of slice images. `READERS` has every format of one file."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mskmri.errors import UserError
from mskmri.io.volume import MAX_UNPACKED_BYTES, Volume, check_size, grey
from mskmri.io.volume_files import read_nifti, read_nrrd
from mskmri.spelling import natural_key

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")


def read_npy(path: Path) -> Volume:
    array = np.lib.format.open_memmap(path, mode="r")
    check_size(array.shape)
    if path.stat().st_size > array.offset + array.nbytes:
        raise UserError(f"it holds more data than its header's shape, {array.shape}. Save one array to a file")
    return _array_volume(np.array(array))


class _PickledArray:
    """Takes the place of `numpy.ndarray` while unpickling, so that the file cannot choose what is allocated."""

    def __init__(self, *_: Any) -> None:
        self.array: np.ndarray | None = None

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.fill(data, dtype, shape, "F" if fortran else "C")

    def fill(self, data: bytes | str, dtype: _PickledDtype, shape: Sequence[int], order: Any) -> _PickledArray:
        check_size(shape)
        buffer = data.encode("latin1") if isinstance(data, str) else data  # Python 2 wrote bytes as text
        self.array = np.frombuffer(buffer, dtype.dtype).reshape(shape, order=order).copy()
        return self


class _PickledDtype:
    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[uif][1248]", code):
            raise UserError("it holds something other than numbers. A .pck exam is one pickled NumPy array")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayUnpickler(pickle._Unpickler):
    """Rebuilds a numeric array without calling anything that the file names.

    It is the unpickler that is written in Python: the compiled one allocates a table of any size that a file asks for.
    """

    def find_class(self, module: str, name: str) -> Any:
        stand_ins: dict[tuple[str, str], Any] = {
            ("numpy", "_reconstruct"): _PickledArray,
            ("numpy", "ndarray"): None,
            ("numpy", "dtype"): _PickledDtype,
            ("numpy", "_frombuffer"): lambda *parts: _PickledArray().fill(*parts),
            ("_codecs", "encode"): lambda text, _: text,
        }
        if (key := (module.partition(".")[0], name)) not in stand_ins:
            raise UserError(f"it asks to run {module}.{name}. A .pck exam is one pickled NumPy array")
        return stand_ins[key]


def read_pickle(path: Path) -> Volume:
    if path.stat().st_size > MAX_UNPACKED_BYTES:
        raise UserError(f"it is past the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Crop or downsample the exam")
    with path.open("rb") as file:
        content = _ArrayUnpickler(file, encoding="latin1").load()
    if not isinstance(content, _PickledArray) or content.array is None:
        raise UserError("it holds no array. A .pck exam is one pickled NumPy array")
    return _array_volume(content.array)


def _array_volume(array: np.ndarray) -> Volume:
    if array.ndim == 4 and array.shape[-1] == 3:
        array = grey(array)
    if array.ndim == 4 and len(array) == 1:  # a channel axis, as MONAI keeps it
        array = array[0]
    if array.ndim == 3 and (
        array.shape[0] == array.shape[1] >= 3 * array.shape[2] or min(array.shape[:2]) >= max(96, 2 * array.shape[2])
    ):
        raise UserError(
            f"its shape {array.shape} looks like (row, column, slice). Arrays are read as (slice, row, column): "
            "save numpy.moveaxis(array, -1, 0)"
        )
    return Volume.without_geometry(array)


def read_slice_images(paths: Sequence[Path]) -> Volume:
    if len({path.parent for path in paths}) > 1:
        raise UserError("it has slice images in several folders. Give the folder of one series")
    paths = sorted(paths, key=natural_key)
    _check_numbering(paths)
    slices: list[np.ndarray] = []
    for path in paths:
        try:
            with Image.open(path) as image:
                check_size((len(paths), *image.size))
                image.verify()  # decoding skips a PNG's checksums
            with Image.open(path) as image:
                if getattr(image, "n_frames", 1) > 1:
                    raise UserError("it has several pages. Save one file per slice")
                is_grey = len(image.getbands()) == 1 and image.mode != "P"
                slices.append(np.asarray(image) if is_grey else grey(np.asarray(image.convert("RGB"))))
        except (OSError, SyntaxError, UserError, Image.DecompressionBombError) as error:
            raise UserError(f"{path.name} cannot be used: {error}") from None
        if (slices[-1].shape, slices[-1].dtype) != (slices[0].shape, slices[0].dtype):
            raise UserError(
                f"{path.name} differs from {paths[0].name} in size or bit depth. Keep one series per folder"
            )
    return Volume.without_geometry(np.stack(slices))


def _check_numbering(paths: Sequence[Path]) -> None:
    """The first number in which the names differ must count evenly, and nothing else may lie among them."""
    keys = [natural_key(path.stem) for path in paths]
    patterns = [tuple(key[::2]) for key in keys]
    usual = max(set(patterns), key=patterns.count)
    if len(usual) == 1 or patterns.count(usual) == 1:  # not a numbered set
        return
    if strays := [path.name for path, pattern in zip(paths, patterns, strict=True) if pattern != usual]:
        raise UserError(f"{strays[0]} is not numbered like the other slices. Keep only the slices in this folder")
    counters = [column for column in zip(*(key[1::2] for key in keys), strict=True) if len(set(column)) > 1]
    if counters and not (steps := np.diff(counters[0])).min() == steps.max() > 0:
        at = int(steps.argmax() if steps.min() else steps.argmin())
        raise UserError(
            f"a slice is missing, or the numbers do not give one order, between {paths[at].name} and "
            f"{paths[at + 1].name}. Keep one whole series in the folder, numbered 1, 2, 3"
        )


READERS: dict[str, Callable[[Path], Volume]] = {
    ".nii.gz": read_nifti,
    ".nii": read_nifti,
    ".nrrd": read_nrrd,
    ".nhdr": read_nrrd,
    ".npy": read_npy,
    ".pck": read_pickle,
}


def reader_for(path: Path) -> Callable[[Path], Volume] | None:
    return next((reader for suffix, reader in READERS.items() if path.name.lower().endswith(suffix)), None)


SUFFIXES = (*READERS, ".zip", ".dcm")  # of a file that is a whole exam


def suffix_of(name: str) -> str:
    return next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), "")


def stem_of(name: str) -> str:
    return name[: len(name) - len(suffix_of(name))]
