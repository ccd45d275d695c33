"""What the headers say of one image, and of a stack of parallel images. No pixel is read here."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.multival import MultiValue

from mskmri.io.dicom.files import value_of
from mskmri.io.volume import Origin

SAME_POSITION_MM = 0.01
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

# Where an enhanced multi-frame file keeps what a classic file has at the top level.
_FUNCTIONAL_GROUP = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "EffectiveEchoTime": "MREchoSequence",
    "RepetitionTime": "MRTimingAndRelatedParametersSequence",
    "InversionRecovery": "MRModifierSequence",
    "InversionTimes": "MRModifierSequence",
    "SpectrallySelectedExcitation": "MRModifierSequence",
    "FrameType": "MRImageFrameTypeSequence",
    "ComplexImageComponent": "MRImageFrameTypeSequence",
    "AcquisitionContrast": "MRImageFrameTypeSequence",
    "FrameLaterality": "FrameAnatomySequence",
    "AnatomicRegionSequence": "FrameAnatomySequence",
    "InStackPositionNumber": "FrameContentSequence",
}


def _decimal(word: str) -> float:
    """Some exporters write the comma of their locale. NaN for what is no number."""
    try:
        return float(word.replace(",", "."))
    except ValueError:
        return np.nan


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
                if (value := value_of(source, keyword)) is not None and value != "":
                    return value
        return None

    def _sources(self, keyword: str) -> Iterator[Dataset]:
        if self.index is not None and keyword in _FUNCTIONAL_GROUP:
            shared = self.header.get("SharedFunctionalGroupsSequence") or []
            for groups in (self.header.PerFrameFunctionalGroupsSequence[self.index], *shared):
                yield from groups.get(_FUNCTIONAL_GROUP[keyword]) or []
        yield self.header

    def text(self, *keywords: str) -> str:
        return str(self.get(*keywords) or "").strip()

    def words(self, *keywords: str) -> tuple[str, ...]:
        value = self.get(*keywords)
        values = value if isinstance(value, MultiValue | list) else [] if value is None else [value]
        return tuple(str(item).strip().upper() for item in values)

    def number(self, *keywords: str) -> float | None:
        values = [_decimal(word) for word in self.words(*keywords)]
        return values[0] if values and np.isfinite(values[0]) else None

    def vector(self, keyword: str, length: int) -> np.ndarray | None:
        values = np.array([_decimal(word) for word in self.words(keyword)])
        return values if len(values) == length and np.isfinite(values).all() else None

    @cached_property
    def position(self) -> np.ndarray | None:
        return self.vector("ImagePositionPatient", 3)

    @cached_property
    def orientation(self) -> np.ndarray | None:
        return self.vector("ImageOrientationPatient", 6)

    @cached_property
    def normal(self) -> np.ndarray:
        """Zero if there is no orientation."""
        a, b, c, d, e, f = [0.0] * 6 if self.orientation is None else self.orientation.tolist()
        return np.array([b * f - c * e, c * d - a * f, a * e - b * d])

    @cached_property
    def image_type(self) -> tuple[str, ...]:
        component = self.words("ComplexImageComponent") if self.index is not None else ()
        return self.words("FrameType", "ImageType") + component

    @cached_property
    def echo_time(self) -> float | None:
        return self.number("EffectiveEchoTime", "EchoTime")

    @property
    def origin(self) -> Origin:
        field_strength, years = self.number("MagneticFieldStrength"), re.fullmatch(r"0*(\d+)Y", self.text("PatientAge"))
        scanner = [self.text("Manufacturer"), self.text("ManufacturerModelName")]
        scanner += [f"{field_strength:.2g} T" if field_strength else "", self.text("StationName")]
        site, sex = self.text("InstitutionName"), self.text("PatientSex")
        return Origin(" ".join(filter(None, scanner)), site, sex, years[1] if years else "")

    @property
    def name(self) -> str:
        return self.path.name if self.index is None else f"{self.path.name} (frame {self.index + 1})"


@dataclass(eq=False)
class Stack:
    """The parallel images of one series, echo and image type, in order along their normal.

    Attributes:
        qualifier: tells it from the series' other stacks.
        is_scout: it is one of three or more directions in its series.
        series: every image of its series.
        repeats: (place, image) for each further image that lies where one of `frames` does.
        faults: why it cannot be read. They matter only if this stack is chosen.
    """

    frames: list[Frame]
    qualifier: str = ""
    is_scout: bool = False
    series: list[Frame] = field(default_factory=list)
    repeats: list[tuple[int, Frame]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    @property
    def first(self) -> Frame:
        return self.frames[0]

    @property
    def number(self) -> str:
        return self.first.text("SeriesNumber")

    @cached_property
    def description(self) -> str:
        return self.first.text("SeriesDescription", "ProtocolName")

    @property
    def label(self) -> str:
        name = ": ".join(filter(None, [self.number, self.description])) or "unnamed"
        return f"{name} ({self.qualifier})" if self.qualifier else name

    @property
    def shape(self) -> tuple[int, int, int]:
        return int(self.first.header.Columns), int(self.first.header.Rows), len(self.frames)

    @cached_property
    def affine(self) -> np.ndarray:
        """(column, row, slice) to RAS. Slices that advance off their normal keep that shear."""
        first, last = self.frames[0], self.frames[-1]
        assert first.orientation is not None and first.position is not None and last.position is not None
        spacing = first.vector("PixelSpacing", 2)
        between_rows, between_columns = (1.0, 1.0) if spacing is None or spacing.min() <= 0 else spacing
        step = (last.position - first.position) / max(1, len(self.frames) - 1)
        if np.linalg.norm(step) < SAME_POSITION_MM:
            step = first.normal * (first.number("SliceThickness") or 1.0)
        axes = [first.orientation[:3] * between_columns, first.orientation[3:] * between_rows, step, first.position]
        return LPS_TO_RAS @ np.vstack([np.column_stack(axes), [0, 0, 0, 1]])

    @property
    def step(self) -> float:
        """From one slice to the next, in millimetres."""
        return float(np.linalg.norm(self.affine[:3, 2]))
