"""A record after the bundle's preprocessing: the network's input and the facts about it, or why it was refused."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset

from mskmri import distributed
from mskmri.datasets.records import Record
from mskmri.errors import user_error_behind
from mskmri.io.geometry import spacings
from mskmri.io.volume import ExamInfo


@dataclass
class Facts:
    """What audits and warnings need to know of an exam, as plain JSON. Lengths are in millimetres."""

    lengths: list[int]  # the slice count of each plane
    fingerprint: str = ""
    series: str = ""
    contrast: str | None = None
    patient: str | None = None
    notes: list[str] = field(default_factory=list)
    slice_spacing: float | None = None
    pixel_spacing: float | None = None
    field_of_view: float | None = None

    @property
    def slices(self) -> int:
        return self.lengths[0]

    @classmethod
    def of(cls, info: ExamInfo, lengths: Sequence[int]) -> Facts:
        facts = cls(list(lengths), info.fingerprint, info.series, info.contrast, info.patient, list(info.notes))
        if info.has_geometry and info.display:
            spacing = spacings(info.display.affine)
            facts.slice_spacing, facts.pixel_spacing = round(float(spacing[0]), 3), round(float(spacing[1:].max()), 3)
            facts.field_of_view = round(float((spacing * info.display.shape)[1:].max()), 1)
        return facts


@dataclass
class PreparedExam:
    record: Record
    image: torch.Tensor  # (1, slice, row, column), several planes end to end
    affine: np.ndarray  # of `image`
    info: ExamInfo
    facts: Facts

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        """The network's arguments."""
        lengths = self.facts.lengths
        return (self.image[None], torch.tensor([lengths])) if len(lengths) > 1 else (self.image[None],)


@dataclass
class Refusal:
    record: Record
    reason: str


def prepare(preprocessing: Callable, record: Record) -> PreparedExam | Refusal:
    try:
        item = preprocessing(record.as_item())
    except Exception as error:
        if (cause := user_error_behind(error)) is None:
            raise
        return Refusal(record, str(cause).removeprefix(f"{record.image}: "))
    image = item["image"]
    info = image.meta.get("exam") or ExamInfo(has_geometry=False)
    facts = Facts.of(info, item.get("lengths") or [image.shape[1]])
    return PreparedExam(record, image.as_tensor(), image.affine.numpy(), info, facts)


class ExamDataset(Dataset):
    """Prepares each record as it is asked for, and keeps nothing. A bad exam is a `Refusal`, not an error.

    Under `torchrun` each process has its share, filled up with None so that all take the same number of steps.

    Args:
        data: records, or items such as {"image": path}.
    """

    def __init__(self, data: Sequence[Record | Mapping[str, Any]], transform: Callable) -> None:
        super().__init__(data, transform)

    def __len__(self) -> int:
        return -(-len(self.data) // distributed.world_size())

    def _transform(self, index: int) -> PreparedExam | Refusal | None:
        if index >= len(self):
            raise IndexError(index)
        if (index := index * distributed.world_size() + distributed.rank()) >= len(self.data):
            return None
        record = self.data[index]
        if not isinstance(record, Record):
            record = Record(str(record["image"]), Path(record["image"]), record.get("label"))
        return prepare(self.transform, record)
