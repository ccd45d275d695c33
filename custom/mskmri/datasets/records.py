"""A record is one exam with what the dataset says about it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mskmri.datasets.findings import Label, Labels, class_of
from mskmri.errors import UserError, bullets
from mskmri.io import vocabulary
from mskmri.io.discovery import Found
from mskmri.spelling import canonical

SPLITS = ("train", "val", "test")
LEFT_OUT = "left out"  # in split.csv
_SPLIT_SPELLINGS = {
    "train": "train, training, tr, trn, derivation, entrainement, apprentissage, entrenamiento, addestramento, treino",
    "val": "val, valid, validate, validation, dev, tune, tuning, validierung, validacion, validazione, validacao",
    "test": "test, testing, ts, tst, holdout, hold out, heldout, held out, prueba, teste",
}


@dataclass
class Record:
    exam: str  # the name in every output: its path, relative to the table or folder
    image: Path
    labels: list[Label] = field(default_factory=list)  # one for each finding, or none at all
    patient: str | None = None
    split: str | None = None
    series: str | None = None
    side: str | None = None  # "left" or "right"
    study_uid: str | None = None
    files: list[Path] | None = None  # set where `image` holds several studies
    columns: dict[str, str] = field(default_factory=dict)  # the table's whole row, by `column_key`
    own: dict[str, str] = field(default_factory=dict)  # its cells that we do not write ourselves, by their headers
    fault: str | None = None  # why it has no exam to read
    problems: tuple[str, ...] = ()  # with its row or its split, which would stop training
    row: int | None = None
    yields_to_test: bool = False  # it is left out if its patient has a test exam
    patient_is_blank: bool = False  # in a table that names other rows' patients

    @classmethod
    def of(cls, found: Found) -> Record:
        return cls(found.name, found.path, study_uid=found.study.partition("/")[0] or None, files=found.files)

    def label_of(self, finding: int) -> int | None:
        """The class of the finding with this number, if it is known."""
        return class_of(self.labels[finding]) if self.labels else None

    @property
    def label(self) -> int | None:
        return self.label_of(0)

    @property
    def is_labelled(self) -> bool:
        return any(label is not None for label in self.labels)

    @property
    def classes(self) -> list[tuple[int, int]]:
        """(finding, class) for each that is known."""
        return [(i, own) for i in range(len(self.labels)) if (own := self.label_of(i)) is not None]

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

    def as_row(self, findings: Sequence[Labels] = ()) -> dict[str, Any]:
        """A row of a datalist that leads to this exam from any folder."""
        row: dict[str, Any] = {"image": str(self.image.absolute()), "patient_id": self.patient, "series": self.series}
        for finding, label in zip(findings, self.labels, strict=False):
            row[str(finding.column) if len(findings) > 1 else "label"] = finding.written(label)
        optional = {"side": self.side, "study_uid": self.study_uid if self.files else None}
        return row | {key: value for key, value in optional.items() if value}

    def as_item(self) -> dict[str, Any]:
        """The input of the bundle's preprocessing."""
        return {"image": self.image, "series": self.series, "side": self.side, "files": self.files}


@dataclass
class Listing:
    """A dataset as its table or layout describes it, before any exam is read."""

    source: Path | None = None
    layout: str = "table"
    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unlabelled: list[Record] = field(default_factory=list)  # rows in which every finding is unknown
    unlisted: list[str] = field(default_factory=list)  # studies that no row's accession number or UID names
    validation_share: float | None = None  # where a paper fixes it
    split: str = "all"  # the one that `records` has been narrowed to
    test_on: str = ""  # what the test split was chosen by, such as `site=C`
    elsewhere: int = 0  # how many that has dropped

    def checked(self) -> Listing:
        if self.source is None:
            raise UserError("no dataset was given. Add --dataset_dir with the folder of your exams.")
        raise_problems(self.source, self.problems)
        return self


def blame(problems: list[str], records: Sequence[Record], problem: str) -> None:
    """List a problem, and note it on each of the exams that it is about."""
    problems.append(problem)
    for record in records:
        record.problems += (problem,)


def raise_problems(source: Path | str, problems: Sequence[str]) -> None:
    if problems:
        raise UserError(bullets(f"{source} has {len(problems)} problem{'s' * (len(problems) > 1)}:", problems))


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
