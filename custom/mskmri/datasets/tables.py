"""A label table's rows to records: which column is which, which file a cell means, and what is wrong with a row."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from mskmri.datasets.findings import Labels
from mskmri.datasets.join import join, narrow
from mskmri.datasets.records import Listing, Record, blame, parse_split, split_named
from mskmri.datasets.sheets import COLUMNS, SURPLUS, Rows, column_key, read_rows
from mskmri.errors import UserError
from mskmri.io import vocabulary
from mskmri.io.dicom.index import open_index
from mskmri.io.formats import stem_of, suffix_of
from mskmri.outputs import cache_folder
from mskmri.spelling import canonical

RSNA_STUDIES = "train_series"  # it has a folder for each study UID
_NO_COLUMN = "none"  # in --columns
_OTHER_NAMES = {
    "study_uid": ("studyinstanceuid", "studyuid"),
    "accession": ("accessionnumber", "accessionno", "accessionnr", "accno", "accnr", "accnum", "acc"),
}
_PATIENT_COLUMN = re.compile(
    r"pid|.*mrn|(hospital|nhs|medicalrecord|chart)(id|no|nr|num|number)|"
    r"(anon|anonymi[sz]ed|pseudo|research|(id|no|nr|numero|code)(du|de|del|do)?)?"
    r"(pat|pt|patient|patienten|paciente|paziente|subj|subject|participant|person)"
    r"(u?id|no|nr|num|number|nummer|code|key|hash|identifier)?(anon\w*|pseudo\w*)?"
)
_SPLIT_COLUMN = re.compile(r".*split|partition|(is|in|train)?(test|train|training|val|validation)(set)?|h[oe]ldout")
_TEST_COLUMN = re.compile(r"(is|in)?(test|h[oe]ldout)(set)?")
_TICKS = dict.fromkeys(("1", "x", "y", "yes", "true"), "test") | dict.fromkeys(("0", "n", "no", "false"), "")
_FEW_VALUES = 6  # a column of notes has more
_ROUNDED = re.compile(r"(?i)\d[.,]\d+E\+?\d+|\dE\+\d+|#+|#(REF|VALUE|NUM|NULL|DIV/0)!|#NAME\?")
_DITTO = {'"', "''", "\u201d", "\u3003", "ditto", "dito", "idem", "same", "same as above"}
_NOT_AVAILABLE = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-", "?"}
_NO_SIDE = re.compile(r"b|both.*|bilat.*|beid.*|bds|l ?r|r ?l|u|unk.*|unbekannt")


class Missing(UserError):
    """A row's exam is not there. Evaluation gives it a row, and goes on."""


class _Locator:
    """Finds the file that a cell means, such as `0007.npy` for `0007`, or for the `7` that a spreadsheet made of it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._index = cache(self._read_folder)

    @staticmethod
    def _read_folder(folder: Path) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for entry in folder.glob("*"):
            if suffix_of(entry.name):
                index[canonical(stem_of(entry.name))].append(entry)
            index[canonical(entry.name)].append(entry)
        return index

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
            raise Missing(f"no such file or folder: {path}; paths are relative to the table, not to --dataset_dir")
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


def _mark(key: str, cell: str) -> str:
    """In a column such as `is_test`, a tick says test."""
    return _TICKS.get(canonical(cell), cell) if _TEST_COLUMN.fullmatch(key) else cell


def _marks_only_held_out(rows: Rows, key: str) -> bool:
    """Then the rows with no mark are for training. Among rows that say train, an empty cell is an oversight."""
    named = {split_named(mark) for _, cells in rows if (mark := _mark(key, cells.get(key, "")))}
    return bool(named) and named <= {"val", "test"}


def _keys(path: Path, rows: Rows, columns: Mapping[str, str], labels: Sequence[str], *, strict: bool) -> dict[str, str]:
    """The table's own key for each of `COLUMNS` that it has."""
    present = list(dict.fromkeys(key for _, cells in rows for key in cells))
    keys = {column: column_key(columns.get(column, column)) for column in COLUMNS}
    keys = {column: key for column, key in keys.items() if key in present}
    for column, names in (*_OTHER_NAMES.items(), ("side", ["laterality"])):
        if column not in keys | dict(columns) and (found := [name for name in names if name in present]):
            keys[column] = found[0]
    others = [key for key in present if key not in (*keys.values(), *labels)]
    patients = [key for key in others if _PATIENT_COLUMN.fullmatch(vocabulary.plain(key))]
    if patients and "patient_id" not in keys | dict(columns):  # or a patient could lie in two splits
        keys["patient_id"] = min(patients, key=lambda key: "id" not in key)
    if (
        strict
        and "split" not in keys | dict(columns)
        and (split := _split_column(path, rows, {*keys.values(), *labels}))
    ):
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
    """None for a cell that says unknown, or both."""
    text = vocabulary.plain(cell)
    if cell.lower() in _NOT_AVAILABLE or _NO_SIDE.fullmatch(text):
        return None
    named = ["left"] if text == "sin" else vocabulary.meanings(text, vocabulary.SIDES)
    if not (named := named or vocabulary.meanings(text, vocabulary.SHORT_SIDES, before="^", after="$")):
        raise UserError(f"the side {cell!r} is not left or right; correct it, or give --columns side={_NO_COLUMN}")
    return named[0] if len(named) == 1 else None


def _label_names(findings: Sequence[Labels], columns: Mapping[str, str]) -> list[list[str]]:
    """For each finding, the names that its column may have."""
    if len(findings) > 1:
        return [[str(finding.column)] for finding in findings]
    return [[columns["label"]] if "label" in columns else [*filter(None, [findings[0].column]), "label"]]


def _read(
    path: Path, findings: Sequence[Labels], columns: Mapping[str, str], *, strict: bool
) -> tuple[list[str], Rows, list[str]]:
    """The header, the rows, and the key of each finding's column."""
    if unknown := sorted(set(columns) - set(COLUMNS)):
        raise UserError(f"--columns names {', '.join(unknown)}; the choices are {', '.join(COLUMNS)}.")
    places = [columns.get(column, column) for column in ("image", *_OTHER_NAMES)]
    places += [name for names in _OTHER_NAMES.values() for name in names]
    labels = _label_names(findings, columns)
    named = [name for key, name in columns.items() if name.lower() != _NO_COLUMN and (strict or key != "label")]
    required = [places, [name for own in labels for name in own]] if strict else [places]
    header, rows = read_rows(path, required, named)
    if not rows:
        raise UserError(f"{path} lists no exams.")
    present = set(map(column_key, header))
    return header, rows, [min(map(column_key, own), key=lambda key: key not in present) for own in labels]


def read_table(
    path: Path,
    findings: Sequence[Labels],
    columns: Mapping[str, str] | None,
    *,
    strict: bool,
    root: Path | None = None,
    cache_dir: str | None = None,
) -> Listing:
    """A table's records, with its problems by row. Without `strict`, labels are optional.

    Args:
        root: where rows without a path find their studies. By default, the table's folder.
    """
    columns, listing = dict(columns or {}), Listing(path)
    header, rows, label_keys = _read(path, findings, columns, strict=strict)
    keys, locate = _keys(path, rows, columns, label_keys, strict=strict), _Locator(path.parent)
    marks_only_some = "split" in keys and _marks_only_held_out(rows, keys["split"])
    is_datalist = path.suffix.lower() == ".json"
    has_patients = "patient_id" in keys and not is_datalist and any(cells[keys["patient_id"]] for _, cells in rows)
    ours = {"", *label_keys, *(keys.get(column) for column in ("image", "series", "side", *_OTHER_NAMES))}
    pathless, shared = list[tuple](), list[tuple]()
    for number, cells in rows:
        value = defaultdict(str, {column: cells.get(key, "") for column, key in keys.items()})
        labels = [cells.get(key, "") for key in label_keys]
        if strict and is_datalist and not any(labels) and value["split"].startswith("test"):
            continue  # a datalist's test section is unlabelled by convention
        name = value["image"].replace("\\", "/") or value["accession"] or value["study_uid"]
        record = Record(name, locate.path(name or "?"), row=number, columns=cells)
        record.own = {own: cells.get(column_key(own), "") for own in header if column_key(own) not in ours}
        record.series = value["series"] or None
        record.patient_is_blank = has_patients and not value["patient_id"]
        if marks_only_some:
            value["split"] = _mark(keys["split"], value["split"])
            value["split"], record.yields_to_test = value["split"] or "train", not value["split"]
        faults = _fill(record, value, keys, locate, zip(findings, labels, strict=True), strict=strict)
        for fault in faults:
            blame(listing.problems, [record], f"{record.where}: {fault}")
        if strict and not record.is_labelled and not faults:
            listing.unlabelled.append(record)
        else:
            listing.records.append(record)
        if value["study_uid"] or value["accession"]:
            (shared if value["image"] else pathless).append((record, value["study_uid"], value["accession"]))
    _find_studies(listing, pathless, shared, root or path.parent, cache_dir)
    return listing


def _fill(
    record: Record,
    value: Mapping[str, str],
    keys: Mapping[str, str],
    locate: _Locator,
    labels: Iterable,
    *,
    strict: bool,
) -> list[str]:
    """Give `record` its exam, labels, patient and split. Returns what is wrong with its row."""
    faults = []

    def attempt(parse: Callable, cell: str, advice: str = "") -> Any:
        try:
            return parse(cell)
        except Missing as error:
            record.fault = str(error)
        except UserError as error:
            if strict:
                faults.append(f"{error}{advice}")

    if record.columns.pop(SURPLUS, ""):
        faults.append("it has more cells than the header; put quotes around a value with a comma")
    try:
        record.side = _side(value["side"])
    except UserError as error:  # also at inference, where it decides the mirroring
        faults.append(str(error))
    if value["image"]:
        record.image = attempt(locate, value["image"]) or record.image
    elif not record.exam and "image" in keys:
        faults.append("the image cell is empty; fill it in or remove the row")
    elif not record.exam:
        record.exam, record.fault = f"row {record.row}", "it has no accession number or study UID; fill one in"
        record.image = locate.path(record.exam)
    record.labels = [attempt(finding, cell) for finding, cell in labels]
    record.patient = attempt(_patient, value["patient_id"])
    if "split" in keys:
        advice = f"; if the column {keys['split']} is no split, give --columns split={_NO_COLUMN}"
        record.split = attempt(parse_split, value["split"], "" if keys["split"] == "split" else advice)
    return faults


def _find_studies(
    listing: Listing, pathless: list[tuple], shared: list[tuple], root: Path, cache_dir: str | None
) -> None:
    """Each row is a record with its study UID and accession number."""
    if pathless and all(uid and (root / RSNA_STUDIES / uid).is_dir() for _, uid, _ in pathless):
        for record, uid, _ in pathless:
            record.image = root / RSNA_STUDIES / uid
        pathless = []
    rows_of = Counter(record.image for record, _, _ in shared)
    shared = [row for row in shared if row[0].image.is_dir() and (row[1] or rows_of[row[0].image] > 1)]
    if pathless or shared:
        with open_index(cache_folder(cache_dir)) as index:
            narrow(shared, index)
            listing.unlisted = join(pathless, root, index) if pathless else []
