"""CSV, TSV, xlsx or a MONAI datalist, to rows of text."""

from __future__ import annotations

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from mskmri.errors import UserError
from mskmri.files import read_json
from mskmri.io.volume import MAX_UNPACKED_BYTES

COLUMNS = ("image", "label", "patient_id", "split", "series", "side", "study_uid", "accession")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json")
_DELIMITERS = ",;\t|"
_SPREADSHEET_DIGITS = 15
_LONE_QUOTE = re.compile(r'(?m)(^|[,;\t|]) *" *([,;\t|\r]|$)')  # a ditto mark
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell [^>]*?ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
SURPLUS = "\0"  # key of a row's cells beyond the header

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


def _as_shown(cell: object) -> object:
    """A workbook keeps 15 digits of a number, so a longer one is no longer the id that was typed."""
    return f"{cell:.5E}" if isinstance(cell, int | float) and abs(cell) >= 10**_SPREADSHEET_DIGITS else cell


def grids(path: Path) -> Iterator[list[list[str]]]:
    """Each way to read the file as rows of cells: a workbook's sheets, or the text under each usual delimiter."""
    if path.suffix.lower() != ".xlsx":
        text = text_of(path)
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # under a wrong delimiter, a quote may never end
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
            grid = [_clean(map(_as_shown, row)) for row in sheet.iter_rows(values_only=True)]
            for letters, first, last in _MERGED.findall(archive.read(sheet._worksheet_path)):  # read-only mode has none
                _fill_down(grid[int(first) - 1 : int(last)], openpyxl.utils.column_index_from_string(letters.decode()))
            yield grid


def _fill_down(rows: list[list[str]], column: int) -> None:
    """A merged cell holds for each of its rows, but only the first one stores it."""
    for row in rows:
        row += [""] * (column - len(row))
        row[column - 1] = rows[0][column - 1]


def _columns_of(candidates: Sequence[list[list[str]]]) -> str:
    """The fullest of the first lines, which is the header rather than a title above it."""
    lines = [[cell for cell in row if cell] for grid in candidates for row in [row for row in grid if any(row)][:10]]
    fullest = max(lines, key=len, default=["none"])
    return ", ".join(fullest)


def _described(names: Sequence[str]) -> str:
    return f"{names[0]} (or accession, or study_uid)" if "accession" in names else names[0]


def read_rows(path: Path, required: Sequence[Sequence[str]], named: Iterable[str] = ()) -> tuple[list[str], Rows]:
    """The first line that has, for each entry of `required`, one of its column names, and the rows under it.

    It must also have the columns that the user has `named`.
    """
    try:
        if path.suffix.lower() == ".json":
            rows = _datalist_rows(path)
            return list(dict.fromkeys(key for _, cells in rows for key in cells)), rows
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
        raise UserError(
            f"{path} has no header with the columns {' and '.join(map(_described, required))}. Its columns are: "
            f"{_columns_of(candidates)}. Add a header, or name your columns: --columns image=File,label=Diagnosis, "
            "or --columns 'accession=Acc No' --findings ACL,Effusion."
        )
    if len(found) > 1 and path.suffix.lower() == ".xlsx":
        raise UserError(f"{path} has {len(found)} sheets with these columns. Keep one, or save it as CSV.")
    grid, line = max(found, key=lambda pair: len(pair[0][pair[1]]))
    header = [column_key(name) for name in grid[line]]
    ours = set(map(column_key, COLUMNS[:5])).union(*wanted)
    if repeated := {key for key in ours if header.count(key) > 1}:
        raise UserError(f"{path} has the column {min(repeated)} twice. Remove or rename one.")
    if absent := [name for name in named if column_key(name) not in header]:
        columns = ", ".join(filter(None, grid[line]))
        raise UserError(f"{path} has no column {', '.join(absent)}, which you named. Its columns are: {columns}.")
    if path.suffix.lower() != ".xlsx":
        _refuse_stray_quote(path, grid, _DELIMITERS[candidates.index(grid)], len(header))
    return grid[line], [
        (number, dict(zip(header, row + [""] * len(header), strict=False)) | {SURPLUS: "".join(row[len(header) :])})
        for number, row in enumerate(grid[line + 1 :], line + 2)
        if any(row) and row != grid[line]
    ]


def _refuse_stray_quote(path: Path, grid: list[list[str]], delimiter: str, columns: int) -> None:
    """Where the quoting is irregular, and a cell of several lines has one that looks like a row."""
    text = text_of(path)
    with suppress(csv.Error):
        list(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True))
        if not _LONE_QUOTE.search(text):
            return
    for number, row in enumerate(grid, 1):
        later_lines = (line for cell in row for line in cell.splitlines()[1:])
        if any(line.count(delimiter) == columns - 1 > 0 for line in later_lines):
            raise UserError(
                f"{path}, row {number}: a quotation mark is not closed, and takes in later rows. Remove it."
            )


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
