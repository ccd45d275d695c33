"""The app's exams in a folder. An id says where an exam lies today. Labels go by its key, which stays."""

from __future__ import annotations

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from mskmri.datasets.layouts import find_table, holds_labels, list_dataset, list_unlabelled
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import digest, file_sha256, read_json, state_of, write_json
from mskmri.io.dicom.index import open_index
from mskmri.io.discovery import Found, find_exams
from mskmri.io.exam import sides_of_exam
from mskmri.io.formats import SUFFIXES, stem_of, suffix_of
from mskmri.io.volume_files import with_data_file
from mskmri.io.walk import files_in
from mskmri.model.trained import Model
from mskmri.outputs import cache_folder


@dataclass
class Exam:
    """One study, or one side of it.

    Attributes:
        study: a hash of its study's UID and patient or, without DICOM headers, of its content.
        side: as its headers show it, if they do.
        row: what the folder's table says of it.
        patient: its DICOM PatientID, if the listing has read one.
    """

    record: Record
    study: str
    side: str = ""
    row: Record | None = None
    patient: str = ""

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
    """An exam's id is its path less the suffix. The folder's table supplies patient ids, series, labels and splits.

    Args:
        reading: `labels`, `columns` and `label_map`, as for training.
    """

    def __init__(self, folder: Path, models: Sequence[Model], **reading: Any) -> None:
        self.folder, self.name, self.labels_dir = folder, folder.name, folder / "labels"
        planes = {model.plane for model in models}
        self.plane = planes.pop() if len(planes) == 1 else None
        self.whole_study = any(model.description.reads_whole_study for model in models)
        self.models, self.reading, self.table = models, reading, folder

    def exams(self, memory: Memory, anew: bool = True) -> dict[str, Exam]:
        """Headers are read only from files that are new or have changed."""
        found: list[Found] = []
        with open_index(cache_folder(None)) as index, suppress(UserError):  # it may be empty, awaiting uploads
            found = find_exams(self.folder, self.plane, whole_study=self.whole_study, sort_out=index.sort_out)
        found, rows = [exam for exam in found if exam.path != self.labels_dir], defaultdict(list)
        for row in self._rows():
            rows[row.image.resolve(), row.study_uid if row.files else None].append(row)
        stems = Counter(stem_of(exam.name) for exam in found)
        exams: dict[str, Exam] = {}
        for exam in found:
            record, id = Record.of(exam), stem_of(exam.name) if stems[stem_of(exam.name)] == 1 else exam.name
            study, *sides = self._facts(exam, record, memory)
            exams |= (each := each_side(id, record, study, sides))
            for own in each.values():
                own.patient = exam.study.partition("/")[2]
            own_rows = rows[record.image.resolve(), record.study_uid if record.files else None]
            for own, row in product(each.values(), own_rows):
                own.record.patient = row.patient
                if own.record.side in (None, row.side):
                    own.record.series, own.record.split, own.record.own = row.series, row.split, row.own
                    own.row = row
        return exams

    def _rows(self) -> list[Record]:
        """Of its table or, if it has none, of a public dataset's layout or a folder for each class."""
        reading, first = dict(self.reading), self.models[0]
        if table := find_table(self.folder, reading.pop("labels", None)):
            self.table = table
            return list_unlabelled(self.folder, (), labels=table.absolute(), columns=reading.get("columns")).records
        with suppress(UserError):
            if len(self.models) == 1 and holds_labels(self.folder, first.classes):
                return list_dataset(
                    self.folder, first.label_columns, plane=first.plane, whole_study=self.whole_study, **reading
                ).records
        return []

    @staticmethod
    def _facts(exam: Found, record: Record, memory: Memory) -> list[str]:
        """Its study's hash, then its sides."""

        def learn() -> list[str]:
            identity = exam.study if record.study_uid else [file_sha256(file) for file in files]
            return [digest(identity), *sides_in(record)]

        try:
            files = record.files or files_in(record.image)
            if record.image.suffix == ".nhdr":
                files = sorted(with_data_file(record.image))
            state = [(file, state_of(file)) for file in files]
            return memory.recall(digest(state), learn) if files else [digest(exam.name)]
        except (OSError, UserError):  # it cannot be read, so it has no content to go by
            return [digest(exam.study if record.study_uid else exam.name)]

    def fetch(self, exam: Exam, memory: Memory) -> bool:
        """Whether fetching it has shown that it is two exams."""
        return False

    def study_of_series(self, name: str) -> str | None:
        return None

    def add(self, id: str, file: Path) -> None:
        target = self.folder / f"{id}{suffix_of(file.name)}"
        if not suffix_of(file.name) or Path(id).name != id or id.startswith(".") or len(target.name.encode()) > 255:
            raise UserError(f"an upload needs a short, plain name and one of the suffixes {', '.join(SUFFIXES)}.")
        if target.exists():
            raise UserError(f"{target.name} is already here. Choose another name.")
        shutil.copyfile(file, target)
