"""The findings that a table labels: each one's column and classes, and how a cell becomes a class number."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import combinations
from typing import Any

from mskmri.console import some
from mskmri.errors import UserError
from mskmri.spelling import canonical, natural_key

Label = float | None  # a class number, the probability of the second of two classes, or unknown

_YES_OR_NO = ["no", "yes"]
_ANSWERS = {"no": 0, "n": 0, "false": 0, "yes": 1, "y": 1, "true": 1}
_UNKNOWN = {"", "?", "na", "n/a", "#n/a", "nan", "unknown", "unsure"}
_HEALTHY = {"normal", "healthy", "intact", "negative", "neg", "absent", "control", "none", "no"}
_GRADES = ("low", "mild", "small", "partial", "medium", "moderate", "high", "large", "severe", "full", "complete")
_MOST_CLASSES = 8  # that are taken from a column unasked


def _soft(value: object) -> float | None:
    text = str(value).strip().replace(",", ".")
    is_number = re.fullmatch(r"(?i)\d?\.\d+|\d(\.\d+)?e[-+]\d+", text)
    return float(text) if is_number and float(text) <= 1 else None


class Labels:
    """Turns a cell into a class number: through `label_map`, as a class name, or as a class number, in that order.

    Args:
        column: the finding's name in `--findings`. Such a column may also hold unknown and soft labels.
    """

    def __init__(self, classes: Sequence[str], column: str | None = None, label_map: Mapping | None = None) -> None:
        self.classes, self.column, self.label_map = list(classes), column, label_map
        self._numbers = {str(i): i for i in range(len(classes))} | (_ANSWERS if self.classes == _YES_OR_NO else {})
        if all(canonical(name).isdigit() for name in classes):  # classes named 1, 2, 3 have no class 0
            self._numbers = {}
        self._numbers |= {canonical(name): i for i, name in enumerate(classes)}
        mapped = {canonical(key): self.get(target) for key, target in (label_map or {}).items()}
        self._numbers |= {key: number for key, number in mapped.items() if number is not None}

    @property
    def entry(self) -> str:
        """As `--findings` gives it."""
        return f"{self.column}={'|'.join(self.classes)}"

    def get(self, value: object) -> int | None:
        return self._numbers.get(canonical(value))

    def __call__(self, value: object) -> Label:
        if (number := self.get(value)) is not None:
            return number
        if self.column and canonical(value) in _UNKNOWN:
            return None
        if self.column and len(self.classes) == 2 and (soft := _soft(value)) is not None:
            return soft
        if not str(value).strip():
            raise UserError("the label is empty; fill it in or remove the row")
        known = ", ".join(f"{i} or {name}" for i, name in enumerate(self.classes))
        what, setting = (f"{self.column} label", "--findings") if self.column else ("label", "--classes")
        raise UserError(f"the {what} {str(value)!r} is none of: {known}; correct it, or give {setting} or --label_map")

    def written(self, label: Label) -> str | float:
        """As a table would have it."""
        return "" if label is None else self.classes[int(label)] if float(label).is_integer() else label


def class_of(label: Label) -> int | None:
    """A soft label counts as the nearer class, and one half as neither."""
    return None if label is None or label == 0.5 else round(label)


def findings_of(classes: Sequence[str], named: Sequence[str] = ()) -> list[Labels]:
    """From entries of `--findings`, such as `Cuff=normal|partial|full`. With none, the one finding of `classes`."""
    findings = []
    for name, _, own in (entry.partition("=") for entry in named):
        names = [part.strip() for part in own.split("|")] if own else classes if len(named) == 1 else _YES_OR_NO
        if not (name.strip() and all(names) and 2 <= len(names) == len(set(map(canonical, names)))):
            raise UserError(
                f"--findings needs a name and two or more classes, as in Cuff=normal|torn, not {name}={own}."
            )
        findings.append(Labels(names, name.strip()))
    if len({canonical(finding.column) for finding in findings}) < len(findings):
        raise UserError("--findings names a finding twice. Give each once.")
    return findings or [Labels(classes)]


def with_map(findings: Sequence[Labels], label_map: Mapping[Any, Any] | None) -> list[Labels]:
    """Each pair of `label_map` holds for the findings that have its class."""
    for target in (label_map or {}).values():
        if all(finding.get(target) is None for finding in findings):
            raise UserError(f"--label_map leads to {target}, but the classes are {', '.join(output_names(findings))}.")
    return [Labels(finding.classes, finding.column, label_map) for finding in findings]


def output_names(findings: Sequence[Labels]) -> list[str]:
    """Of a network's outputs."""
    if len(findings) == 1:
        return findings[0].classes
    return [f"{finding.column}: {name}" for finding in findings for name in finding.classes]


def is_healthy(name: str) -> bool:
    return re.split(r"[\W_]", name.lower())[0] in _HEALTHY


def _in_order(names: Collection[str]) -> list[str]:
    """The healthy one, the usual grades in their order, and then the rest by name."""

    def rank(name: str) -> int:
        word = re.split(r"[\W_]", name.lower())[0]
        return -1 if is_healthy(name) else _GRADES.index(word) if word in _GRADES else len(_GRADES)

    return sorted(names, key=lambda name: (rank(name), natural_key(name)))


def classes_in(column: str, cells: Collection[str], own: Sequence[str], label_map: Mapping | None) -> list[str]:
    """The classes of a column for which `--findings` gives none. `own` are the bundle's."""
    mapped = {canonical(key): target for key, target in (label_map or {}).items()}
    values = {canonical(mapped.get(canonical(cell), cell)) for cell in cells} - _UNKNOWN
    if all(value in ("0", "1", *_ANSWERS) or _soft(value) is not None for value in values):
        return _YES_OR_NO
    if values <= set(map(canonical, own)):
        return list(own)
    names = _in_order(values)
    words = [unicodedata.normalize("NFKC", name) for name in names if not name[-1].isdigit()]
    has_typo = any(SequenceMatcher(None, *pair).ratio() > 0.86 for pair in combinations(words, 2))
    has_order = not has_typo and (all(map(str.isdigit, names)) or is_healthy(names[0]))
    if not (has_order and 2 <= len(names) <= _MOST_CLASSES) or re.search("[|,=]", "".join(names)):
        raise UserError(
            f"the column {column} holds {some(names, 10)}. Give its classes in order, the healthy one first, "
            f"as in --findings '{column}=normal|torn'."
        )
    return names
