"""Putting a map back on the exam's own grid, undoing the resize, the padding, the flips and the permutation."""

from __future__ import annotations

from pathlib import Path

import nibabel
import numpy as np
import torch
import torch.nn.functional as F
from nibabel.orientations import apply_orientation, io_orientation

from mskmri.errors import UserError
from mskmri.inference.predict import Explanation
from mskmri.io.volume_files import nifti_image
from mskmri.reports.pages import to_bytes


def on_own_grid(explanation: Explanation) -> np.ndarray:
    """The map as uint8, with 255 at its peak, in the shape in which the exam was read."""
    exam, maps = explanation.exam, torch.from_numpy(explanation.maps)
    if exam.info.grid is None or exam.info.display is None:
        raise UserError("heatmaps need mskmri.OrientSlicesd in the preprocessing.")
    to_input = np.linalg.solve(exam.affine, exam.info.display.affine)  # only scales and shifts rows and columns
    rows, columns = (
        torch.tensor(
            (2 * (to_input[i, i] * np.arange(exam.info.display.shape[i]) + to_input[i, 3]) + 1) / maps.shape[i] - 1
        )
        for i in (1, 2)
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1).float()
    shown = F.grid_sample(
        maps[:, None], grid.expand(len(maps), -1, -1, -1), padding_mode="border", align_corners=False
    )[:, 0]
    heat = to_bytes((shown / shown.max().clamp(min=1e-30)).numpy())
    return apply_orientation(heat, io_orientation(np.linalg.solve(exam.info.grid.affine, exam.info.display.affine)))


def write_nifti(path: Path, explanation: Explanation, levels: int | None = None) -> None:
    """The map in [0, 1] or, with `levels`, as that many bands numbered from 0."""
    assert explanation.exam.info.grid is not None
    heat = on_own_grid(explanation)
    voxels = heat if levels is None else heat // (256 // levels)
    image = nifti_image(voxels, explanation.exam.info.grid.affine)
    image.header.set_slope_inter(1 / 255 if levels is None else 1, 0)
    nibabel.save(image, path)
