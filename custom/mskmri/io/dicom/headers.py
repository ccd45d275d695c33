"""DICOM headers to stacks of parallel slices. No pixel is read here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from mskmri.errors import UserError

SAME_STACK_COSINE = 0.985  # slices within 10 degrees belong together; reading them checks more closely
SAME_POSITION_MM = 0.01
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

_MR_STORAGE = "1.2.840.10008.5.1.4.1.1.4"
_MR_IMAGE_CLASSES = (_MR_STORAGE, f"{_MR_STORAGE}.1", f"{_MR_STORAGE}.4")
_SERIES_UID = 0x0020000E
_REPEATED = {
    keyword: Tag(keyword)
    for keyword in (
        "ImageOrientationPatient",
        "ImageType",
        "EchoTime",
        "SOPClassUID",
        "StudyInstanceUID",
        "SeriesInstanceUID",
    )
}
# Where an enhanced multi-frame file keeps what a classic file has at the top level.
_FUNCTIONAL_GROUP = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "EffectiveEchoTime": "MREchoSequence",
    "RepetitionTime": "MRTimingAndRelatedParametersSequence",
    "InversionTimes": "MRModifierSequence",
    "FrameType": "MRImageFrameTypeSequence",
    "FrameLaterality": "FrameAnatomySequence",
}


def looks_like_dicom(path: Path) -> bool:
    """Whether this is DICOM, or what is left of it. An empty file counts, or a lost end slice would go unseen."""
    if path.name.upper() == "DICOMDIR":
        return False
    if path.suffix.lower() in (".dcm", ".ima", ".dicom"):
        return True
    with path.open("rb") as file:
        start = file.read(132)
    if start[128:] == b"DICM" or (start[:2] in (b"\x08\x00", b"\x02\x00") and start[3:4] == b"\x00"):
        return True
    return not path.suffix and not start.strip(b"\0") and any(map(str.isdigit, path.name))


def identify(path: Path) -> tuple[str, str] | None:
    """The (study, instance) of a DICOM file from the start of its header, or None if that is damaged."""
    try:
        with path.open("rb") as file:
            header = read_partial(file, lambda tag, *_: tag > _SERIES_UID, force=True)
        return (_study_of(header), str(header.get("SOPInstanceUID"))) if "SeriesInstanceUID" in header else None
    except Exception:  # pydicom raises many kinds on a damaged header; reading the exam reports it
        return None


@lru_cache(maxsize=256)
def _parsed(raw: RawDataElement) -> Any:
    return convert_raw_data_element(raw).value


def _value(header: Dataset, keyword: str) -> Any:
    """`header.get(keyword)`, with the numbers and codes that every file of a series repeats parsed only once."""
    raw = header.get_item(_REPEATED[keyword]) if keyword in _REPEATED else None
    return _parsed(raw._replace(value_tell=0)) if isinstance(raw, RawDataElement) else header.get(keyword)


def _study_of(header: Dataset) -> str:
    return f"{_value(header, 'StudyInstanceUID') or ''}/{header.get('PatientID', '')}"


@dataclass
class Frame:
    """One image: a classic file, or one frame (`index`) of an enhanced multi-frame file."""

    path: Path
    header: Dataset
    index: int | None = None

    def get(self, *keywords: str) -> Any:
        """The first of these attributes that has a value."""
        for keyword in keywords:
            for source in self._sources(keyword):
                if (value := _value(source, keyword)) is not None and value != "":
                    return value
        return None

    def _sources(self, keyword: str) -> Iterator[Dataset]:
        if self.index is not None and keyword in _FUNCTIONAL_GROUP:
            shared = self.header.get("SharedFunctionalGroupsSequence") or []
            for groups in (self.header.PerFrameFunctionalGroupsSequence[self.index], *shared):
                yield from groups.get(_FUNCTIONAL_GROUP[keyword]) or []
        yield self.header

    def words(self, *keywords: str) -> tuple[str, ...]:
        value = self.get(*keywords)
        values = value if isinstance(value, MultiValue | list) else [] if value is None else [value]
        return tuple(str(item).strip().upper() for item in values)

    def number(self, *keywords: str) -> float | None:
        values = self.words(*keywords)
        return float(values[0]) if values else None

    def vector(self, keyword: str, length: int) -> np.ndarray | None:
        values = np.array([float(word or "nan") for word in self.words(keyword)])
        return values if len(values) == length and np.isfinite(values).all() else None

    @cached_property
    def position(self) -> np.ndarray | None:
        return self.vector("ImagePositionPatient", 3)

    @cached_property
    def orientation(self) -> np.ndarray | None:
        return self.vector("ImageOrientationPatient", 6)

    @cached_property
    def image_type(self) -> tuple[str, ...]:
        return self.words("FrameType", "ImageType")

    @cached_property
    def echo_time(self) -> float | None:
        return self.number("EffectiveEchoTime", "EchoTime")

    @property
    def name(self) -> str:
        return self.path.name if self.index is None else f"{self.path.name} (frame {self.index + 1})"


@dataclass
class Stack:
    """The parallel images of one series, echo and image type."""

    frames: list[Frame]
    qualifier: str = ""  # tells it from the series' other stacks
    is_scout: bool = False  # one of three or more directions in its series
    faults: list[str] = field(default_factory=list)  # they matter only if this stack is chosen

    @property
    def first(self) -> Frame:
        return self.frames[0]

    @property
    def number(self) -> str:
        return str(self.first.get("SeriesNumber") or "")

    @property
    def description(self) -> str:
        return str(self.first.get("SeriesDescription", "ProtocolName") or "")

    @property
    def label(self) -> str:
        name = ": ".join(filter(None, [self.number, self.description])) or "unnamed"
        return f"{name} ({self.qualifier})" if self.qualifier else name

    @cached_property
    def ordered(self) -> list[Frame]:
        """The frames by position along the normal."""
        normal = frame_normal(self.first)
        return sorted(self.frames, key=lambda frame: float(np.dot(normal, frame.position)))  # type: ignore[arg-type]

    @property
    def shape(self) -> tuple[int, int, int]:
        return int(self.first.header.Columns), int(self.first.header.Rows), len(self.frames)

    @cached_property
    def affine(self) -> np.ndarray:
        """(column, row, slice) to RAS. Slices that advance off their normal keep that shear."""
        first, last = self.ordered[0], self.ordered[-1]
        assert first.orientation is not None and first.position is not None and last.position is not None
        spacing = first.vector("PixelSpacing", 2)
        between_rows, between_columns = (1.0, 1.0) if spacing is None or spacing.min() <= 0 else spacing
        step = (last.position - first.position) / max(1, len(self.frames) - 1)
        if np.linalg.norm(step) < SAME_POSITION_MM:
            step = frame_normal(first) * (first.number("SliceThickness") or 1.0)
        axes = [first.orientation[:3] * between_columns, first.orientation[3:] * between_rows, step, first.position]
        return LPS_TO_RAS @ np.vstack([np.column_stack(axes), [0, 0, 0, 1]])


def frame_normal(frame: Frame) -> np.ndarray:
    assert frame.orientation is not None
    a, b, c, d, e, f = frame.orientation.tolist()
    return np.array([b * f - c * e, c * d - a * f, a * e - b * d])


def find_stacks(paths: Iterable[Path]) -> list[Stack]:
    """Group one study's files. Reads no pixels, and passes over objects that are not images."""
    series: dict[tuple[str, str], list[Frame]] = defaultdict(list)
    damaged: list[tuple[Path, str | None]] = []
    for path in paths:
        uid = None
        try:
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
            kind = _value(header, "SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")
            if "Rows" in header and "Columns" in header:
                uid = str(_value(header, "SeriesInstanceUID") or header.get("SeriesNumber"))
                series[_study_of(header), uid] += _frames_of(path, header)
            elif kind in _MR_IMAGE_CLASSES or "Modality" not in header:
                damaged.append((path, None))
        except Exception:  # pydicom raises many kinds on a damaged header
            damaged.append((path, uid))
    series = {key: frames for key, frames in series.items() if frames}
    if (studies := len({study for study, _ in series})) > 1:
        raise UserError(f"it holds {studies} studies or patients. Give each study its own folder")

    stacks = []
    for (_, uid), frames in series.items():
        folders = {frame.path.parent for frame in frames}
        lost = [path for path, owner in damaged if owner == uid or (owner is None and path.parent in folders)]
        for stack in _split_series(frames):
            stack.faults += [f"{path.name} is truncated or damaged" for path in lost]
            stacks.append(stack)
    if not stacks:
        if damaged:
            raise UserError(f"{damaged[0][0].name} is truncated, damaged or not DICOM. Export the study again")
        if series:
            frame = next(iter(series.values()))[0]
            raise UserError(f"{frame.name} has no position or orientation. Export the original MR series")
        raise UserError("it holds DICOM objects but no images. Export the MR series")
    return sorted(stacks, key=lambda stack: (stack.number.zfill(12), stack.label))


def _frames_of(path: Path, header: Dataset) -> list[Frame]:
    per_frame = header.get("PerFrameFunctionalGroupsSequence")
    frames = [Frame(path, header, i) for i in range(len(per_frame))] if per_frame else [Frame(path, header)]
    for frame in frames:  # parsed here, so that a malformed value counts as damage to this file
        _ = frame.position, frame.orientation, frame.echo_time, frame.image_type
    return frames


def _split_series(frames: Sequence[Frame]) -> list[Stack]:
    frames = [frame for frame in frames if "LOCALIZER" not in frame.image_type] or frames
    faults: list[str] = []
    directions: list[tuple[np.ndarray, dict[Any, Frame]]] = []
    for frame in frames:
        if frame.position is None or frame.orientation is None or np.linalg.norm(normal := frame_normal(frame)) < 0.9:
            if frame.get("SOPClassUID") in (*_MR_IMAGE_CLASSES, None):  # a screen capture is no slice
                faults.append(f"{frame.name} has no position or orientation")
            continue
        parallel = next((found for other, found in directions if abs(other @ normal) > SAME_STACK_COSINE), None)
        if parallel is None:
            directions.append((normal, parallel := {}))
        identity = (frame.get("SOPInstanceUID") or frame.path, frame.index, frame.echo_time, *frame.position)
        parallel.setdefault(identity, frame)  # a second copy of an instance is dropped

    groups = [list(found.values()) for _, found in directions]
    groups = [group for group in groups if len(group) > 1] or groups  # a lone image across the others is a localiser
    stacks = []
    for group in groups:
        parts: dict[tuple, list[Frame]] = defaultdict(list)
        for frame in group:
            parts[frame.echo_time, frame.image_type[2:]].append(frame)
        if len({frame.position.tobytes() for frame in group if frame.position is not None}) == len(group):
            parts = {(None, ()): group}  # no place is imaged twice, so a header that drifts is not a second echo
        for (echo, kind), part in parts.items():
            differences = [
                f"TE {echo:g}" if echo is not None and len({key[0] for key in parts}) > 1 else "",
                " ".join(kind) if len({key[1] for key in parts}) > 1 else "",
            ]
            stacks.append(Stack(part, ", ".join(filter(None, differences)), len(groups) > 2, list(faults)))
    return stacks
