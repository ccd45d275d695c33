"""Grouping one study's files into stacks of parallel slices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mskmri.errors import UserError
from mskmri.io import vocabulary
from mskmri.io.dicom import files
from mskmri.io.dicom.files import Instance
from mskmri.io.dicom.headers import SAME_POSITION_MM, Frame, Stack

SAME_STACK_COSINE = 0.985  # slices within 10 degrees belong together; reading them checks more closely
_ECHO_DRIFT = 0.1  # of the echo time, from slice to slice of one echo
_BETWEEN_KNEES_MM = 25
_MANY = 3  # files that each have a series or study to themselves, which no scanner gives them


def find_stacks(paths: Iterable[Path]) -> list[Stack]:
    """Reads no pixels, and passes over objects that are not images."""
    series: dict[str, list[Frame]] = defaultdict(list)
    instances: dict[Path, Instance] = {}
    damaged: list[Path] = []
    for path in paths:
        try:
            header = files.read_header(path)
            if header.get("Rows") and header.get("Columns"):
                frames = _frames_of(path, header)
                instances[path] = Instance.of(header)
                series[instances[path].series_uid or frames[0].text("SeriesNumber")] += frames
            elif not files.is_other_object(header):
                damaged.append(path)
        except Exception:  # pydicom raises many kinds on a damaged header
            damaged.append(path)
    _require_one_study(list(instances.values()))

    stacks = [stack for frames in _rejoined(series.values()) for stack in _split_series(frames)]
    if damaged:
        _blame(stacks, damaged, instances)
    if stacks:
        return sorted(stacks, key=lambda stack: (stack.number.zfill(12), stack.label))
    if damaged:
        raise UserError(f"{damaged[0].name} is truncated, damaged, unreadable or not DICOM. Export the study again")
    if instances:
        raise UserError(f"{next(iter(instances)).name} has no position or orientation. Export the original MR series")
    raise UserError("it holds DICOM objects but no images. Export the MR series")


def _frames_of(path: Path, header: Any) -> list[Frame]:
    per_frame = header.get("PerFrameFunctionalGroupsSequence")
    frames = [Frame(path, header, i) for i in range(len(per_frame))] if per_frame else [Frame(path, header)]
    for frame in frames:  # parsed here, so that a malformed value counts as damage to this file
        _ = frame.position, frame.orientation, frame.echo_time, frame.image_type
    return frames


def has_a_study_per_slice(instances: Sequence[Instance]) -> bool:
    studies = {instance.study for instance in instances}
    return len(studies) == len(instances) >= _MANY and all(instance.is_slice for instance in instances)


def _require_one_study(instances: Sequence[Instance]) -> None:
    studies = {instance.study for instance in instances}
    if len(studies) < 2:
        return
    if has_a_study_per_slice(instances):
        raise UserError(
            f"each of its {len(instances)} slices has a study UID or patient id of its own, as when files are "
            "anonymised one by one. Anonymise the study again as a whole"
        )
    if len({instance.series_uid for instance in instances}) < len({(i.series_uid, i.study) for i in instances}):
        raise UserError("the patient id or study UID changes within one series. Export or anonymise the study again")
    raise UserError(f"it holds {len(studies)} studies or patients. Give one study's folder, or a study_uid column")


def _rejoined(series: Iterable[list[Frame]]) -> list[list[Frame]]:
    """Put a series together again whose slices were each given a series UID."""
    whole, single = [], []
    for frames in series:
        if len(frames) == 1 and frames[0].index is None:
            single += frames
        else:
            whole.append(frames)
    numbers = Counter(frame.text("SeriesNumber") for frame in single)
    alike: dict[tuple, list[Frame]] = defaultdict(list)
    for frame in single:
        number = frame.text("SeriesNumber")
        protocol = [frame.text(key) for key in ("SeriesDescription", "RepetitionTime", "Rows", "Columns", "Modality")]
        alike[number if numbers[number] > 1 else "", *protocol, *frame.normal.round(1)].append(frame)
    for frames in alike.values():
        whole += [frames] if len(frames) >= _MANY else [[frame] for frame in frames]
    return whole


def _blame(stacks: Sequence[Stack], damaged: Sequence[Path], instances: dict[Path, Instance]) -> None:
    """A damaged file spoils the series that it came from or, if nothing shows which, every series in its folder."""
    for path, owners in files.owners(damaged, instances).items():
        with suppress(UserError):  # enough of it may be left to say so itself
            if own := files.identify(path):
                owners = [own]
        uids = {owner.series_uid for owner in owners}
        spoilt = [stack for stack in stacks if any(instances[f.path].series_uid in uids for f in stack.series)]
        for stack in spoilt or [stack for stack in stacks if stack.first.path.parent == path.parent]:
            stack.faults.append(f"{path.name} is truncated, damaged or unreadable")


def _split_series(series: list[Frame]) -> list[Stack]:
    faults: list[str] = []
    directions: list[tuple[np.ndarray, dict[Any, Frame]]] = []
    for frame in [frame for frame in series if "LOCALIZER" not in frame.image_type] or series:
        if frame.position is None or np.linalg.norm(frame.normal) < 0.9:
            if files.sop_class(frame.header) in (*files.MR_IMAGE_CLASSES, None):  # a screen capture is no slice
                faults.append(f"{frame.name} has no position or orientation")
            continue
        parallel = next((found for other, found in directions if abs(other @ frame.normal) > SAME_STACK_COSINE), None)
        if parallel is None:
            directions.append((frame.normal, parallel := {}))
        identity = (frame.get("SOPInstanceUID") or frame.path, frame.index, frame.echo_time, *frame.position)
        parallel.setdefault(identity, frame)  # a second copy of an instance is dropped

    groups = [list(found.values()) for _, found in directions]
    groups = [group for group in groups if len(group) > 1] or groups  # a lone image across the others is a localiser
    stacks = [stack for group in groups for slab in _by_knee(group) for stack in _by_echo_and_type(slab)]
    for stack in stacks:
        stack.is_scout, stack.series = len(groups) > 2, series
        stack.faults += faults
    return stacks


def _by_knee(frames: list[Frame]) -> list[list[Frame]]:
    """One sagittal series may have a slab on each side of the midline."""
    x = np.array([frame.position[0] for frame in frames if frame.position is not None])
    right, left = x[x < 0], x[x >= 0]
    if abs(frames[0].normal[0]) < 0.9 or min(len(right), len(left)) < _MANY:
        return [frames]
    if left.min() - right.max() < _BETWEEN_KNEES_MM:
        return [frames]
    return [[frame for frame, own in zip(frames, x < 0, strict=True) if own == side] for side in (True, False)]


def _by_echo_and_type(frames: list[Frame]) -> list[Stack]:
    parts: dict[tuple, list[Frame]] = defaultdict(list)
    for frame in frames:
        parts[frame.echo_time, frame.image_type[2:]].append(frame)
    whole = _in_order(frames)
    if len(parts) == 1:
        return [whole]
    if not whole.repeats:  # no place is imaged twice, so this is one stack, whose header may drift a little
        echoes = [echo for echo, _ in parts if echo]
        if echoes and max(echoes) - min(echoes) > _ECHO_DRIFT * max(echoes):
            whole.faults.append(f"its slices mix echoes of {min(echoes):g} and {max(echoes):g} ms, one at each place")
        if len({vocabulary.image_kind(kind) for _, kind in parts}) > 1:
            whole.faults.append("its slices mix different kinds of image, one at each place")
        return [whole]
    stacks = []
    for (echo, kind), part in parts.items():
        differences = [f"TE {echo:g}"] if echo is not None and len({key[0] for key in parts}) > 1 else []
        differences += [" ".join(kind)] if len({key[1] for key in parts}) > 1 else []
        stacks.append(_in_order(part, ", ".join(differences)))
    return stacks


def _in_order(frames: list[Frame], qualifier: str = "") -> Stack:
    depths = np.array([frame.position for frame in frames]) @ frames[0].normal
    stack, last = Stack([], qualifier), -np.inf
    for i in np.argsort(depths, kind="stable"):
        if depths[i] - last < SAME_POSITION_MM:
            stack.repeats.append((len(stack.frames) - 1, frames[i]))
        else:
            stack.frames.append(frames[i])
            last = depths[i]
    return stack
