"""A record is one exam with what the dataset says about it. Labels become class numbers here."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mskmri.errors import UserError
from mskmri.io import vocabulary
from mskmri.io.discovery import Found
from mskmri.spelling import canonical

SPLITS = ("train", "val", "test")
_SPLIT_SPELLINGS = {
    "train": "train, training, tr, trn, derivation, entrainement, apprentissage, entrenamiento, addestramento, treino",
    "val": "val, valid, validate, validation, dev, tune, tuning, validierung, validacion, validazione, validacao",
    "test": "test, testing, ts, tst, holdout, hold out, heldout, held out, prueba, teste",
}


@dataclass
class Record:
    exam: str  # the name in every output: its path, relative to the table or folder
    image: Path
    label: int | None = None
    patient: str | None = None
    split: str | None = None
    series: str | None = None
    side: str | None = None  # "left" or "right"
    study_uid: str | None = None
    files: list[Path] | None = None  # set where `image` holds several studies
    columns: dict[str, str] = field(default_factory=dict)  # the table's whole row
    row: int | None = None
    patient_is_blank: bool = False  # in a table that names other rows' patients

    @classmethod
    def of(cls, found: Found) -> Record:
        return cls(found.name, found.path, study_uid=found.study.partition("/")[0] or None, files=found.files)

    @property
    def where(self) -> str:
        return self.exam if self.row is None else f"row {self.row} ({self.exam})"

    @property
    def group(self) -> str:
        """What must stay within one split: the patient or, if that is unknown, the exam."""
        return f"patient {canonical(self.patient)}" if self.patient else f"exam {self.exam}"

    @property
    def stem(self) -> str:
        """A readable start for the name of a file about this exam."""
        return re.sub(r"[^A-Za-z0-9]+", "_", self.exam).strip("_")[-60:] or "exam"

    def as_row(self, classes: Sequence[str]) -> dict[str, Any]:
        """A row of a datalist that leads to this exam from any folder."""
        label = None if self.label is None else classes[self.label]
        row = {"image": str(self.image.absolute()), "label": label, "patient_id": self.patient, "series": self.series}
        optional = {"side": self.side, "study_uid": self.study_uid if self.files else None}
        return row | {key: value for key, value in optional.items() if value}

    def as_item(self) -> dict[str, Any]:
        """The input of the bundle's preprocessing."""
        return {"image": self.image, "series": self.series, "side": self.side, "files": self.files}


def split_named(value: str) -> str | None:
    """The split that `Training`, `test set` or `hold-out` means."""
    text = re.sub(
        r" ?(set|data|s?daten|cohort|split|group)$|^(in|ex)ternal | (in|ex)ternal$", "", vocabulary.plain(value)
    )
    return next(iter(vocabulary.meanings(text, _SPLIT_SPELLINGS, before="^", after="$")), None)


def parse_split(value: str) -> str:
    if (split := split_named(value)) is None:
        raise UserError(f"the split {value!r} is not one of {', '.join(SPLITS)}")
    return split


class Labels:
    """Turns a label into a class number: through `label_map`, as a class name, or as a class number, in that order."""

    def __init__(self, classes: Sequence[str], label_map: Mapping[Any, Any] | None = None) -> None:
        self.classes = list(classes)
        self._numbers = {str(i): i for i in range(len(classes))} | {canonical(c): i for i, c in enumerate(classes)}
        if all(canonical(name).isdigit() for name in classes):  # classes named 1, 2, 3 have no class 0
            self._numbers = {canonical(name): i for i, name in enumerate(classes)}
        if unknown := [str(target) for target in (label_map or {}).values() if canonical(target) not in self._numbers]:
            raise UserError(f"--label_map leads to {', '.join(unknown)}, but the classes are {', '.join(classes)}.")
        self._numbers |= {canonical(key): self._numbers[canonical(target)] for key, target in (label_map or {}).items()}

    def get(self, value: object) -> int | None:
        return self._numbers.get(canonical(value))

    def __call__(self, value: object) -> int:
        if (number := self.get(value)) is not None:
            return number
        if not str(value).strip():
            raise UserError("the label is empty; fill it in or remove the row")
        known = ", ".join(f"{i} or {name}" for i, name in enumerate(self.classes))
        raise UserError(f"the label {str(value)!r} is none of: {known}; correct it, or give --classes or --label_map")
