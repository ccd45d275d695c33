"""Putting a map back on the exam's own grid, by the affine that preprocessing left."""

from __future__ import annotations

from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import SpatialResample

from mskmri.errors import UserError
from mskmri.inference.explain.explainer import Explanation
from mskmri.io.volume_files import nifti_image
from mskmri.reports.pages import to_bytes


def on_own_grid(explanation: Explanation) -> np.ndarray:
    """The map as uint8, with 255 at the whole exam's peak, in the shape in which the exam was read."""
    exam = explanation.exam
    if exam.info.grid is None:
        raise UserError("heatmaps need an exam that was read by mskmri.LoadImageExamd.")
    maps = MetaTensor(torch.from_numpy(explanation.maps)[None], affine=torch.from_numpy(exam.affine))
    resample = SpatialResample(padding_mode="zeros", dtype=torch.float32)
    heat = resample(maps, torch.from_numpy(exam.info.grid.affine), exam.info.grid.shape)[0].numpy()
    return to_bytes(heat / max(heat.max(), 1e-30) * explanation.maps.max())


def write_nifti(path: Path, explanation: Explanation, levels: int | None = None) -> None:
    """The map in [0, 1] or, with `levels`, as that many bands numbered from 0."""
    assert explanation.exam.info.grid is not None
    heat = on_own_grid(explanation)
    voxels = heat if levels is None else heat // (256 // levels)
    image = nifti_image(voxels, explanation.exam.info.grid.affine)
    image.header.set_slope_inter(1 / 255 if levels is None else 1, 0)
    nibabel.save(image, path)
