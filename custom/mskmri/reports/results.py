"""What evaluation writes after the last exam: `metrics.json`, the figures and `report.html`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mskmri.console import aligned, log
from mskmri.datasets.layouts import Listing
from mskmri.datasets.prepared import PreparedExam, prepare
from mskmri.datasets.sheets import column_key
from mskmri.datasets.splits import linked_groups
from mskmri.errors import UserError
from mskmri.files import write_json
from mskmri.inference.predict import Prediction, Predictor
from mskmri.outputs import OutputFolder
from mskmri.reports import figures, pages
from mskmri.reports.metrics import Outcomes, summarise, with_interval

MAX_GROUPS = 50
_ERRORS_LISTED = 20
_ERRORS_VIEWED = 8
_VIEWING_SECONDS = 12  # no further error is explained after this, so that a slow CPU does not hold up the report


def outcomes_of(predictions: Sequence[Prediction], classes: Sequence[str]) -> Outcomes:
    records = [prediction.record for prediction in predictions]
    patients = linked_groups([r.group for r in records], [p.fingerprint or p.record.exam for p in predictions])
    columns = [r.label for r in records], [p.predicted for p in predictions], [p.probabilities for p in predictions]
    return Outcomes(classes, *map(np.array, (*columns, patients)))


class EvaluationWriter:
    """Refused exams count in no metric, and every output says how many there were."""

    def __init__(self, predictor: Predictor, exams: Listing) -> None:
        self.predictor, self.model, self.exams = predictor, predictor.model, exams
        self.group_by, self.report = predictor.settings.group_by, predictor.settings.report
        self.folder = OutputFolder(str(predictor.settings.output_dir))
        self.folder.require_free("metrics.json", *(("report.html", *figures.FILES) if self.report else ()))
        self.predictions: list[Prediction] = []
        for column in self.group_by:
            known = {key for record in exams.records for key in record.columns}
            if column_key(column) not in known:
                raise UserError(f"--group_by names {column}, but the table's columns are: {', '.join(sorted(known))}.")
            if len({record.columns.get(column_key(column)) for record in exams.records}) > MAX_GROUPS:
                raise UserError(f"the column {column} has more than {MAX_GROUPS} values. Group by one with fewer.")

    def add(self, prediction: Prediction) -> None:
        if not self.predictions:  # these would not match the predictions that are being written
            self.folder.remove("metrics.json", "report.html", *figures.FILES)
        self.predictions.append(replace(prediction, explanation=None))

    def finish(self) -> None:
        model = self.model
        scored = [prediction for prediction in self.predictions if prediction.probabilities is not None]
        causes = Counter(cause for prediction in self.predictions for cause in prediction.causes)
        summary: dict[str, Any] = {
            "model": model.version,
            "finding": model.finding.name,
            "proven": model.finding.is_proven,
            "split": self.exams.split,
            "classes": model.classes,
            "decision": model.decision.describe(model.classes),
            "threshold": model.decision.threshold,
            "n_refused": len(self.predictions) - len(scored),
            "refused": dict(causes.most_common()),
            "n_seen_in_training": self._seen(scored),
        }
        if not scored:
            self._write_metrics(summary | {"n_exams": 0})
            return
        outcomes = outcomes_of(scored, model.classes)
        summary |= summarise(outcomes)
        for column in self.group_by:
            values = np.array([p.record.columns.get(column_key(column)) or "(empty)" for p in scored])
            groups = {str(value): summarise(outcomes[values == value]) for value in np.unique(values)}
            summary.setdefault("groups", {})[column] = groups
        self._write_metrics(summary)
        if self.report:
            self._write_report(summary, outcomes, scored)

        names = ("auc", "accuracy", "sensitivity", "specificity", "f1_macro", "kappa_quadratic")
        rows = [[name, with_interval(summary, name).ljust(22)] for name in names if name in summary]
        seen = f", {count} of them seen in training" if (count := summary["n_seen_in_training"]) else ""
        log.info(f"{len(scored)} exams ({self.exams.split}){seen}, with 95% intervals:\n{aligned(rows)}")
        if causes:
            why = ", ".join(f"{cause} {count}" for cause, count in causes.most_common())
            log.info(f"Refused, and in no figure: {summary['n_refused']} exams ({why}).")
        name = "report.html" if self.report else "metrics.json"
        log.info(f"{'Report' if self.report else 'Metrics'}: {self.folder.path / name}")

    def _write_metrics(self, summary: dict[str, Any]) -> None:
        with self.folder.writing("metrics.json") as path:
            write_json(path, summary)

    def _seen(self, scored: Sequence[Prediction]) -> int:
        fingerprints = self.model.seen("train", "val")
        return sum(prediction.fingerprint in fingerprints for prediction in scored)

    def _write_report(self, summary: dict[str, Any], outcomes: Outcomes, scored: Sequence[Prediction]) -> None:
        drawn = figures.draw_all(self.folder, outcomes, summary, self.model.description.training)
        truths = outcomes.probabilities[np.arange(len(scored)), outcomes.labels]
        worst_first = [scored[i] for i in np.argsort(truths, kind="stable")]
        errors = [prediction for prediction in worst_first if prediction.predicted != prediction.record.label]
        pages.write_page(
            self.folder,
            "report.html",
            "report.html",
            model=self.model,
            summary=summary,
            figures={title: pages.data_uri(path.read_bytes()) for title, path in drawn.items()},
            error_count=len(errors),
            errors=errors[:_ERRORS_LISTED],
            cases=list(self._cases(errors[:_ERRORS_VIEWED] or worst_first[:1])),
            refused=[prediction for prediction in self.predictions if prediction.probabilities is None],
            synthetic=any("synthetic" in prediction.record.columns for prediction in scored),
        )

    def _cases(self, errors: Sequence[Prediction]) -> Iterator[dict]:
        began, size, preprocessing = time.monotonic(), 0, self.predictor.preprocessing
        for prediction in errors:
            if isinstance(exam := prepare(preprocessing, prediction.record), PreparedExam):
                explanation = None
                with suppress(UserError):  # an exported file alone, or a backbone that has no maps
                    explanation = self.predictor.explainer(exam, prediction.predicted)[1]
                case = pages.viewer_case(prediction, self.model.classes, exam, explanation)
                if (size := size + case["bytes"]) > pages.VIEWER_BYTES:
                    return
                yield case
            if time.monotonic() - began > _VIEWING_SECONDS:
                return
