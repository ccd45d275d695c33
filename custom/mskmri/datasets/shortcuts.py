"""How well a label can be told with no anatomy at all: from the series, scanner, site, geometry and gross size."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.stats import norm, rankdata
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import Ridge

from mskmri.datasets.prepared import MEASURES, Facts
from mskmri.datasets.records import Record
from mskmri.datasets.splits import stratified_split
from mskmri.io.formats import suffix_of

DECIDES, HELPS = 0.9, 0.7  # AUCs
TOGETHER = "all together"
_LEVEL = 0.001  # small, because a dozen cues are tried
_FOLDS = 5
_FEWEST = 5  # patients with a class, and without it
_BINS = 4
_SAME_SIZE = 0.03  # of a slice. A smaller spread could be the finding's own doing
_MOST_VALUES = 200  # of one cue; rarer ones are passed over
_SOURCE_COLUMN = re.compile(
    r"(site|cent(re|er)|hospital|institution|clinic|klinik|standort|source|scanner|vendor|manufacturer|magnet"
    r"|(magnetic)?fieldstrength|tesla|protocol)(id|name|code|model|modelname)?"
)

Value = float | tuple[str, ...] | None  # a measure, or the names that hold for an exam


def names_a_source(column: str) -> bool:
    """Whether the column with this key says where exams come from."""
    return bool(_SOURCE_COLUMN.fullmatch(column))


def sources_of(record: Record, facts: Facts) -> dict[str, str]:
    """The site and the scanner by the headers, with whatever the table says of such things in their place."""
    found = {"site": facts.origin.site, "scanner": facts.origin.scanner}
    return found | {key: cell for key, cell in record.columns.items() if cell and names_a_source(key)}


def cues_of(record: Record, facts: Facts) -> dict[str, Value]:
    cues: dict[str, Value] = {key: (cell,) for key, cell in sources_of(record, facts).items()}
    cues["series"] = tuple(series.description for series in facts.each_series)
    cues["contrast"] = tuple(facts.contrasts)
    cues["file type"] = (suffix_of(record.image.name) or "folder",)
    cues["matrix"] = (facts.matrix,)
    cues |= {title: getattr(facts, key) for key, (title, _) in MEASURES.items()}
    return cues | {"gross size": facts.gross_size}


@dataclass
class Cue:
    name: str
    aucs: list[float]  # of the second class of two, or else of each class against the rest
    proven: float  # the largest of those that are beyond chance, or 0.5
    evidence: str = ""

    @property
    def auc(self) -> float:
        return float(np.mean(self.aucs))


@dataclass
class Shortcuts:
    """The cues that differ between exams, the most telling first."""

    cues: list[Cue]

    @property
    def auc(self) -> float:
        return max([0.5, *(cue.auc for cue in self.cues)])

    def reach(self, auc: float) -> bool:
        return any(cue.proven >= auc for cue in self.cues)

    @property
    def giveaways(self) -> list[Cue]:
        telling = [cue for cue in self.cues if cue.proven >= HELPS]
        return [cue for cue in telling if cue.name != TOGETHER] or telling

    def __str__(self) -> str:
        named = [f"{cue.name} (AUC {cue.auc:.2f}{cue.evidence and ': '}{cue.evidence})" for cue in self.giveaways[:3]]
        return f"AUC {self.auc:.3f} with no anatomy" + (f", given away by {' and by '.join(named)}" if named else "")

    def to_json(self) -> dict[str, Any]:
        return {
            "auc": self.auc,
            "gives_away": [cue.name for cue in self.giveaways],
            "cues": {cue.name: {"auc": cue.auc, "evidence": cue.evidence} for cue in self.cues},
        }


def find_shortcuts(
    exams: Sequence[tuple[Record, Facts]], labels: Sequence[int], patients: Sequence[int], classes: Sequence[str]
) -> Shortcuts | None:
    """Cross-validate a linear model on each cue, and on all of them, by patient. None if there are too few patients."""
    labels_array, owners = np.array(labels, dtype=int), np.array(patients, dtype=int)
    judged = [1] if len(classes) == 2 else range(len(classes))
    truths = {classes[k]: labels_array == k for k in judged}
    truths = {name: t for name, t in truths.items() if min(len({*owners[t]}), len({*owners[~t]})) >= _FEWEST}
    if not truths:
        return None
    folds = np.array(stratified_split([[(0, k)] for k in labels], list(patients), dict.fromkeys(range(_FOLDS), 1), 0))
    rows = [cues_of(*exam) for exam in exams]
    columns = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    if np.std([facts.gross_size for _, facts in exams]) < _SAME_SIZE:
        del columns["gross size"]
    kinds = {name: _kinds(values) for name, values in columns.items() if len(set(values)) > 1}
    features = {name: _features(columns[name], own) for name, own in kinds.items()}
    if len(features) > 1:
        features[TOGETHER] = np.hstack(list(features.values()))
    cues = []
    for name, own in features.items():
        tests = [_against_chance(_out_of_fold(own, truth, folds), truth, folds) for truth in truths.values()]
        aucs = [auc for auc, _ in tests]
        cues.append(cue := Cue(name, aucs, max([0.5, *(auc for auc, p in tests if p <= _LEVEL)])))
        if name in kinds and cue.proven >= HELPS:
            cue.evidence = _evidence(kinds[name], *list(truths.items())[int(np.argmax(aucs))])
    return Shortcuts(sorted(cues, key=lambda cue: -cue.auc))


def _kinds(values: Sequence[Value]) -> list[tuple[str, ...]]:
    """Names as they are, and a measure as the quarter that it lies in, or itself if it has few values."""
    measured = np.array([value for value in values if isinstance(value, int | float)])
    names = {value: f"{value:g}" for value in measured.tolist()}
    if len(names) > 2 * _BINS:
        names = ranges_of(measured.tolist())
    return [value if isinstance(value, tuple) else () if value is None else (names[value],) for value in values]


def ranges_of(numbers: Sequence[float], edges: Sequence[float] = ()) -> dict[float, str]:
    """For each number, the range of those in its bin, as text. Bins start at `edges`, or else at the quartiles."""
    bins = np.searchsorted(edges or np.quantile(numbers, np.arange(1, _BINS) / _BINS), numbers, side="right")
    members = defaultdict(set)
    for number, place in zip(numbers, bins, strict=True):
        members[place].add(number)
    names = {
        place: f"{min(own):g} to {max(own):g}" if len(own) > 1 else f"{min(own):g}" for place, own in members.items()
    }
    if edges:
        between = (f"{low:g} to under {high:g}" for low, high in pairwise(edges))
        names = dict(enumerate([f"{min(numbers):g} to under {edges[0]:g}", *between, f"{edges[-1]:g} or more"]))
    return {number: names[place] for number, place in zip(numbers, bins, strict=True)}


def _features(values: Sequence[Value], kinds: Sequence[tuple[str, ...]]) -> np.ndarray:
    present = DictVectorizer().fit_transform([dict.fromkeys(own or [""], 1) for own in kinds]).tocsc()
    commonest = np.argsort(-present.getnnz(axis=0), kind="stable")[:_MOST_VALUES]
    measures = np.array([value if isinstance(value, int | float) else np.nan for value in values])
    if np.isnan(measures).all():
        return present[:, commonest].toarray()
    standard = np.nan_to_num((measures - np.nanmean(measures)) / (np.nanstd(measures) or 1))
    return np.column_stack([present[:, commonest].toarray(), standard])


def _out_of_fold(features: np.ndarray, truth: np.ndarray, folds: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(truth))
    for fold in np.unique(folds):
        model = Ridge().fit(features[folds != fold], truth[folds != fold])
        scores[folds == fold] = model.predict(features[folds == fold])
    return scores.round(6)


def _against_chance(scores: np.ndarray, truth: np.ndarray, folds: np.ndarray) -> tuple[float, float]:
    """The AUC and its p-value. Only exams of one fold are compared: two fits give equal exams unequal scores."""
    ordered = pairs = variance = 0.0
    for own in (folds == fold for fold in np.unique(folds)):
        count, others = (truth & own).sum(), (~truth & own).sum()
        ranks = rankdata(scores[own])
        ordered += ranks[truth[own]].sum() - count * (count + 1) / 2
        pairs += count * others
        variance += count * others * ranks.var() / max(1, own.sum() - 1)
    if not variance:
        return 0.5, 1.0
    return float(ordered / pairs), float(norm.sf((ordered - pairs / 2) / variance**0.5))


def _evidence(kinds: Sequence[tuple[str, ...]], name: str, truth: np.ndarray) -> str:
    """The two kinds of exam in which the class is furthest above and below its prevalence."""
    members = defaultdict(list)
    for own, is_true in zip(kinds, truth, strict=True):
        for kind in own or [""]:
            members[kind or "not stated"].append(is_true)
    order = sorted(members, key=lambda kind: sum(members[kind]) - len(members[kind]) * truth.mean())
    most, least = (f"{sum(members[kind])} of {len(members[kind])} with {kind}" for kind in (order[-1], order[0]))
    return f"{name} in {most}, and in {least}"
