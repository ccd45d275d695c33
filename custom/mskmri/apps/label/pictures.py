"""Exams as files for viewers: one series as NIfTI for 3D Slicer, and every series in display order for our page."""

from __future__ import annotations

import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from mskmri.datasets.prepared import Refusal
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import digest, replacing, state_of
from mskmri.io import geometry
from mskmri.io.series.contrast import FLUID_SENSITIVE
from mskmri.io.study import every_series
from mskmri.io.volume import Volume
from mskmri.io.volume_files import nifti_image
from mskmri.io.walk import files_in
from mskmri.model.trained import Model
from mskmri.outputs import cache_folder

VIEWABLE = (".nii", ".nii.gz", ".nrrd")
_KEPT = 4  # studies


def _state(record: Record) -> list:
    return [record.side, *((file, state_of(file)) for file in record.files or files_in(record.image))]


def chosen_series(record: Record, models: Sequence[Model]) -> Path:
    """The exam's own file, or the series that the first model to accept it reads."""
    if record.image.name.endswith(VIEWABLE):
        return record.image
    key = digest(_state(record), record.series, [model.description.preprocessing for model in models])
    path = cache_folder(None) / f"{key}.nii.gz"
    if path.exists():
        return path
    for model in models:
        with suppress(UserError), replacing(path, durable=False) as scratch:
            loaded = model.preprocessing().transforms[0](record.as_item())
            item = loaded[0] if isinstance(loaded, list) else loaded  # a whole study's first series
            image = next(value for value in item.values() if hasattr(value, "affine"))
            nibabel.save(nifti_image(image[0].numpy(), image.affine.numpy()), scratch)
            break
    return path if path.exists() else record.image


def as_displayed(voxels: np.ndarray, affine: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """(slice, row, column), in the plane in which it was acquired. An array with no geometry stays as it is."""
    if affine is None:
        return voxels, np.eye(4)
    axis = geometry.stack_axis(affine, voxels.shape)
    plane = geometry.plane_of(geometry.normal_of(affine, axis), oblique=False)
    return geometry.to_display(voxels, affine, geometry.DISPLAY[plane], axis)


def write_plain(path: Path, stack: np.ndarray, affine: np.ndarray) -> None:
    """A NIfTI whose bytes, after its header, are the slices in turn, row by row."""
    nibabel.save(nifti_image(stack.T, affine[:, [2, 1, 0, 3]]), path)


class Pictures:
    """The series of the last few exams that were opened, in a private folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock = folder, threading.Lock()
        self._studies: dict[str, tuple[Path, list[dict[str, Any]]]] = {}

    def describe(self, record: Record) -> list[dict[str, Any]]:
        return self._open(record)[1]

    def file(self, record: Record, number: str) -> Path:
        if not (path := self._open(record)[0] / f"{number}.nii").exists():
            raise UserError(f"{record.exam} has no readable series {number}.")
        return path

    def _open(self, record: Record) -> tuple[Path, list[dict[str, Any]]]:
        key = digest(record.image, _state(record))
        with self._lock:
            if key not in self._studies:
                try:
                    series = every_series(record.image, record.side, record.files)
                except UserError as error:
                    raise UserError(Refusal.of(record, error).reason) from None
                folder = Path(tempfile.mkdtemp(prefix="series-", dir=self.folder))
                self._studies[key] = (
                    folder,
                    [{"name": name} | _write(folder / f"{i}.nii", own) for i, (name, own) in enumerate(series)],
                )
            while len(self._studies) > _KEPT:
                shutil.rmtree(self._studies.pop(next(iter(self._studies)))[0])
            return self._studies[key]


def _write(path: Path, volume: Volume | str) -> dict[str, Any]:
    """Returns what the page needs to show it."""
    if isinstance(volume, str):
        return {"fault": volume}
    info = volume.info
    stack, affine = as_displayed(volume.voxels, volume.affine if info.has_geometry else None)
    is_whole = stack.min() >= 0 and stack.max() < 2**16 and np.array_equal(stack, stack.round())
    write_plain(path, stack.astype(np.uint16) if is_whole else stack, affine)
    low, high = np.percentile(stack[:, ::3, ::3], [0.5, 99.5]).tolist()
    _, tall, wide = geometry.spacings(affine).tolist()
    return {
        "window": [low, high] if high > low else [float(stack.min()), float(stack.max())],
        "is_fluid_sensitive": info.contrast in FLUID_SENSITIVE,
        "plane": info.plane,
        "aspect": tall / wide,
        "letters": geometry.letters(affine) if info.has_geometry else [],
        "side": info.identity.side if info.side_is_stated else "",
        "notes": [objection.text for objection in info.objections],
    }
