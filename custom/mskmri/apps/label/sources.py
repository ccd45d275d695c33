"""The app's exams in a folder. An id says where an exam lies today. Labels go by its key, which stays."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mskmri.datasets.layouts import find_table, list_unlabelled
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import digest, file_sha256, read_json, write_json
from mskmri.io.discovery import Found, find_exams
from mskmri.io.exam import sides_of_exam
from mskmri.io.formats import READERS
from mskmri.io.walk import files_in

SUFFIXES = (*READERS, ".zip", ".dcm")


def suffix_of(name: str) -> str:
    return next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), "")


def stem_of(name: str) -> str:
    return name[: len(name) - len(suffix_of(name))]


@dataclass
class Exam:
    """One study, or one side of it.

    Attributes:
        study: a hash of its study's UID and patient or, without DICOM headers, of its content.
        side: as its headers show it, if they do.
    """

    record: Record
    study: str
    side: str = ""

    @property
    def key(self) -> str:
        return f"{self.study}-{self.record.side}" if self.record.side else self.study


def each_side(id: str, record: Record, study: str, sides: list[str]) -> dict[str, Exam]:
    """The exams of one study, by id."""
    if len(sides) < 2:
        return {id: Exam(record, study, "".join(sides))}
    return {f"{id} ({side})": Exam(replace(record, side=side), study, side) for side in sides}


class Memory:
    """What was learned from an exam's files, kept in one file for the server and its jobs."""

    def __init__(self, path: Path) -> None:
        self.path, self.facts, self.has_news = path, dict[str, list[str]](), False
        with suppress(OSError, ValueError):
            self.facts = read_json(path)

    def recall(self, state: str, learn: Callable[[], list[str]]) -> list[str]:
        if state not in self.facts:
            self.facts[state], self.has_news = learn(), True
        return self.facts[state]

    def save(self) -> None:
        if self.has_news:
            self.has_news = False
            write_json(self.path, dict(self.facts), private=True)


def sides_in(record: Record) -> list[str]:
    with suppress(UserError):  # scoring it will give the reason
        return sorted(sides_of_exam(record.image, record.files))
    return []


class FolderSource:
    """An exam's id is its path less the suffix. A `labels.csv` in the folder supplies patient ids and series."""

    def __init__(
        self, folder: Path, plane: str | None, columns: dict[str, str] | None = None, whole_study: bool = False
    ) -> None:
        self.folder, self.name, self.labels_dir = folder, folder.name, folder / "labels"
        self.plane, self.columns, self.whole_study = plane, columns, whole_study

    def exams(self, memory: Memory, anew: bool = True) -> dict[str, Exam]:
        found: list[Found] = []
        with suppress(UserError):  # an empty folder, to which exams will be uploaded
            found = find_exams(self.folder, self.plane, whole_study=self.whole_study)
        found = [exam for exam in found if exam.path != self.labels_dir]
        table = find_table(self.folder, None)
        rows = list_unlabelled(table, (), columns=self.columns).records if table else []
        by_place = {(row.image.resolve(), row.study_uid if row.files else None): row for row in rows}
        stems = Counter(stem_of(exam.name) for exam in found)
        exams: dict[str, Exam] = {}
        for exam in found:
            record = Record.of(exam)
            if row := by_place.get((record.image.resolve(), record.study_uid if record.files else None)):
                record.patient, record.series = row.patient, row.series
            study, *sides = self._facts(exam, record, memory)
            exams |= each_side(
                stem_of(exam.name) if stems[stem_of(exam.name)] == 1 else exam.name, record, study, sides
            )
        return exams

    @staticmethod
    def _facts(exam: Found, record: Record, memory: Memory) -> list[str]:
        """Its study's hash, then its sides."""

        def learn() -> list[str]:
            identity = exam.study if record.study_uid else [file_sha256(file) for file in files]
            return [digest(identity), *sides_in(record)]

        try:
            files = record.files or files_in(record.image)
            if record.image.suffix == ".nhdr":  # its voxels are in a file beside it
                files = sorted(
                    path for path in record.image.parent.iterdir() if path.stem.startswith(record.image.stem)
                )
            state = [(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files]
            return memory.recall(digest(state), learn) if files else [digest(exam.name)]
        except (OSError, UserError):  # it cannot be read, so it has no content to go by
            return [digest(exam.study if record.study_uid else exam.name)]

    def fetch(self, exam: Exam, memory: Memory) -> None:
        """It is here already."""

    def study_of_series(self, name: str) -> str | None:
        return None

    def add(self, id: str, file: Path) -> None:
        target = self.folder / f"{id}{suffix_of(file.name)}"
        if not suffix_of(file.name) or Path(id).name != id or id.startswith(".") or len(target.name.encode()) > 255:
            raise UserError(f"an upload needs a short, plain name and one of the suffixes {', '.join(SUFFIXES)}.")
        if target.exists():
            raise UserError(f"{target.name} is already here. Choose another name.")
        shutil.copyfile(file, target)
