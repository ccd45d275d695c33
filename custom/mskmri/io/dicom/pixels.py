"""One stack of DICOM slices to a volume, if it is whole and evenly spaced."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import ImplicitVRLittleEndian

from mskmri.errors import UserError
from mskmri.io.dicom.headers import SAME_POSITION_MM, Frame, Stack, frame_normal
from mskmri.io.volume import ExamInfo, Volume, check_size, grey

ORIENTATION_TOLERANCE = 5e-3
SPACING_TOLERANCE = 0.1  # of the distance between slices


def _check_geometry(stack: Stack) -> None:
    frames, first = stack.ordered, stack.first
    spacing = first.vector("PixelSpacing", 2)
    if spacing is None or spacing.min() <= 0:
        raise UserError(f"{first.name} has no pixel spacing")
    for frame in frames:
        if int(frame.get("NumberOfFrames") or 1) != len(frame.header.get("PerFrameFunctionalGroupsSequence") or [0]):
            raise UserError(f"{frame.path.name} has frames with no position of their own")
        if not np.allclose(frame.orientation, first.orientation, atol=ORIENTATION_TOLERANCE):  # type: ignore[arg-type]
            raise UserError(f"{frame.name} is not parallel to {first.name}")
        own = frame.vector("PixelSpacing", 2)
        if (
            (frame.header.Columns, frame.header.Rows) != stack.shape[:2]
            or own is None
            or abs(own - spacing).max() > 1e-3
        ):
            raise UserError(f"{frame.name} differs from {first.name} in size or pixel spacing")
    if len(frames) == 1:
        return
    moves = np.diff(np.array([frame.position for frame in frames]), axis=0)
    steps = moves @ frame_normal(first)
    if steps.min() < SAME_POSITION_MM:
        at = int(steps.argmin())
        raise UserError(f"{frames[at].name} and {frames[at + 1].name} lie at one position, as in a 4D series")
    deviation = np.linalg.norm(moves - moves[steps.argmin()], axis=1)
    if deviation.max() > max(SPACING_TOLERANCE * steps.min(), 0.1):
        at = int(deviation.argmax())
        raise UserError(
            f"a slice is missing or displaced: the gap between {frames[at].name} and {frames[at + 1].name} is "
            f"{np.linalg.norm(moves[at]):.1f} mm where others are {steps.min():.1f} mm"
        )


def _decode(path: Path) -> np.ndarray:
    """Stored values as (frame, row, column), with bright meaning more signal."""
    try:
        dataset = pydicom.dcmread(path, force=True)
        if "TransferSyntaxUID" not in dataset.file_meta:
            dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian  # the default of a file with no preamble
        pixels = pydicom.pixels.pixel_array(dataset)
    except Exception as error:  # each codec has its own kinds
        raise UserError(
            f"{path.name} is truncated or cannot be decoded ({' '.join(str(error).split())[:160]})"
        ) from None
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        pixels = grey(pydicom.pixels.apply_color_lut(pixels, dataset))
    elif dataset.get("SamplesPerPixel", 1) > 1:
        pixels = grey(pixels)
    elif dataset.get("PhotometricInterpretation") == "MONOCHROME1":
        pixels = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - pixels.astype(np.int64)
    return pixels.reshape(-1, dataset.Rows, dataset.Columns)


def read_stack(stack: Stack) -> Volume:
    """Decode a stack into (column, row, slice), after checking that it is whole and evenly spaced."""
    check_size(stack.shape)
    by_file: dict[Path, list[tuple[int, Frame]]] = defaultdict(list)
    for place, frame in enumerate(stack.ordered):
        check_size((*stack.shape[:2], int(frame.get("NumberOfFrames") or 1)))
        by_file[frame.path].append((place, frame))
    try:
        if stack.faults:
            raise UserError("; ".join(stack.faults[:5]))
        _check_geometry(stack)
        voxels = np.empty(stack.shape[::-1], dtype=np.float32)
        for path, frames in by_file.items():
            pixels = _decode(path)
            for place, frame in frames:
                slope, intercept = frame.number("RescaleSlope") or 1, frame.number("RescaleIntercept") or 0
                stored = pixels[frame.index or 0]
                voxels[place] = stored if (slope, intercept) == (1, 0) else stored * float(slope) + intercept
    except UserError as error:
        raise UserError(f"in series {stack.label}, {error}. Export the series again") from None
    patient = str(stack.first.get("PatientID") or "").strip() or None
    sources = [(frame.path, frame.index) for frame in stack.ordered]
    return Volume(voxels.T, stack.affine, ExamInfo(series=stack.label, patient=patient, sources=sources))
