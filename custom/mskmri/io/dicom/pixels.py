"""One stack of DICOM slices to a volume, if it is whole and evenly spaced."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames

from mskmri.errors import UserError
from mskmri.io.dicom.files import read_whole
from mskmri.io.dicom.headers import Frame, Stack
from mskmri.io.volume import ExamInfo, Volume, check_size, grey

ORIENTATION_TOLERANCE = 5e-3
SPACING_TOLERANCE = 0.1  # of the distance between slices
_JPEG_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}


def _check_geometry(stack: Stack) -> None:
    frames, first = stack.frames, stack.first
    spacing = first.vector("PixelSpacing", 2)
    if "MOSAIC" in first.image_type:
        raise UserError("the slices are tiled in one picture, a mosaic, which dcm2niix can take apart")
    if spacing is None or spacing.min() <= 0:
        raise UserError(f"{first.name} has no pixel spacing")
    for frame in frames:
        if int(frame.get("NumberOfFrames") or 1) != len(frame.header.get("PerFrameFunctionalGroupsSequence") or [0]):
            raise UserError(f"{frame.path.name} has frames with no position of their own")
        if not np.allclose(frame.orientation, first.orientation, atol=ORIENTATION_TOLERANCE):  # type: ignore[arg-type]
            raise UserError(f"{frame.name} is not parallel to {first.name}")
        own = frame.vector("PixelSpacing", 2)
        same_size = (frame.header.Columns, frame.header.Rows) == stack.shape[:2]
        if not same_size or own is None or abs(own - spacing).max() > 1e-3:
            raise UserError(f"{frame.name} differs from {first.name} in size or pixel spacing")
    if len(frames) == 1:
        return
    moves = np.diff(np.array([frame.position for frame in frames]), axis=0)
    steps = moves @ first.normal
    deviation = np.linalg.norm(moves - moves[steps.argmin()], axis=1)
    if deviation.max() > max(SPACING_TOLERANCE * abs(steps.min()), 0.25):  # positions may be rounded to 0.1 mm
        at = int(deviation.argmax())
        raise UserError(
            f"a slice is missing or displaced: the gap between {frames[at].name} and {frames[at + 1].name} is "
            f"{np.linalg.norm(moves[at]):.1f} mm where others are {steps.min():.1f} mm"
        )


def _encoded_size(stream: bytes) -> tuple[int, int] | None:
    """The (rows, columns) in a JPEG, JPEG-LS or JPEG 2000 stream's own header, which is what its decoder allocates."""
    if not stream.startswith(b"\xff\xd8"):
        if (start := stream.find(b"\xff\x4f\xff\x51")) < 0:
            return None
        right, bottom, left, top = struct.unpack_from(">4I", stream, start + 8)
        return bottom - top, right - left
    at = 2
    while stream[at + 1] not in _JPEG_FRAME_MARKERS:
        at += 1 if stream[at + 1] == 0xFF else 2 + int.from_bytes(stream[at + 2 : at + 4])
    rows, columns = struct.unpack_from(">2H", stream, at + 5)
    return rows, columns


def _check_pixel_data(dataset: Dataset, declared: int) -> None:
    """pydicom would cut off what is too much, which shears the picture if the header's size is wrong."""
    syntax, size = dataset.file_meta.TransferSyntaxUID, (dataset.Rows, dataset.Columns)
    if not syntax.is_encapsulated:
        fits = len(dataset.get("PixelData") or b"") < declared + max(2, min(size))
    elif syntax == uid.RLELossless:
        fits = True
    else:
        streams = generate_frames(dataset.PixelData, number_of_frames=int(dataset.get("NumberOfFrames") or 1))
        fits = all(_encoded_size(stream) in (size, None) for stream in streams)
    if not fits:
        raise UserError(f"its pixel data do not fit the {size[0]} rows and {size[1]} columns of its header")


def _stored_values(path: Path, header: Dataset) -> tuple[np.ndarray, Dataset]:
    values = header.Rows * header.Columns * int(header.get("NumberOfFrames") or 1)
    declared = values * min(header.get("SamplesPerPixel") or 1, 4) * min(header.get("BitsAllocated") or 16, 64) // 8
    syntax = uid.UID(header.file_meta.get("TransferSyntaxUID") or "")
    try:
        dataset = read_whole(path, declared)
        _check_pixel_data(dataset, declared)
        return pydicom.pixels.pixel_array(dataset), dataset
    except UserError as error:
        raise UserError(f"{path.name} cannot be used: {error}") from None
    except Exception as error:  # each codec has its own kinds
        is_lossy_jpeg = syntax.name.startswith("JPEG Full") or syntax == uid.JPEGExtended12Bit
        if is_lossy_jpeg and header.get("BitsStored", 8) > 8:
            raise UserError(
                f"{path.name} is compressed as lossy 12-bit JPEG, for which no decoder is installed. Unpack it with "
                "DCMTK's dcmdjpeg, or run `pip install pylibjpeg-libjpeg` (GPL), or else use no lossy compression"
            ) from None
        reason = " ".join(str(error).split())[:160]
        raise UserError(f"{path.name} is truncated or cannot be decoded ({reason})") from None


def _decode(path: Path, header: Dataset) -> tuple[np.ndarray, np.ndarray | None]:
    """Stored values as (frame, row, column), with bright meaning more signal, and where they are only padding."""
    pixels, dataset = _stored_values(path, header)
    shape, padding = (-1, dataset.Rows, dataset.Columns), None
    if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return grey(pydicom.pixels.apply_color_lut(pixels, dataset)).reshape(shape), None
    if dataset.get("SamplesPerPixel", 1) > 1:
        return grey(pixels).reshape(shape), None
    bounds = [dataset.get(key) for key in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if bounds := [bound for bound in bounds if isinstance(bound, int)]:
        stored = np.array(bounds).astype(pixels.dtype)  # a signed value may have been written as unsigned
        padding = ((pixels >= stored.min()) & (pixels <= stored.max())).reshape(shape)
    if dataset.get("PhotometricInterpretation") == "MONOCHROME1":
        pixels = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - pixels.astype(np.int64)
    return pixels.reshape(shape), padding


def _rescaled(frames: Sequence[Frame]) -> np.ndarray:
    """(slice, row, column) in float32. Padding becomes background."""
    by_file: dict[Path, list[int]] = defaultdict(list)
    for place, frame in enumerate(frames):
        by_file[frame.path].append(place)
    slices: dict[int, np.ndarray] = {}
    is_padded = False
    for path, places in by_file.items():
        pixels, padding = _decode(path, frames[places[0]].header)
        for place in places:
            frame = frames[place]
            slope, intercept = frame.number("RescaleSlope") or 1, frame.number("RescaleIntercept") or 0
            values = pixels[frame.index or 0]
            if (slope, intercept) != (1, 0):
                values = (values * float(slope) + intercept).astype(np.float32)
            if padding is not None:
                values, is_padded = np.where(padding[frame.index or 0], np.float32("inf"), values), True
            slices[place] = values
    voxels = np.stack([slices[place] for place in range(len(frames))], dtype=np.float32, casting="unsafe")
    if is_padded:
        voxels[voxels == np.inf] = min(0, voxels.min())
    return voxels


def _check_repeats(stack: Stack) -> None:
    """An archive may hold each slice twice, under two UIDs."""
    for start in range(0, len(stack.repeats), len(stack.frames)):
        places, again = zip(*stack.repeats[start : start + len(stack.frames)], strict=True)
        first = [stack.frames[place] for place in places]
        if (differs := (_rescaled(first) != _rescaled(again)).any(axis=(1, 2))).any():
            i = int(differs.argmax())
            raise UserError(f"{first[i].name} and {again[i].name} lie at one position, as in a 4D series")


def read_stack(stack: Stack) -> Volume:
    """Decode a stack into (column, row, slice), after checking that it is whole and evenly spaced."""
    check_size((*stack.shape[:2], len(stack.frames)))
    for frame in (*stack.frames, *(frame for _, frame in stack.repeats)):
        check_size((frame.header.Columns, frame.header.Rows, int(frame.get("NumberOfFrames") or 1)))
    try:
        if stack.faults:
            raise UserError("; ".join(stack.faults[:5]))
        _check_geometry(stack)
        voxels = _rescaled(stack.frames)
        _check_repeats(stack)
    except UserError as error:
        raise UserError(f"in series {stack.label}, {error}. Export the series again") from None
    sources = [(frame.path, frame.index) for frame in stack.frames]
    info = ExamInfo(series=stack.label, patient=stack.first.text("PatientID") or None, sources=sources)
    return Volume(voxels.T, stack.affine, info)
