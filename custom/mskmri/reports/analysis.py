"""One finding's evaluation as numbers: what `metrics.json` holds, and the tables of a paper."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mskmri.datasets.findings import Labels
from mskmri.datasets.records import Listing
from mskmri.datasets.shortcuts import find_shortcuts
from mskmri.datasets.splits import linked_groups
from mskmri.errors import UserError
from mskmri.inference.predict import Answer, Prediction
from mskmri.reports.groups import cohort_table, groups_of
from mskmri.reports.metrics import Outcomes, summarise
from mskmri.reports.readers import calls_of, compare_readers
from mskmri.spelling import natural_key

Scored = Sequence[tuple[Prediction, Answer]]  # for one finding, with its label


def outcomes_of(scored: Scored, classes: Sequence[str]) -> Outcomes:
    patients = linked_groups([[prediction.record.group, *prediction.facts.fingerprints] for prediction, _ in scored])
    columns = zip(*((answer.label, answer.predicted, answer.probabilities) for _, answer in scored), strict=True)
    return Outcomes(classes, *map(np.array, (*columns, patients)))


class Analysis:
    """What is asked of an evaluation besides its metrics. The table's columns are checked before any exam is scored."""

    def __init__(
        self, exams: Listing, findings: Sequence[Labels], group_by: Sequence[str] = (), readers: Sequence[str] = ()
    ) -> None:
        self.exams, self.findings, self.group_by = exams, findings, group_by
        self._places = {(record.exam, record.series): i for i, record in enumerate(exams.records)}
        self._groups = {entry.partition("=")[0]: np.array(groups_of(exams.records, entry)) for entry in group_by}
        self._calls = [calls_of(exams.records, readers, finding, len(findings) == 1) for finding in findings]
        if absent := [reader for reader in readers if not any(reader in calls for calls in self._calls)]:
            column = absent[0] if len(findings) == 1 else f"such as {absent[0]}_{findings[0].column}"
            raise UserError(f"--readers names {absent[0]}, but {exams.source} has no column {column}.")

    def summary(self, number: int, scored: Scored, outcomes: Outcomes) -> dict[str, Any]:
        """Of the finding with this number."""
        summary = summarise(outcomes)
        rows = [self._places[prediction.record.exam, prediction.record.series] for prediction, _ in scored]
        exams = [(prediction.record, prediction.facts) for prediction, _ in scored]
        shortcuts = find_shortcuts(exams, outcomes.labels.tolist(), outcomes.patients.tolist(), outcomes.classes)
        summary["no_anatomy"] = shortcuts and shortcuts.to_json()
        for column, values in self._groups.items():
            names = sorted(set(values[rows].tolist()), key=natural_key)
            summary.setdefault("groups", {})[column] = {
                name: summarise(outcomes[values[rows] == name]) for name in names
            }
        if calls := {reader: own[rows] for reader, own in self._calls[number].items()}:
            summary["readers"] = compare_readers(outcomes, calls)
        by_class = {
            name: [exams[i] for i in np.flatnonzero(outcomes.labels == k)] for k, name in enumerate(outcomes.classes)
        }
        return summary | {"cohort": cohort_table({"all exams": exams, **by_class}, self.group_by)}

    def flow(self, predictions: Sequence[Prediction], analysed: int) -> dict[str, int]:
        """From the table's rows to the exams in the figures. Each refused exam counts under its first cause."""
        exams = self.exams
        refused = Counter(f"refused: {prediction.causes[0]}" for prediction in predictions if prediction.causes)
        lost = {"with no label": len(exams.unlabelled), "in other splits, or left out": exams.elsewhere, **refused}
        lost["with no label for this finding"] = len(predictions) - refused.total() - analysed
        lost = {step: count for step, count in lost.items() if count}
        return {"listed": analysed + sum(lost.values()), **lost, "analysed": analysed}


def tables_of(summary: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """By name. An interval is two further columns."""
    cohort, *traits = summary["cohort"]
    tables = {
        "metrics": list(_metric_rows(summary, summary["intervals"], summary["exact_intervals"])),
        "flow": [{"step": step, "exams": count} for step, count in summary["flow"].items()],
        "cohort": [dict(zip(["trait", *cohort[1:]], row, strict=True)) for row in traits],
        "no_anatomy": [{"cue": name, **cue} for name, cue in (summary["no_anatomy"] or {}).get("cues", {}).items()],
        "groups": [
            {"column": column, "group": name, **flat(group)}
            for column, groups in summary.get("groups", {}).items()
            for name, group in groups.items()
        ],
    }
    if readers := summary.get("readers"):
        tables["readers"] = [{"reader": name, **flat(own)} for name, own in readers["each"].items()]
        tables["agreement"] = [flat(pair) for pair in readers["agreement"]]
        if "fleiss" in readers:
            tables["agreement"].append({"first": "all readers (Fleiss)", **flat(readers["fleiss"])})
    return {name: rows for name, rows in tables.items() if rows}


def flat(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Its top level as a table's row."""
    row = {}
    for key, value in summary.items():
        if not isinstance(value, dict | list):
            row[key] = value
            if key in summary["intervals"]:
                row[f"{key}_low"], row[f"{key}_high"] = summary["intervals"][key] or (None, None)
    return row


def _metric_rows(values: Mapping, intervals: Mapping, exact: Sequence[str], place: str = "") -> Iterator[dict]:
    for key, interval in intervals.items():
        if isinstance(interval, dict):
            yield from _metric_rows(values[key], interval, exact, f"{place}{key}.")
        else:
            low, high = interval or (None, None)
            method = "exact" if place + key in exact else "bootstrap" if interval else ""
            yield {"metric": place + key, "value": values[key], "low": low, "high": high, "interval": method}
