"""The labels as tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mskmri.apps.label.labels import UNSURE, Given
from mskmri.datasets.records import Record, split_named
from mskmri.datasets.sheets import column_key
from mskmri.model.trained import Model


class Labelled(NamedTuple):
    record: Record
    given: Given
    info: dict[str, Any]  # as stored


def for_training(labelled: Sequence[Labelled], model: Model) -> list[dict[str, Any]]:
    """The exams with a class for any of the model's findings. An imported table's test split and columns stay."""
    rows, names = [], [finding.name for finding in model.findings]
    columns = names if len(names) > 1 else ["label"]
    for record, given, info in labelled:
        labels = [given.get(name, UNSURE) for name in names]
        if any(label != UNSURE for label in labels):
            latest = {
                entry["finding"]: entry for entry in info.get("history", []) if entry["finding"] in names
            }.values()
            row = record.as_row() | {"patient_id": record.patient or "?"} | dict(zip(columns, labels, strict=True))
            row["reader"] = ", ".join(dict.fromkeys(entry["reader"] for entry in latest))
            row["labelled_at"] = max((entry["time"] for entry in latest), default="")
            row |= {"split": "test"} if record.split == "test" else {}
            taken = set(map(column_key, [*row, *given, "split"]))
            kept = {
                name: cell
                for name, cell in record.own.items()
                if column_key(name) not in taken and not split_named(cell)
            }
            rows.append(row | kept)
    return rows


def datalist(labelled: Sequence[Labelled]) -> list[dict[str, Any]]:
    return [given | record.as_row() | {"label": info["class"]} for record, given, info in labelled]
