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


def on_own_grid(explanation: Explanation) -> np.ndarray:
    """The map with the same peak, in the shape in which the exam was read."""
    exam = explanation.exam
    if exam.info.grid is None:
        raise UserError("heatmaps need an exam that was read by mskmri.LoadImageExamd.")
    maps = MetaTensor(torch.from_numpy(explanation.maps)[None], affine=torch.from_numpy(exam.affine))
    resample = SpatialResample(padding_mode="zeros", dtype=torch.float32)
    heat = resample(maps, torch.from_numpy(exam.info.grid.affine), exam.info.grid.shape)[0].numpy()
    return heat.clip(0) * np.float32(explanation.peak / max(heat.max(), 1e-30))


def write_nifti(path: Path, explanation: Explanation) -> None:
    assert explanation.exam.info.grid is not None
    step = max(explanation.peak, 1e-20) / 255  # a faint map keeps all its detail
    image = nifti_image((on_own_grid(explanation) / step).round().astype(np.uint8), explanation.exam.info.grid.affine)
    image.header.set_slope_inter(step, 0)
    nibabel.save(image, path)
