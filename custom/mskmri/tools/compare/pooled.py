"""A cross-validation's folds as one evaluation: pooled predictions, each fold's figures, and doubtful labels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logit

from mskmri.datasets.cache import Entry
from mskmri.inference.predict import Answer, Prediction, Predictor
from mskmri.interface import load
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder
from mskmri.reports.analysis import Analysis, Scored, flat, outcomes_of
from mskmri.reports.metrics import summarise
from mskmri.reports.results import EvaluationWriter
from mskmri.reports.table import read_probabilities, row_of

FILES = ("predictions.csv", "folds.csv", "doubtful_labels.csv")


def predictions_of(folder: Path, entries: Sequence[Entry]) -> list[Prediction]:
    """What the bundle in `folder` gave for these exams, under their names in the user's table."""
    model, predictions = Model.in_bundle(folder), []
    for entry, probabilities in zip(entries, read_probabilities(folder / "eval", model), strict=True):
        pairs = enumerate(zip(model.findings, probabilities, strict=True))
        answers = {own.name: Answer(own, p, entry.record.label_of(i)) for i, (own, p) in pairs}
        facts = entry.facts
        predictions.append(Prediction(entry.record, answers, facts.notes, identity=facts.identity, facts=facts))
    return predictions


class PooledWriter(EvaluationWriter):
    """Writes what an evaluation does, and `FILES`.

    Args:
        folds: each fold's trained bundle, and its predictions for the exams that it was kept from.
    """

    def __init__(
        self, folder: OutputFolder, folds: dict[Path, list[Prediction]], analysis: Analysis, report: bool
    ) -> None:
        self.bundles = list(folds)
        self.fold_of = {id(p.record): number for number, own in enumerate(folds.values(), 1) for p in own}
        self._open = lru_cache(maxsize=1)(lambda fold: load(self.bundles[fold - 1], accept="all").predictor)
        super().__init__(folder, Model.in_bundle(self.bundles[0]), analysis, self._predictor_of if report else None)
        self._folds, self._doubts = list[dict[str, Any]](), list[dict[str, Any]]()
        pooled = (prediction for own in folds.values() for prediction in own)
        for prediction in sorted(pooled, key=lambda own: (own.record.row or 0, own.record.exam)):
            self.add(prediction)

    def _predictor_of(self, prediction: Prediction) -> Predictor:
        return self._open(self.fold_of[id(prediction.record)])

    def about(self, number: int, scored: Scored) -> dict[str, Any]:
        """Also collects this finding's rows for `folds.csv` and `doubtful_labels.csv`."""
        finding, folds = self.model.findings[number], []
        for fold in range(1, len(self.bundles) + 1):
            own = [pair for pair in scored if self.fold_of[id(pair[0].record)] == fold]
            trained = own[0][1].finding
            folds.append({"fold": fold, "proven": trained.is_proven, "threshold": trained.decision.threshold})
            folds[-1] |= summarise(outcomes_of(own, finding.classes))
        self._folds += [{"finding": finding.name} | flat(fold) for fold in folds]
        doubts = self._doubts_of(scored)
        self._doubts += [
            self._row(scored[i][0], scored[i][1], rank, doubts[i]) for rank, i in enumerate(np.argsort(-doubts), 1)
        ]
        about = {"decision": "by each fold's own threshold", "threshold": None, "no_anatomy_auc_in_training": None}
        return about | {
            "model": self.model.description.title,
            "proven": all(f["proven"] for f in folds),
            "folds": folds,
        }

    def most_doubtful(self, scored: Scored) -> Scored:
        return [scored[i] for i in np.argsort(-self._doubts_of(scored))]

    def _doubts_of(self, scored: Scored) -> np.ndarray:
        """0 for an exam that scores as its fold's others with that label do, and 1 for one that scores as the rest.

        Probabilities would not do: each fold is calibrated on a few exams, whose labels are just as doubtful.
        """
        folds, labels = np.array([(self.fold_of[id(p.record)], answer.label) for p, answer in scored]).T
        odds = logit(np.clip([answer.probabilities for _, answer in scored], 1e-8, 1 - 1e-8))
        doubts = np.zeros(len(scored))
        for fold, label in set(zip(folds, labels, strict=True)):
            own, rest = (odds[(folds == fold) & side, label] for side in (labels == label, labels != label))
            gap = max(own.mean() - rest.mean(), odds[folds == fold, label].std(), 1e-6)
            doubts[(folds == fold) & (labels == label)] = (own.mean() - own) / gap
        return doubts

    def _row(self, prediction: Prediction, answer: Answer, rank: int, doubt: float) -> dict[str, Any]:
        record, finding = prediction.record, answer.finding
        assert answer.label is not None
        return {
            "exam": record.exam,
            "row": record.row,
            "finding": finding.name,
            "rank": rank,
            "label": finding.classes[answer.label],
            "prediction": answer.prediction,
            "probability_of_label": float(answer.probabilities[answer.label]),
            "doubt": round(float(doubt), 4),
            "fold": self.fold_of[id(record)],
        }

    def finish(self) -> None:
        super().finish()
        rows = [(row_of(p, self.model), self.fold_of[id(p.record)]) for p in self.predictions]
        rows_with_folds = [
            {("table_fold" if k == "fold" else k): v for k, v in row.items()} | {"fold": fold} for row, fold in rows
        ]
        doubts = sorted(self._doubts, key=lambda row: -row["doubt"])
        for name, own in zip(FILES, (rows_with_folds, self._folds, doubts), strict=True):
            self.folder.write_table(name, own)
