"""A label table's rows to records: which column is which, which file a cell means, and what is wrong with a row."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from mskmri.datasets.records import Labels, Record, parse_split, split_named
from mskmri.datasets.sheets import COLUMNS, SURPLUS, Rows, column_key, read_rows
from mskmri.errors import UserError, bullets
from mskmri.io import vocabulary
from mskmri.io.discovery import Found, find_exams
from mskmri.io.formats import READERS
from mskmri.spelling import canonical

_NO_COLUMN = "none"  # in --columns
_PATIENT_COLUMN = re.compile(
    r"pid|.*mrn|(hospital|nhs|medicalrecord|chart)(id|no|nr|num|number)|"
    r"(anon|anonymi[sz]ed|pseudo|research|(id|no|nr|numero|code)(du|de|del|do)?)?"
    r"(pat|pt|patient|patienten|paciente|paziente|subj|subject|participant|person)"
    r"(u?id|no|nr|num|number|nummer|code|key|hash|identifier)?(anon\w*|pseudo\w*)?"
)
_SPLIT_COLUMN = re.compile(r".*split|partition|(is|in|train)?(test|train|training|val|validation)(set)?|h[oe]ldout")
_FEW_VALUES = 6  # a column of notes has more
_ROUNDED = re.compile(r"(?i)\d[.,]\d+E\+?\d+|\dE\+\d+|#+|#(REF|VALUE|NUM|NULL|DIV/0)!|#NAME\?")
_DITTO = {'"', "''", "\u201d", "\u3003", "ditto", "dito", "idem", "same", "same as above"}
_NOT_AVAILABLE = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-", "?"}


class Missing(UserError):
    """A row's exam is not there. Evaluation gives it a row, and goes on."""


class _Locator:
    """Finds the file that a cell means, such as `0007.npy` for `0007`, or for the `7` that a spreadsheet made of it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._index, self._studies = cache(self._read_folder), cache(self._find_studies)

    @staticmethod
    def _read_folder(folder: Path) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for entry in folder.iterdir() if folder.is_dir() else ():
            suffix = next((s for s in (*READERS, ".zip", ".dcm") if entry.name.lower().endswith(s)), None)
            if suffix:
                index[canonical(entry.name[: -len(suffix)])].append(entry)
            index[canonical(entry.name)].append(entry)
        return index

    @staticmethod
    def _find_studies(folder: Path) -> dict[str, Found]:
        return {exam.study.partition("/")[0]: exam for exam in find_exams(folder) if exam.study}

    def files(self, folder: Path, study_uid: str) -> list[Path] | None:
        """One study's files, in a folder that holds several."""
        exam = self._studies(folder).get(study_uid)
        return exam.files if exam and exam.path == folder else None

    def path(self, cell: str) -> Path:
        return self.root / Path(cell.replace("\\", "/")).expanduser()

    def __call__(self, cell: str) -> Path:
        path = self.path(cell)
        if os.path.exists(path):  # noqa: PTH110 - False, not an error, for a name that is too long
            return path
        matches = self._index(path.parent).get(canonical(path.name), [])
        matches = [match for match in matches if match.name.startswith(f"{path.name}.")] or matches
        if len(matches) > 1:
            raise UserError(f"it could mean {' or '.join(sorted(m.name for m in matches))}; write the whole name")
        if not matches:
            raise Missing(f"no such file or folder: {path}; paths are relative to the table")
        return matches[0]


def _split_column(path: Path, rows: Rows, taken: set[str]) -> str | None:
    """The column that holds splits, whatever it is called: passing over it would train on the test exams."""
    found = {}
    for key in dict.fromkeys(key for _, cells in rows for key in cells if key not in taken):
        values = [cells.get(key, "") for _, cells in rows]
        splits = [split_named(value) for value in values if value]
        holds_splits = bool({"val", "test"} & set(splits)) and splits.count(None) <= len(splits) / 2
        holds_splits |= len(set(values)) <= _FEW_VALUES and any(re.match("(?i)train|test", text) for text in values)
        if splits and (holds_splits or _SPLIT_COLUMN.fullmatch(key)):
            found[tuple(map(split_named, values))] = key
    if len(found) > 1:
        raise UserError(
            f"{path} has several columns that look like a split: {', '.join(found.values())}. "
            f"Choose one with --columns split=NAME, or have one made with --columns split={_NO_COLUMN}."
        )
    return next(iter(found.values()), None)


def _keys(path: Path, rows: Rows, columns: Mapping[str, str], *, strict: bool) -> dict[str, str]:
    """The table's own key for each of `COLUMNS` that it has."""
    present = list(dict.fromkeys(key for _, cells in rows for key in cells))
    keys = {column: column_key(columns.get(column, column)) for column in COLUMNS}
    keys = {column: key for column, key in keys.items() if key in present}
    others = [key for key in present if key not in keys.values()]
    patients = sorted(
        (key for key in others if _PATIENT_COLUMN.fullmatch(vocabulary.plain(key))), key=lambda key: "id" not in key
    )
    if patients and "patient_id" not in keys | dict(columns):  # or a patient could lie in two splits
        keys["patient_id"] = min(patients, key=lambda key: "id" not in key)
    if strict and "split" not in keys | dict(columns) and (split := _split_column(path, rows, set(keys.values()))):
        keys["split"] = split
    return keys


def _patient(cell: str) -> str | None:
    if _ROUNDED.fullmatch(cell):
        raise UserError(
            f"a spreadsheet has rounded or lost the patient id, leaving {cell}, which merges patients; format the "
            "column as text and enter the ids again"
        )
    if cell.casefold() in _DITTO:
        raise UserError("the patient id is a ditto mark; write it out")
    return None if cell.lower() in _NOT_AVAILABLE else cell


def _side(cell: str) -> str | None:
    named = vocabulary.meanings(text := vocabulary.plain(cell), vocabulary.SIDES) or ["left"] * (text == "sin")
    named = named or vocabulary.meanings(text, vocabulary.SHORT_SIDES, before="^", after="$")
    return named[0] if len(named) == 1 else None


def read_table(
    path: Path, labels: Labels, columns: Mapping[str, str] | None, *, strict: bool
) -> tuple[list[Record], list[str], list[str]]:
    """A table's records, its problems and its missing exams, by row. Without `strict`, labels are optional."""
    columns = dict(columns or {})
    if unknown := sorted(set(columns) - set(COLUMNS)):
        raise UserError(f"--columns names {', '.join(unknown)}; the choices are {', '.join(COLUMNS)}.")
    required = [[columns.get(column, column)] for column in ("image", "label")[: 1 + strict]]
    named = [name for key, name in columns.items() if name.lower() != _NO_COLUMN and (strict or key != "label")]
    if not (rows := read_rows(path, required, named)):
        raise UserError(f"{path} lists no exams.")
    keys, locate = _keys(path, rows, columns, strict=strict), _Locator(path.parent)
    is_datalist = path.suffix.lower() == ".json"
    has_patients = "patient_id" in keys and not is_datalist and any(cells[keys["patient_id"]] for _, cells in rows)

    def parse_its_split(cell: str) -> str:
        try:
            return parse_split(cell)
        except UserError as error:
            advice = f"; if the column {keys['split']} is no split, give --columns split={_NO_COLUMN}"
            raise UserError(f"{error}{advice if keys['split'] != 'split' else ''}") from None

    records, problems, missing = [], [], []
    for number, cells in rows:
        value = defaultdict(str, {column: cells.get(key, "") for column, key in keys.items()})
        if strict and is_datalist and not value["label"] and value["split"].startswith("test"):
            continue  # a datalist's test section is unlabelled by convention
        record = Record(
            value["image"].replace("\\", "/"), locate.path(value["image"] or "?"), row=number, columns=cells
        )
        record.series, record.side = value["series"] or None, _side(value["side"])
        record.patient_is_blank = has_patients and not value["patient_id"]
        faults = []
        if cells.pop(SURPLUS, ""):
            faults.append("it has more cells than the header; put quotes around a value with a comma")
        steps: list[tuple[str, Callable, str]] = [
            ("label", labels, value["label"]),
            ("patient", _patient, value["patient_id"]),
        ]
        if value["image"]:
            steps.insert(0, ("image", locate, value["image"]))
        else:
            faults.append("the image cell is empty; fill it in or remove the row")
        if "split" in keys:
            steps.append(("split", parse_its_split, value["split"]))
        for attribute, parse, cell in steps:
            try:
                setattr(record, attribute, parse(cell))
            except Missing as error:
                missing += [f"{record.where}: {error}"] if strict else []
            except UserError as error:
                faults += [str(error)] if strict else []
        if value["study_uid"] and value["image"] and record.image.is_dir():
            record.study_uid = value["study_uid"]
        problems += [f"{record.where}: {fault}" for fault in faults]
        records.append(record)
    _find_in_shared_folders(records, locate)
    return records, problems, missing


def _find_in_shared_folders(records: Sequence[Record], locate: _Locator) -> None:
    """Rows that name one folder and different studies each get their own study's files."""
    for record in records:
        if record.study_uid:
            with suppress(UserError):  # reading it will say that the folder holds no exam
                record.files = locate.files(record.image, record.study_uid)
        if record.files:
            record.exam += f" ({record.study_uid})"


def raise_problems(source: Path | str, problems: Sequence[str]) -> None:
    if problems:
        raise UserError(bullets(f"{source} has {len(problems)} problem{'s' * (len(problems) > 1)}:", problems))
