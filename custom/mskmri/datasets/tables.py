"""Label tables, as CSV, TSV, xlsx or a MONAI datalist, to rows of text and then to records."""

from __future__ import annotations

import csv
import io
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import charset_normalizer

from mskmri.datasets.records import Labels, Record, canonical, parse_split
from mskmri.errors import UserError, bullets
from mskmri.files import read_json
from mskmri.io.formats import READERS
from mskmri.io.volume import MAX_UNPACKED_BYTES

COLUMNS = ("image", "label", "patient_id", "split", "series")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json")
MISSING = "no such file or folder"
_DELIMITERS = ",;\t|"
_PATIENT_COLUMNS = (
    "patient",
    "patientnumber",
    "patientno",
    "patid",
    "pid",
    "subjectid",
    "subject",
    "participantid",
    "mrn",
)
_SPLIT_COLUMNS = ("set", "subset", "partition", "dataset")
_SURPLUS = "\0"  # key of a row's cells beyond the header
_NOT_AVAILABLE = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-", "?"}

Rows = list[tuple[int, dict[str, str]]]  # (row number as a spreadsheet shows it, cells by column key)


def column_key(name: object) -> str:
    """`Patient ID`, `patient_id` and `PatientID` are one column."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def text_of(path: Path) -> str:
    text = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    if text is None:
        raise UserError(f"{path} is not a text table. Save it as CSV (UTF-8) or .xlsx.")
    return str(text)


def _clean(cells: Iterable[object]) -> list[str]:
    return ["" if cell is None else str(cell).replace("\u200b", "").strip() for cell in cells]


def grids(path: Path) -> Iterator[list[list[str]]]:
    """Each way to read the file as rows of cells: a workbook's sheets, or the text under each usual delimiter."""
    if path.suffix.lower() != ".xlsx":
        text = text_of(path)
        for delimiter in _DELIMITERS:
            lines = io.StringIO(text, newline=None)
            yield [_clean(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
        return
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UserError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB. Save the labels as CSV.")
    for sheet in openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # some writers declare too small a range
        yield [_clean(row) for row in sheet.iter_rows(values_only=True)]


def read_rows(path: Path, required: Sequence[Sequence[str]]) -> Rows:
    """The rows under the first line that has, for each entry of `required`, one of its column names."""
    try:
        if path.suffix.lower() == ".json":
            return _datalist_rows(path)
        candidates = list(grids(path))
    except UserError:
        raise
    except Exception as error:  # csv, json, zipfile and openpyxl each have their own kinds
        raise UserError(f"{path} cannot be read as a table ({error}). Save it as CSV or .xlsx.") from error
    wanted = [{column_key(name) for name in names} for names in required]

    def header_line(grid: list[list[str]]) -> int | None:
        return next(
            (i for i, row in enumerate(grid) if all(names & set(map(column_key, row)) for names in wanted)), None
        )

    found = [(grid, line) for grid in candidates if (line := header_line(grid)) is not None]
    if not found:
        first = max((next((row for row in grid if any(row)), []) for grid in candidates), key=len, default=[])
        raise UserError(
            f"{path} has no header with the columns {' and '.join(names[0] for names in required)}; its first row is "
            f"{first}. Add a header, or name your columns: --columns image=File,label=Diagnosis."
        )
    if len(found) > 1 and path.suffix.lower() == ".xlsx":
        raise UserError(f"{path} has {len(found)} sheets with these columns. Keep one, or save it as CSV.")
    grid, line = max(found, key=lambda pair: len(pair[0][pair[1]]))
    header = [column_key(name) for name in grid[line]]
    if repeated := {key for key in header if header.count(key) > 1} & set().union(map(column_key, COLUMNS), *wanted):
        raise UserError(f"{path} has the column {min(repeated)} twice. Remove or rename one.")
    for number, row in enumerate(grid if path.suffix.lower() != ".xlsx" else (), 1):
        swallowed = (rest for cell in row for rest in cell.splitlines()[1:])
        if any(rest.count(mark) == len(header) - 1 > 0 for rest in swallowed for mark in _DELIMITERS):
            raise UserError(
                f"{path}, row {number}: a quotation mark is not closed, and takes in later rows. Remove it."
            )
    return [
        (number, dict(zip(header, row + [""] * len(header), strict=False)) | {_SURPLUS: "".join(row[len(header) :])})
        for number, row in enumerate(grid[line + 1 :], line + 2)
        if any(row) and row != grid[line]
    ]


def _datalist_rows(path: Path) -> Rows:
    content = read_json(path)
    sections = {"": content} if isinstance(content, list) else content
    rows: Rows = []
    for section in ("", "training", "train", "validation", "val", "testing", "test"):
        for item in sections.get(section) or []:
            cells = {"split": section} | (item if isinstance(item, dict) else {"image": item})
            cells = {
                key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in cells.items()
            }
            rows.append((len(rows) + 1, dict(zip(map(column_key, cells), _clean(cells.values()), strict=True))))
    if len({cells["split"] for _, cells in rows}) == 1 and rows[0][1]["split"] in ("", "training", "train"):
        for _, cells in rows:  # a lone list is a cohort still to be split
            del cells["split"]
    return rows


class _Locator:
    """Finds the file that a cell means, such as `0007.npy` for `0007`, or for the `7` that a spreadsheet made of it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._index = cache(self._read_folder)

    @staticmethod
    def _read_folder(folder: Path) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for entry in folder.iterdir() if folder.is_dir() else ():
            suffix = next((s for s in (*READERS, ".zip", ".dcm") if entry.name.lower().endswith(s)), None)
            if suffix:
                index[canonical(entry.name[: -len(suffix)])].append(entry)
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
            raise UserError(f"{MISSING}: {path}; paths are relative to the table")
        return matches[0]


def read_table(
    path: Path, labels: Labels, columns: Mapping[str, str] | None, *, strict: bool
) -> tuple[list[Record], list[str]]:
    """A table's records, and its problems by row. Without `strict`, labels are optional and missing files are kept."""
    columns = dict(columns or {})
    if unknown := sorted(set(columns) - set(COLUMNS)):
        raise UserError(f"--columns names {', '.join(unknown)}; the choices are {', '.join(COLUMNS)}.")
    names = {column: columns.get(column, column) for column in COLUMNS}
    rows = read_rows(path, [[names["image"]], [names["label"]]] if strict else [[names["image"]]])
    if not rows:
        raise UserError(f"{path} lists no exams.")
    present = set().union(*(cells for _, cells in rows))
    if absent := [
        name for key, name in columns.items() if column_key(name) not in present and (strict or key != "label")
    ]:
        raise UserError(f"{path} has no column {', '.join(absent)}, which --columns names.")
    keys = {column: column_key(name) for column, name in names.items()}
    if keys["patient_id"] not in present:  # passing over one of these would split a patient without a word
        keys["patient_id"] = next((k for k in _PATIENT_COLUMNS if k in present), "patientid")
    if keys["split"] not in present:  # or test exams would be trained on
        holding = (k for k in _SPLIT_COLUMNS if any(cells.get(k, "").lower().startswith("train") for _, cells in rows))
        keys["split"] = next(holding, "split")

    locate = _Locator(path.parent)
    records, problems = [], []
    for number, cells in rows:
        value = {column: cells.get(key, "") for column, key in keys.items()}
        if strict and path.suffix.lower() == ".json" and not value["label"] and value["split"].startswith("test"):
            continue  # a datalist's test section is unlabelled by convention
        record = Record(
            value["image"].replace("\\", "/"), locate.path(value["image"] or "?"), row=number, columns=cells
        )
        record.series = value["series"] or None
        record.patient = None if value["patient_id"].lower() in _NOT_AVAILABLE else value["patient_id"]
        faults = (
            ["it has more cells than the header; put quotes around a value with a comma"]
            if cells.pop(_SURPLUS, "")
            else []
        )
        if not value["image"]:
            faults.append("the image cell is empty; fill it in or remove the row")
        steps = [
            ("image", locate, bool(value["image"])),
            ("label", labels, True),
            ("split", parse_split, keys["split"] in cells),
        ]
        for column, parse, applies in steps:
            try:
                if applies:
                    setattr(record, column, parse(value[column]))  # type: ignore[operator]
            except UserError as error:
                faults += [str(error)] if strict else []
        problems += [f"{record.where}: {fault}" for fault in faults]
        records.append(record)
    return records, problems


def raise_problems(source: Path | str, problems: Sequence[str]) -> None:
    if problems:
        raise UserError(bullets(f"{source} has {len(problems)} problem{'s' * (len(problems) > 1)}:", problems))
