"""Whether an evenly spaced stack has lost slices: at its ends, a whole pass of them, or their pixels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mskmri.io.dicom.headers import Stack

_SKIPPING = 1.9  # slices that lie this many spacings apart have lost those between them


def missing_slices(stack: Stack, study: Sequence[Stack]) -> str | None:
    """What shows the loss, if anything does. Scanners fill these tags unevenly, so only a contradiction counts."""
    frame, count = stack.first, len(stack.frames)
    if count == 1:
        return "it is a single slice"
    for echo in study:
        if echo.series is stack.series and echo.first.echo_time != frame.echo_time and len(echo.frames) > count:
            return f"it has {count} slices, and its other echo has {len(echo.frames)}"

    # The count may cover the other echoes or Dixon images, even if an archive made them series of their own.
    acquired = [other for other in study if _is_same_scan(other, stack)]
    distinct = sum(len(other.frames) for other in study if other.series is stack.series)
    present = max(distinct, sum(len(other.frames) for other in acquired))
    declared = frame.number("ImagesInAcquisition", "NumberOfSeriesRelatedInstances") or 0
    if declared > present:
        return f"{present} of its {declared:g} images are here"

    spacing, thickness = abs(frame.number("SpacingBetweenSlices") or 0), frame.number("SliceThickness") or 0
    numbers = [other.number("InStackPositionNumber", "InstanceNumber") for other in stack.series]
    known = {number for number in numbers if number is not None}
    skips_numbers = len(known) > 1 and max(known) - min(known) + 1 > max(len(known), present)
    expected = max(spacing, thickness)
    if expected and stack.step > _SKIPPING * expected and (skips_numbers or spacing > thickness > 0):
        return f"its slices lie {stack.step:.1f} mm apart, and its header says {expected:g} mm"
    return None


def _is_same_scan(one: Stack, other: Stack) -> bool:
    timing = [stack.first.number("RepetitionTime") for stack in (one, other)]
    return timing[0] == timing[1] and one.shape == other.shape and np.allclose(one.affine, other.affine, atol=0.05)


def blanked(layers: np.ndarray, is_blank: np.ndarray) -> str | None:
    """What shows that zeros took the place of pixels. Masking, padding and registration leave only the ends blank."""
    filled = np.flatnonzero(~is_blank)
    if not 0 < len(filled) < len(layers):
        return None
    signal = [layers[i].ravel(order="K") != layers[is_blank.argmax(), 0, 0] for i in filled]
    amounts = np.count_nonzero(signal, axis=1)
    is_full = amounts > amounts.max() / 2
    has_hole = (is_full[:-1] & (np.diff(filled) > 1)).any()
    is_mostly_gone = filled[-1] + 1 < len(layers) / 2 and is_full[-2:].any()
    if has_hole or is_mostly_gone or (is_blank[-1] and len(signal) > 1 and _stops_short(*signal[-2:])):
        return f"{is_blank.mean():.0%} of its image is blank"
    return None


def _stops_short(before: np.ndarray, last: np.ndarray) -> bool:
    """Whether a layer is as full as the one before it up to some place in the file, and empty from there on."""
    end = np.flatnonzero(last)[-1] + 1
    return before[end:].sum() > max(8, (len(last) - end) / 2) and last.sum() > 0.95 * before[:end].sum()
