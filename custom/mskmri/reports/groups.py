"""Dividing exams by a column of their table, and describing a cohort as a paper's first table does."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from mskmri.datasets.prepared import MEASURES, Facts
from mskmri.datasets.records import Record
from mskmri.datasets.sheets import column_key
from mskmri.datasets.shortcuts import names_a_source, ranges_of, sources_of
from mskmri.errors import UserError
from mskmri.spelling import natural_key

MAX_GROUPS = 50
EMPTY = "(empty)"
_FEW_NUMBERS = 6  # up to this many, they are codes or grades
_MOST_LISTED = 8
_DEMOGRAPHIC = re.compile(r"(patient)?(age|sex|gender|bmi|weight|height)(years?|y|kg|cm|atscan|atmri)?")

Exam = tuple[Record, Facts]


def _number(cell: str) -> float | None:
    match = re.fullmatch(r"(?i)(-?\d+(?:[.,]\d+)?) ?y?", cell)
    return float(match[1].replace(",", ".")) if match else None


def _numbers(name: str, cells: Sequence[str]) -> dict[str, float]:
    """By cell, if the column is a measure. A few words such as `n/a` do not stop it from being one."""
    numbers = {cell: number for cell in set(cells) if (number := _number(cell)) is not None}
    is_measure = len(set(numbers.values())) > _FEW_NUMBERS and len(set(cells) - set(numbers)) <= _FEW_NUMBERS
    return numbers if is_measure and not names_a_source(column_key(name)) else {}


def groups_of(records: Sequence[Record], entry: str) -> list[str]:
    """Each record's group under an entry of `--group_by`: `site`, `age`, `age=40|60` or `code=each`."""
    name, _, option = entry.partition("=")
    known = {key for record in records for key in record.columns}
    if column_key(name) not in known:
        raise UserError(f"--group_by names {name}, but the table's columns are: {', '.join(sorted(known))}.")
    cells = [record.columns.get(column_key(name)) or EMPTY for record in records]
    numbers, edges = {} if option else _numbers(name, cells), []
    if option not in ("", "each"):
        edges = [edge for part in option.split("|") if (edge := _number(part)) is not None]
        numbers = {cell: number for cell in set(cells) if (number := _number(cell)) is not None}
        if len(edges) <= option.count("|") or not numbers:
            raise UserError(f"--group_by {entry} needs a column of numbers and where bins start, as in age=40|60.")
    if numbers:
        ranges = ranges_of([numbers[cell] for cell in cells if cell in numbers], sorted(edges))
        cells = [ranges[numbers[cell]] if cell in numbers else cell for cell in cells]
    if len(set(cells)) > MAX_GROUPS:
        raise UserError(f"the column {name} has more than {MAX_GROUPS} values. Group by one with fewer.")
    return cells


def _traits(record: Record, facts: Facts, also: Sequence[str]) -> dict[str, str]:
    """Only columns that are known to be harmless, or that the user named: a table may hold names."""
    traits = {"age": facts.origin.age, "sex": facts.origin.sex}
    traits |= {
        key: cell for key, cell in record.columns.items() if cell and (_DEMOGRAPHIC.fullmatch(key) or key in also)
    }
    traits |= {"side": facts.identity.side, **sources_of(record, facts), "contrast": ", ".join(sorted(facts.contrasts))}
    for key, (name, unit) in MEASURES.items():
        value = getattr(facts, key)
        traits[name + (unit and f" ({unit.strip()})")] = "" if value is None else f"{value:g}"
    return traits


def cohort_table(
    parts: Mapping[str, Sequence[Exam]], also: Sequence[str] = (), labels: Mapping[str, Sequence[str]] | None = None
) -> list[list[str]]:
    """Rows of text under a header, with a column for each part: a median and its quartiles, or counts.

    Args:
        also: further columns of the table, as `--group_by` names them.
        labels: each finding's classes, to count them too.
    """
    keys = [column_key(entry.partition("=")[0]) for entry in also]
    traits = [[_classes(r, labels or {}) | _traits(r, facts, keys) for r, facts in part] for part in parts.values()]
    rows = [["", *parts], ["exams", *(str(len(part)) for part in parts.values())]]
    rows.append(["patients", *(str(len({record.group for record, _ in part})) for part in parts.values())])
    for name in dict.fromkeys(name for part in traits for own in part for name in own):
        columns = [[own.get(name) or EMPTY for own in part] for part in traits]
        counts = Counter(cell for column in columns for cell in column)
        if numbers := _numbers(name, list(counts)):
            rows.append(
                [
                    f"{name}, median (quartiles)",
                    *(_median([numbers[c] for c in own if c in numbers]) for own in columns),
                ]
            )
            counts = Counter({cell: count for cell, count in counts.items() if cell not in numbers})
        elif set(counts) == {EMPTY}:
            continue
        listed = sorted(dict(counts.most_common(_MOST_LISTED)), key=natural_key)
        rows += [[f"{name}: {value}", *(_share(own.count(value), len(own)) for own in columns)] for value in listed]
        if others := set(counts) - set(listed):
            rows.append(
                [f"{name}: others", *(_share(sum(cell in others for cell in own), len(own)) for own in columns)]
            )
    return rows


def _classes(record: Record, findings: Mapping[str, Sequence[str]]) -> dict[str, str]:
    known = dict(record.classes)
    return {name: classes[known[i]] if i in known else "" for i, (name, classes) in enumerate(findings.items())}


def _median(values: Sequence[float]) -> str:
    return "{:.4g} ({:.4g} to {:.4g})".format(*np.percentile(values, [50, 25, 75])) if values else ""


def _share(count: int, total: int) -> str:
    return f"{count} ({count / total:.0%})" if count else "0"
