"""Every metric, with intervals from a bootstrap over patients.

A resample is a weight for each exam, so each metric is computed for thousands of resamples in one array operation,
where scikit-learn would take minutes. The point estimate is the same code with weights of 1; the tests hold it
equal to scikit-learn's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mskmri.reports.intervals import RESAMPLES, exact_interval, percentile_interval, resamples

BINS = 10
PER_CLASS = ("precision", "recall", "specificity", "f1", "auc", "average_precision")
_BY_CALL = {"precision": "no", "ppv": "no", "npv": "every"}

Key = tuple[str, ...]  # a metric's place in metrics.json


@dataclass
class Outcomes:
    """What was true and what was predicted, for n exams."""

    classes: Sequence[str]
    labels: np.ndarray  # (n,)
    predicted: np.ndarray  # (n,)
    probabilities: np.ndarray  # (n, K)
    patients: np.ndarray  # (n,)

    def __getitem__(self, rows: Any) -> Outcomes:
        arrays = (self.labels, self.predicted, self.probabilities, self.patients)
        return Outcomes(self.classes, *(array[rows] for array in arrays))

    def confidence(self) -> tuple[np.ndarray, np.ndarray]:
        """What calibration is judged on: the second class of two, or else the most probable, and whether it is true."""
        judged = np.ones_like(self.labels) if len(self.classes) == 2 else self.probabilities.argmax(axis=1)
        return self.probabilities[np.arange(len(judged)), judged], judged == self.labels


def _by_score(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weight of the positives and of the negatives at each distinct score, the highest first."""
    order = np.argsort(-scores, kind="stable")
    starts = np.flatnonzero(np.diff(scores[order], prepend=np.inf))
    hits, misses = (np.add.reduceat(weights[:, order] * side[order], starts, axis=1) for side in (truth, ~truth))
    return hits, misses


def _ranking(truth: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """ROC AUC and average precision, for each row of weights."""
    hits, misses = _by_score(truth, scores, weights)
    found, false = hits.cumsum(axis=1), misses.cumsum(axis=1)
    auc = (misses * (found - hits / 2)).sum(axis=1) / (found[:, -1] * false[:, -1])
    precision = (hits * found / np.maximum(found + false, 1)).sum(axis=1) / found[:, -1]
    return auc, np.where(false[:, -1] > 0, precision, np.nan)


def _against_rest(
    truth: np.ndarray, called: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    tp, fp, fn, tn = (weights @ cell for cell in (truth & called, ~truth & called, truth & ~called, ~truth & ~called))
    present = np.where(tp + fn > 0, 1, np.nan)
    values = (present * tp / (tp + fp), tp / (tp + fn), tn / (tn + fp), present * 2 * tp / (2 * tp + fp + fn))
    metrics = dict(zip(PER_CLASS, (*values, *_ranking(truth, scores, weights)), strict=True))
    return metrics | {"ppv": metrics["precision"], "npv": present * tn / (tn + fn)}


def kappa(first: np.ndarray, second: np.ndarray, weights: np.ndarray, power: int = 2) -> np.ndarray:
    """Cohen's, with a disagreement costing its size to this `power`. For two classes that is the plain kappa."""
    grades = np.arange(max(first.max(), second.max()) + 1)
    cost, shares = np.abs(grades[:, None] - grades) ** power, weights / weights.sum(axis=1, keepdims=True)
    by_chance = ((shares @ (first[:, None] == grades) @ cost) * (shares @ (second[:, None] == grades))).sum(axis=1)
    return 1 - shares @ cost[first, second] / by_chance


def auc(outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """The second class's AUC or, for more classes, the macro mean of each against the rest."""
    judged = [1] if len(outcomes.classes) == 2 else range(len(outcomes.classes))
    return np.mean([_ranking(outcomes.labels == k, outcomes.probabilities[:, k], weights)[0] for k in judged], axis=0)


def _all_metrics(outcomes: Outcomes, weights: np.ndarray) -> dict[Key, np.ndarray]:
    """NaN where a metric is undefined."""
    labels, predicted, p, count = outcomes.labels, outcomes.predicted, outcomes.probabilities, len(outcomes.classes)
    shares = weights / weights.sum(axis=1, keepdims=True)
    truth = labels[:, None] == np.arange(count)
    support = (shares @ truth).T
    each = [_against_rest(truth[:, k], predicted == k, p[:, k], weights) for k in range(count)]

    averages = {}
    for name in PER_CLASS:
        values = np.array([metrics[name] for metrics in each])
        if name == "precision":  # a class that is never predicted counts as 0, as in scikit-learn
            values = np.where(support > 0, np.nan_to_num(values), np.nan)
        averages[f"{name}_macro"] = values.mean(axis=0)
        averages[f"{name}_weighted"] = np.where(support > 0, values * support, 0).sum(axis=0)
    top = {name: each[1][name] if count == 2 else averages[f"{name}_macro"] for name in ("auc", "average_precision")}
    top["accuracy"] = shares @ (labels == predicted)
    if count == 2:
        top |= {"sensitivity": each[1]["recall"], "specificity": each[1]["specificity"]}
        top |= {"ppv": each[1]["ppv"], "npv": each[1]["npv"]}
    top |= averages
    if count > 2:
        top |= {
            "kappa_linear": kappa(labels, predicted, weights, 1),
            "kappa_quadratic": kappa(labels, predicted, weights),
        }
    confidence, correct = outcomes.confidence()
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)[:, None] == np.arange(BINS)
    top["log_loss"] = shares @ -np.log(p[truth].clip(1e-15))
    top["brier_score"] = shares @ ((p - truth) ** 2).sum(axis=1) / (2 if count == 2 else 1)
    top["calibration_error"] = np.abs(shares @ (bins * (confidence - correct)[:, None])).sum(axis=1)

    result: dict[Key, np.ndarray] = {(name,): values for name, values in top.items()}
    for name, metrics in zip(outcomes.classes, each, strict=True):
        result |= {("per_class", name, key): values for key, values in metrics.items()}
    if count > 2:
        any_tear = _against_rest(labels > 0, predicted > 0, 1 - p[:, 0], weights)
        result |= {("any_tear", key): values for key, values in any_tear.items()}
    return result


def _exact_intervals(outcomes: Outcomes) -> dict[Key, Callable[[], list[float] | None]]:
    """For the metrics that have one."""
    labels, predicted, patients, classes = outcomes.labels, outcomes.predicted, outcomes.patients, outcomes.classes

    def share(is_right: np.ndarray, among: np.ndarray) -> Callable[[], list[float]]:
        return lambda: exact_interval(is_right[among], patients[among])

    def perfect_auc(truth: np.ndarray, scores: np.ndarray) -> list[float] | None:
        """Pairs of a positive and a negative that share no patient are each in order with the AUC as probability."""
        pairs = min(len(set(patients[truth])), len(set(patients[~truth])), len(set(patients)) // 2)
        is_perfect = pairs and scores[truth].min() > scores[~truth].max()
        return exact_interval(np.ones(pairs, dtype=bool), np.arange(pairs)) if is_perfect else None

    def against_rest(truth: np.ndarray, called: np.ndarray, scores: np.ndarray) -> dict[str, Callable]:
        among = {"recall": truth, "sensitivity": truth, "specificity": ~truth}
        among |= {"precision": called, "ppv": called, "npv": ~called}
        shares = {name: share(truth == called, rows) for name, rows in among.items()}
        return shares | {"auc": lambda: perfect_auc(truth, scores)}

    p = outcomes.probabilities
    places: dict[Key, dict] = {
        ("per_class", name): against_rest(labels == k, predicted == k, p[:, k]) for k, name in enumerate(classes)
    }
    places[() if len(classes) == 2 else ("any_tear",)] = against_rest(labels > 0, predicted > 0, 1 - p[:, 0])
    found = {(*place, name): interval for place, own in places.items() for name, interval in own.items()}
    return found | {("accuracy",): share(labels == predicted, labels >= 0)}


@np.errstate(divide="ignore", invalid="ignore")
def roc_band(truth: np.ndarray, scores: np.ndarray, patients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False positive rates (G,), and the 95% interval (2, G) of the sensitivity at each."""
    grid, curves = np.linspace(0, 1, 201), []
    for weights in resamples(patients, RESAMPLES // 4):
        for hits, misses in zip(*_by_score(truth, scores, weights), strict=True):
            if hits.any() and misses.any():
                rates = (np.cumsum([0, *counts]) / counts.sum() for counts in (misses, hits))
                curves.append(np.interp(grid + 1e-9, *rates))
    return grid, np.percentile(curves, [2.5, 97.5], axis=0)


def _put(tree: dict[str, Any], key: Key, value: Any) -> None:
    for part in key[:-1]:
        tree = tree.setdefault(part, {})
    tree[key[-1]] = value


@np.errstate(divide="ignore", invalid="ignore")
def summarise(outcomes: Outcomes, count: int = RESAMPLES, seed: int = 0) -> dict[str, Any]:
    """The metrics, with "intervals" (95%) and "undefined" (the reason for each None) in the same layout."""
    classes, labels = outcomes.classes, outcomes.labels
    confusion = np.zeros((len(classes), len(classes)), dtype=int)
    np.add.at(confusion, (labels, outcomes.predicted), 1)
    absent = [name for name, row in zip(classes, confusion, strict=True) if not row.sum()]
    blocks = [_all_metrics(outcomes, weights) for weights in resamples(outcomes.patients, count, seed)]

    summary: dict[str, Any] = {"n_exams": len(labels), "n_patients": len(set(outcomes.patients))}
    intervals: dict[str, Any] = {}
    undefined: dict[str, Any] = {}
    exact, summary["exact_intervals"] = _exact_intervals(outcomes), []
    for key, (value,) in _all_metrics(outcomes, np.ones((1, len(labels)))).items():
        _put(summary, key, float(value) if np.isfinite(value) else None)
        if np.isfinite(value):
            interval = percentile_interval(np.concatenate([block[key] for block in blocks] or [np.array([np.nan])]))
            if interval is None and key in exact and (interval := exact[key]()):
                summary["exact_intervals"].append(".".join(key))
            _put(intervals, key, interval)
        elif key[-1] in _BY_CALL and (key[1] not in absent if key[0] == "per_class" else labels.any()):
            _put(undefined, key, f"undefined: {_BY_CALL[key[-1]]} exam was predicted to be of this class")
        else:
            _put(undefined, key, f"undefined: no exam is of the class {' or '.join(absent)}")
    for name, row in zip(classes, confusion, strict=True):
        summary["per_class"][name]["n_exams"] = int(row.sum())
    return summary | {"confusion_matrix": confusion.tolist(), "intervals": intervals, "undefined": undefined}


@np.errstate(divide="ignore", invalid="ignore")
def paired_test(outcomes: Outcomes, reference: Outcomes) -> dict[str, Any]:
    """The AUC's difference from `reference` on the same exams, with an interval and a two-sided bootstrap p-value."""

    def difference(weights: np.ndarray) -> np.ndarray:
        return auc(outcomes, weights) - auc(reference, weights)

    value = float(difference(np.ones((1, len(outcomes.labels))))[0])
    if not np.isfinite(value):
        return {"difference": None, "interval": None, "p": None}
    drawn = np.concatenate([difference(weights) for weights in resamples(outcomes.patients)])
    rarer = min((drawn <= 1e-12).sum(), (drawn >= -1e-12).sum())
    p = min(1.0, 2 * (rarer + 1) / (np.isfinite(drawn).sum() + 1))
    return {"difference": value, "interval": percentile_interval(drawn), "p": float(p)}


def with_interval(summary: dict[str, Any], *key: str) -> str:
    """A metric as text, such as `0.912 (0.850 to 0.962)`."""
    value, interval = summary, summary["intervals"]
    for part in key:
        value, interval = value[part], (interval or {}).get(part)
    if value is None:
        return "undefined"
    return f"{value:.3f} ({interval[0]:.3f} to {interval[1]:.3f})" if interval else f"{value:.3f}"
