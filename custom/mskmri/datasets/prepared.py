"""A record after the bundle's preprocessing: the network's input and the facts about it, or why it was refused."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset

from mskmri import distributed
from mskmri.datasets.records import Record
from mskmri.errors import Cause, Objection, UserError, user_error_behind
from mskmri.files import digest
from mskmri.io.geometry import SIDES, axis_along, spacings
from mskmri.io.volume import BothSides, ExamInfo, Identity, Origin
from mskmri.transforms.slices import fingerprint

MEASURES = {
    "slices": ("slice count", ""),
    "slice_spacing": ("slice spacing", " mm"),
    "pixel_spacing": ("pixel spacing", " mm"),
    "field_of_view": ("field of view", " mm"),
}
_FOLDERS = re.compile(r"""(?<![^\s'"(])(?:[A-Za-z]:)?[/\\](?:[^\s/\\'"]+[/\\])+""")


@dataclass
class Facts:
    """What audits and the guard need to know of an exam, as plain JSON. Lengths are in millimetres."""

    lengths: list[int]  # the slice count of each plane
    size: list[int]  # of a slice
    peak: float  # the largest size of a value
    fingerprint: str = ""
    series: str = ""
    contrasts: list[str] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)
    patient: str | None = None
    identity: Identity = field(default_factory=Identity)
    origin: Origin = field(default_factory=Origin)
    notes: list[str] = field(default_factory=list)
    objections: list[Objection] = field(default_factory=list)
    slice_spacing: float | None = None
    pixel_spacing: float | None = None
    field_of_view: float | None = None
    matrix: str = ""  # the rows and columns of a slice as it was read
    gross_size: float = 0.0  # the share of a slice that tissue fills
    parts: list[Facts] = field(default_factory=list)  # of a whole study: one for each series

    def __post_init__(self) -> None:
        self.identity, self.origin = Identity(*self.identity), Origin(*self.origin)  # JSON has made lists of them
        self.objections = [Objection(Cause(cause), text) for cause, text in self.objections]
        self.parts = [Facts(**part) if isinstance(part, dict) else part for part in self.parts]

    @property
    def each_series(self) -> list[Facts]:
        return self.parts or [self]

    @property
    def fingerprints(self) -> list[str]:
        return [series.fingerprint for series in self.each_series]

    @classmethod
    def of_study(cls, parts: list[Facts], left_out: list[str]) -> Facts:
        return replace(
            parts[0],
            lengths=[part.slices for part in parts],
            peak=max(part.peak for part in parts),
            fingerprint=digest(sorted(part.fingerprint for part in parts)),
            series=" | ".join(part.series for part in parts),
            contrasts=list(dict.fromkeys(contrast for part in parts for contrast in part.contrasts)),
            notes=left_out + [f"series {part.series}: {note}" for part in parts for note in part.notes],
            objections=list(dict.fromkeys(objection for part in parts for objection in part.objections)),
            parts=parts,
        )

    @property
    def slices(self) -> int:
        return self.lengths[0]

    @property
    def description(self) -> str:
        """The series' name without its number."""
        return re.sub(r"(^|(?<=\| ))\d+(: |$)", "", self.series)

    @classmethod
    def of(cls, info: ExamInfo, image: torch.Tensor, lengths: Sequence[int] = ()) -> Facts:
        planes = [info, *info.others]
        facts = cls(
            list(lengths or image.shape[1:2]),
            list(image.shape[2:]),
            max(abs(float(end)) for end in image.aminmax()),
            info.fingerprint or fingerprint(image[0].cpu().numpy()),
            " | ".join(plane.series for plane in planes if plane.series),
            contrasts=list(dict.fromkeys(plane.contrast for plane in planes if plane.contrast)),
            roles=[str(plane.role) for plane in planes if plane.role],
            patient=info.patient,
            identity=info.identity,
            origin=info.origin,
            matrix=" x ".join(map(str, info.display.shape[1:])) if info.display else "",
            gross_size=_gross_size(image[0]),
            notes=[f"{plane.plane}: {note}" if info.others else note for plane in planes for note in plane.notes],
            objections=list(dict.fromkeys(objection for plane in planes for objection in plane.objections)),
        )
        if info.has_geometry and info.display:
            spacing = spacings(info.display.affine)
            facts.slice_spacing, facts.pixel_spacing = round(float(spacing[0]), 3), round(float(spacing[1:].max()), 3)
            facts.field_of_view = round(float((spacing * info.display.shape)[1:].max()), 1)
        return facts


def _gross_size(slices: torch.Tensor) -> float:
    """Both the level of tissue and the median over slices are such that a lesion hardly moves them."""
    step = max(1, slices.shape[-1] // 64)
    coarse = slices[:, ::step, ::step].cpu().numpy()
    air, tissue = np.percentile(coarse, [1, 90])
    return round(float(np.median((coarse > (air + tissue) / 2).mean(axis=(1, 2)))), 3)


@dataclass
class PreparedExam:
    record: Record
    image: torch.Tensor  # (1, slice, row, column); several planes follow each other
    affine: np.ndarray  # of `image`
    info: ExamInfo
    facts: Facts
    parts: list[PreparedExam] = field(default_factory=list)  # of a whole study: one for each series

    @classmethod
    def of_study(cls, parts: list[PreparedExam], left_out: list[str]) -> PreparedExam:
        first, facts = parts[0], Facts.of_study([part.facts for part in parts], left_out)
        info = replace(first.info, others=[part.info for part in parts[1:]], left_out=left_out)
        return cls(first.record, torch.cat([part.image for part in parts], dim=1), first.affine, info, facts, parts)

    def without(self, reasons: Mapping[int, str]) -> PreparedExam:
        """A whole study less the series with these numbers."""
        left_out = [f"series {self.parts[i].facts.series} was left out: {reason}" for i, reason in reasons.items()]
        kept = [part for i, part in enumerate(self.parts) if i not in reasons]
        return self.of_study(kept, [*(self.info.left_out or ()), *left_out]) if reasons else self

    @property
    def shown(self) -> np.ndarray:
        """The first plane's slices in [0, 1], whatever scale preprocessing gave them."""
        slices = self.image[0, : self.facts.slices].numpy()
        low, high = min(0, slices.min()), max(1, slices.max())
        return (slices - low) / (high - low)

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        """The network's arguments."""
        lengths = self.facts.lengths
        return (self.image[None], torch.tensor([lengths])) if len(lengths) > 1 or self.parts else (self.image[None],)


@dataclass
class Refusal:
    record: Record
    reason: str
    identity: Identity = field(default_factory=Identity)
    has_both_sides: bool = False

    @classmethod
    def of(cls, record: Record, error: Exception) -> Refusal:
        """The reason goes into reports, which travel, so it names files without the folders that they lie in."""
        reason = str(error).removeprefix(f"{record.image}: ")
        for folder in record.image.absolute().parents[:-1][:3]:  # their names may hold spaces
            reason = reason.replace(f"{folder}{os.sep}", "")
        identity = getattr(error, "identity", Identity())
        return cls(record, _FOLDERS.sub("", reason), identity, isinstance(error, BothSides))


def prepare(preprocessing: Callable, record: Record) -> PreparedExam | Refusal:
    if record.fault:
        return Refusal.of(record, UserError(f"{record.fault}."))
    try:
        item = preprocessing(record.as_item())
    except Exception as error:
        if (cause := user_error_behind(error)) is None:
            raise
        return Refusal.of(record, cause)
    if not isinstance(item, list):
        return _prepared(record, item)
    parts = [_prepared(record, own) for own in item]
    return PreparedExam.of_study(parts, [_FOLDERS.sub("", reason) for reason in parts[0].info.left_out or ()])


def _prepared(record: Record, item: Mapping[str, Any]) -> PreparedExam:
    image = item["image"]
    info = image.meta.get("exam") or ExamInfo(has_geometry=False)
    if info.grid and info.has_geometry and not info.display:
        raise UserError("preprocessing has no mskmri.OrientSlicesd, which puts the slices on the first axis. Add it.")
    if info.display and axis_along(image.affine.numpy(), info.display.affine[:3, 0]) != 0:
        raise UserError(
            "preprocessing moves the slices off the first axis after OrientSlicesd. Put that step before it."
        )
    facts = Facts.of(info, image.as_tensor(), item.get("lengths", ()))
    return PreparedExam(record, image.as_tensor(), image.affine.numpy(), info, facts)


def prepare_each_side(preprocessing: Callable, record: Record) -> list[PreparedExam | Refusal]:
    """Two exams for a study of both sides, unless it has a label, which cannot be of both."""
    exam = prepare(preprocessing, record)
    if isinstance(exam, Refusal) and exam.has_both_sides and not record.is_labelled:
        return [prepare(preprocessing, replace(record, exam=f"{record.exam} ({side})", side=side)) for side in SIDES]
    return [exam]


class ExamDataset(Dataset):
    """Prepares each record as it is asked for, and keeps nothing. An item is the list from `prepare_each_side`.

    Under `torchrun` each process has its share, filled up with empty lists so that all take the same number of steps.

    Args:
        data: records, or items such as {"image": path}.
    """

    def __init__(self, data: Sequence[Record | Mapping[str, Any]], transform: Callable) -> None:
        super().__init__(data, transform)

    def __len__(self) -> int:
        return math.ceil(len(self.data) / distributed.world_size())

    def _transform(self, index: int) -> list[PreparedExam | Refusal]:
        if index >= len(self):
            raise IndexError(index)
        if (index := index * distributed.world_size() + distributed.rank()) >= len(self.data):
            return []
        record = self.data[index]
        if not isinstance(record, Record):
            record = Record(str(record["image"]), Path(record["image"]), [record.get("label")])
        return prepare_each_side(self.transform, record)
