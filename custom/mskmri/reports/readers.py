"""`--readers`: people's calls on the same exams, set against the truth, each other and the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy.stats import binomtest

from mskmri.datasets.findings import Labels, class_of
from mskmri.datasets.records import Record
from mskmri.datasets.sheets import column_key
from mskmri.errors import UserError
from mskmri.reports.intervals import estimate, exact_interval
from mskmri.reports.metrics import Outcomes, kappa

MODEL, UNREAD = "model", -1


def calls_of(
    records: Sequence[Record], readers: Sequence[str], finding: Labels, is_only: bool
) -> dict[str, np.ndarray]:
    """Each reader's class for each record. With several findings, a column names both the reader and the finding."""
    calls, columns = {}, {key for record in records for key in record.columns}
    reading = Labels(finding.classes, finding.column or "reader's", finding.label_map)
    for reader in readers:
        names = [f"{reader} {finding.column}", f"{finding.column} {reader}"]
        if is_only:
            names.append(reader)
        if (key := next((key for key in map(column_key, names) if key in columns), None)) is None:
            continue
        own = []
        for record in records:
            try:
                label = reading(record.columns.get(key, ""))
            except UserError as error:
                raise UserError(f"{record.where}, reader {reader}: {error}.") from None
            own.append(UNREAD if (number := class_of(label)) is None else number)
        calls[reader] = np.array(own)
    return calls


def mcnemar(first_is_right: np.ndarray, second_is_right: np.ndarray) -> float:
    """The exact two-sided p-value."""
    only_first, differing = (first_is_right & ~second_is_right).sum(), (first_is_right != second_is_right).sum()
    return float(binomtest(int(only_first), int(differing)).pvalue) if differing else 1.0


def fleiss_kappa(counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`counts` (exams, classes) is how many readers chose each class, and has the same sum in every row."""
    readers, shares = counts[0].sum(), weights / weights.sum(axis=1, keepdims=True)
    observed = shares @ ((counts * (counts - 1)).sum(axis=1) / (readers * (readers - 1)))
    by_chance = ((shares @ counts / readers) ** 2).sum(axis=1)
    return (observed - by_chance) / (1 - by_chance)


def compare_readers(outcomes: Outcomes, calls: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Each comparison is on the exams that both of its sides have read."""
    calls = {name: own for name, own in calls.items() if (own != UNREAD).any()}
    each = {name: _against_model(outcomes[own != UNREAD], own[own != UNREAD]) for name, own in calls.items()}
    pairs = combinations([*calls.items(), (MODEL, outcomes.predicted)], 2)
    agreement = [{"first": a, "second": b} | _agreement(x, y, outcomes.patients) for (a, x), (b, y) in pairs]
    summary: dict[str, Any] = {"each": each, "agreement": agreement}
    if len(calls) > 2 and (by_all := np.all([own != UNREAD for own in calls.values()], axis=0)).any():
        counts = np.sum([np.eye(len(outcomes.classes))[own[by_all]] for own in calls.values()], axis=0)
        value, interval = estimate(lambda weights: fleiss_kappa(counts, weights), outcomes.patients[by_all])
        summary["fleiss"] = {"n_exams": int(by_all.sum()), "kappa": value, "intervals": {"kappa": interval}}
    return summary


def _agreement(first: np.ndarray, second: np.ndarray, patients: np.ndarray) -> dict[str, Any]:
    both = (first != UNREAD) & (second != UNREAD)
    first, second = first[both], second[both]
    value, interval = estimate(lambda weights: kappa(first, second, weights), patients[both])
    same = float((first == second).mean()) if both.any() else None
    return {"n_exams": len(first), "same": same, "kappa": value, "intervals": {"kappa": interval}}


def _against_model(outcomes: Outcomes, called: np.ndarray) -> dict[str, Any]:
    """With more than two classes, sensitivity and specificity are of any class against the first."""
    is_abnormal = outcomes.labels > 0
    found = [(own > 0) == is_abnormal for own in (called, outcomes.predicted)]
    right = [own == outcomes.labels for own in (called, outcomes.predicted)]
    measures = {"sensitivity": (found, is_abnormal), "specificity": (found, ~is_abnormal)}
    summary: dict[str, Any] = {"n_exams": len(called), "intervals": {}}
    for name, (sides, among) in (measures | {"accuracy": (right, outcomes.labels >= 0)}).items():
        reader, model = sides
        for key, values in {name: reader, f"model_{name}": model, f"{name}_difference": 1.0 * model - reader}.items():
            summary[key], interval = _mean(values, among, outcomes.patients)
            if interval is None and values.dtype == bool and among.any():
                interval = exact_interval(values[among], outcomes.patients[among])
            summary["intervals"][key] = interval
        summary[f"{name}_p"] = mcnemar(reader[among], model[among]) if among.any() else None
    return summary


def _mean(values: np.ndarray, among: np.ndarray, patients: np.ndarray) -> tuple[float | None, list | None]:
    return estimate(lambda weights: weights @ (values * among) / (weights @ among), patients)
