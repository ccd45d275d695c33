"""What a label says: a class, or "unsure", for some of the served models' findings."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mskmri.datasets.findings import Labels
from mskmri.datasets.records import Record
from mskmri.datasets.sheets import column_key
from mskmri.errors import UserError
from mskmri.model.trained import Model

UNSURE = ""

Given = dict[str, str | float]  # by finding: a class, a soft label, or `UNSURE`


class Findings:
    """Those of all served models, by name. A label that names no finding is for the models that have only one."""

    def __init__(self, models: Sequence[Model], label_map: Mapping[str, str] | None = None) -> None:
        each = [pair for model in models for pair in zip(model.findings, model.label_columns, strict=True)]
        self.labels = {own.name: Labels(own.classes, column.column or own.name, label_map) for own, column in each}
        self.alone = [model.finding.name for model in models if len(model.findings) == 1]

    def given_in(self, content: Any) -> Given:
        """From {"findings": {name: class}}, {"label": class}, just a class, or infer's answer."""
        if isinstance(content, dict) and "findings" in content:
            return self._named(content["findings"])
        if isinstance(content, dict):
            scores = content.get("prediction")
            content = next((content[key] for key in ("label", "class", "predicted") if key in content), None)
            if content is None and isinstance(scores, list) and scores:
                content = max(scores, key=lambda row: row.get("score", 1)).get("label")
        return self._unnamed(content) if self.alone else self._named(None)

    def _named(self, given: Any) -> Given:
        columns = {str(own.column): name for name, own in self.labels.items()} | {name: name for name in self.labels}
        if not isinstance(given, dict) or not given or given.keys() - columns.keys():
            known = ", ".join(self.labels)
            raise UserError(f'a label is such as {{"findings": {{"NAME": "CLASS"}}}}. The findings are: {known}.')
        values = {columns[key]: own.get("predicted") if isinstance(own, dict) else own for key, own in given.items()}
        return {name: self._written(name, "" if value is None else value) for name, value in values.items()}

    def _written(self, name: str, value: object) -> str | float:
        return self.labels[name].written(self.labels[name](value))

    def _unnamed(self, value: object) -> Given:
        if str(value).lower() in ("?", "unsure"):
            return dict.fromkeys(self.alone, UNSURE)
        given = {name: self._written(name, value) for name in self.alone if self.labels[name].get(value) is not None}
        if len(set(given.values())) != 1:
            known = list(dict.fromkeys(own for name in self.alone for own in self.labels[name].classes))
            raise UserError(f'a label is a JSON file such as {{"label": "{known[1]}"}}, naming {" or ".join(known)}.')
        return given

    def in_row(self, row: Record, label_column: str = "label") -> Given:
        """What a table's row gives. A cell that is empty, or is no class, gives nothing."""
        given: Given = {}
        with suppress(UserError):
            given = self._unnamed(row.columns.get(column_key(label_column))) if self.alone else {}
        for i, (name, labels) in enumerate(self.labels.items()):
            with suppress(UserError):
                if cell := row.columns.get(column_key(labels.column)) or row.columns.get(column_key(name)):
                    given[name] = self._written(name, cell)
            if not row.columns and row.labels:  # a layout has no cells
                given[name] = labels.written(row.labels[i])
        return {name: value for name, value in given.items() if value != UNSURE}

    def stored_in(self, info: Mapping[str, Any]) -> Given:
        """A label of format 1 names no finding, so it goes by its class."""
        given = dict(info.get("findings", {}))
        is_unnamed = all(entry["label"] != info.get("class") for entry in info.get("history", []))
        if info.get("class") and is_unnamed and given.keys().isdisjoint(self.alone):
            given |= {name: info["class"] for name in self.alone if info["class"] in self.labels[name].classes}
        return given

    def updated(self, info: Mapping[str, Any], given: Given, reader: str, **about: Any) -> dict[str, Any]:
        """The keys of a stored label, once `reader` has given these. Nothing leaves its history."""
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        history = self.history_of(info) + [
            {"finding": name, "label": own, "reader": reader, "time": time, **about} for name, own in given.items()
        ]
        own_class = next((given[name] or None for name in self.alone if name in given), info.get("class"))
        return {"class": own_class, "findings": self.stored_in(info) | given, "history": history}

    def history_of(self, info: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Format 1 kept only the latest label."""
        time = datetime.datetime.fromtimestamp(info.get("ts", 0), datetime.UTC).isoformat(timespec="seconds")
        return info.get("history") or [
            {"finding": name, "label": label, "reader": info.get("reader", ""), "time": time}
            for name, label in self.stored_in(info).items()
        ]


def new_in_table(info: Mapping[str, Any], stored: Given, in_table: Given) -> Given:
    """A table gives what is missing, and changes what it gave earlier, but never what a reader has given."""
    is_imported = {entry["finding"]: entry.get("imported") for entry in info.get("history", [])}
    return {
        name: label
        for name, label in in_table.items()
        if name not in stored or (stored[name] != label and is_imported.get(name))
    }
