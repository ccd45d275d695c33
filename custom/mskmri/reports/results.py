"""What an evaluation writes after the last exam: `metrics.json`, the tables, the figures and `report.html`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mskmri.console import aligned, log
from mskmri.datasets.prepared import PreparedExam, prepare
from mskmri.errors import UserError
from mskmri.files import write_json
from mskmri.inference.predict import Prediction, Predictor
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder
from mskmri.reports import figures, pages
from mskmri.reports.analysis import Analysis, Scored, outcomes_of, tables_of
from mskmri.reports.metrics import Outcomes, with_interval

_ERRORS_LISTED = 20
_ERRORS_VIEWED = 8
_VIEWING_SECONDS = 12  # no further error is explained after this, so that a slow CPU does not hold up the report
_HEADLINE = ("auc", "accuracy", "sensitivity", "specificity", "ppv", "npv", "f1_macro", "kappa_quadratic")


class EvaluationWriter:
    """Refused exams count in no metric, and every output says how many there were.

    Args:
        predictor_of: gives the predictor that made a prediction, to explain it in the report. None writes no report.
    """

    def __init__(
        self,
        folder: OutputFolder,
        model: Model,
        analysis: Analysis,
        predictor_of: Callable[[Prediction], Predictor] | None,
    ) -> None:
        self.folder, self.model, self.analysis, self.predictor_of = folder, model, analysis, predictor_of
        self.folder.require_free("metrics.json", *(("report.html", *figures.FILES) if predictor_of else ()))
        self.predictions: list[Prediction] = []

    def add(self, prediction: Prediction) -> None:
        if not self.predictions:  # these would not match the predictions that are being written
            self.folder.remove("metrics.json", "report.html", "tables/*", *figures.FILES)
        self.predictions.append(prediction.without_maps())

    def finish(self) -> None:
        findings = self.model.findings
        each = {finding.name: self._evaluate(number) for number, finding in enumerate(findings)}
        summary = each[findings[0].name] if len(findings) == 1 else self._together(each)
        with self.folder.writing("metrics.json") as path:
            write_json(path, summary)
        if not summary["n_exams"]:
            return
        seen = f", {count} of them seen in training" if (count := summary["n_seen_in_training"]) else ""
        log.info(f"{summary['n_exams']} exams ({summary['split']}){seen}, with 95% intervals:")
        log.info(aligned([[name, figure.ljust(48)] for name, figure in _headline(summary, each)]))
        if why := ", ".join(f"{cause} {count}" for cause, count in summary["refused"].items()):
            log.info(f"Refused, and in no figure: {summary['n_refused']} exams ({why}).")
        title, name = ("Report", "report.html") if self.predictor_of else ("Metrics", "metrics.json")
        log.info(f"{title}: {self.folder.path / name}")

    def about(self, number: int, scored: Scored) -> dict[str, Any]:
        """What the summary says of the model that gave these answers for the finding with this number."""
        finding = self.model.findings[number]
        about = {"proven": finding.is_proven, "decision": finding.rule, "threshold": finding.decision.threshold}
        return about | {"no_anatomy_auc_in_training": finding.validation.no_anatomy_auc}

    def most_doubtful(self, scored: Scored) -> Scored:
        """Those whose label the model finds least probable come first."""
        return sorted(scored, key=lambda pair: pair[1].probabilities[pair[1].label])

    def _counts(self, scored: Sequence[Prediction]) -> dict[str, Any]:
        causes = Counter(cause for prediction in self.predictions for cause in prediction.causes)
        return {
            "model": self.model.version,
            "split": self.analysis.exams.split,
            "test_on": self.analysis.exams.test_on or None,
            "n_exams": len(scored),
            "n_refused": sum(not prediction.answers for prediction in self.predictions),
            "refused": dict(causes.most_common()),
            "n_seen_in_training": sum(prediction.was_seen for prediction in scored),
        }

    @property
    def _is_synthetic(self) -> bool:
        return any("synthetic" in prediction.record.columns for prediction in self.predictions)

    def _together(self, each: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """The mean AUC is of the findings that have one."""
        aucs = [own["auc"] for own in each.values() if own.get("auc") is not None]
        summary = self._counts([prediction for prediction in self.predictions if prediction.answers])
        summary |= {"auc": float(np.mean(aucs)) if aucs else None, "n_findings_in_auc": len(aucs), "findings": each}
        if self.predictor_of:
            values = {"model": self.model, "summary": summary, "synthetic": self._is_synthetic}
            pages.write_page(self.folder, "report.html", "findings.html", **values)
        return summary

    def _evaluate(self, number: int) -> dict[str, Any]:
        findings = self.model.findings
        finding = findings[number]
        answered = [(p, p.answers[finding.name]) for p in self.predictions if finding.name in p.answers]
        scored = [(prediction, answer) for prediction, answer in answered if answer.label is not None]
        summary = self._counts([prediction for prediction, _ in scored])
        summary |= {"finding": finding.name, "classes": finding.classes} | self.about(number, scored)
        summary["flow"] = self.analysis.flow(self.predictions, len(scored))
        if not scored:
            return summary
        if soft := sum(prediction.record.labels[number] != answer.label for prediction, answer in scored):
            summary["n_soft_labels"] = soft
        outcomes = outcomes_of(scored, finding.classes)
        summary |= self.analysis.summary(number, scored, outcomes)
        folder = OutputFolder(self.folder.path / finding.stem) if len(findings) > 1 else self.folder
        folder.remove("report.html", "tables/*", *figures.FILES)
        for name, rows in tables_of(summary).items():
            folder.write_table(f"tables/{name}.csv", rows)
        if self.predictor_of:
            self._write_report(folder, summary, outcomes, scored)
        return summary

    def _write_report(self, folder: OutputFolder, summary: dict[str, Any], outcomes: Outcomes, scored: Scored) -> None:
        training = None if "folds" in summary else self.model.description.training
        drawn = figures.draw_all(folder, outcomes, summary, training, len(self.model.findings))
        ordered = self.most_doubtful(scored)
        errors = [pair for pair in ordered if pair[1].predicted != pair[1].label]
        pages.write_page(
            folder,
            "report.html",
            "report.html",
            model=self.model,
            summary=summary,
            figures={title: pages.data_uri(path.read_bytes()) for title, path in drawn.items()},
            error_count=len(errors),
            errors=errors[:_ERRORS_LISTED],
            cases=list(self._cases(errors[:_ERRORS_VIEWED] or ordered[:1])),
            refused=[prediction for prediction in self.predictions if not prediction.answers],
            synthetic=self._is_synthetic,
        )

    def _cases(self, errors: Scored) -> Iterator[dict]:
        """Each on the series with the most evidence."""
        assert self.predictor_of is not None
        began, size = time.monotonic(), 0
        for prediction, answer in errors:
            predictor = self.predictor_of(prediction)
            if isinstance(exam := prepare(predictor.preprocessing, prediction.record), PreparedExam):
                with suppress(UserError):  # an exported file alone, or a backbone that has no maps
                    explained = predictor(exam, explain=[answer.finding.name]).answers.get(answer.finding.name, answer)
                    if explained.explanations:
                        answer = replace(answer, explanations=[explained.explanations[explained.strongest]])
                case = pages.viewer_cases(prediction, answer, exam)[0]
                if (size := size + case["bytes"]) > pages.VIEWER_BYTES:
                    return
                yield case
            if time.monotonic() - began > _VIEWING_SECONDS / len(self.model.findings):
                return


def _headline(summary: dict[str, Any], each: dict[str, dict[str, Any]]) -> list[tuple[str, str]]:
    def auc(own: dict[str, Any]) -> str:
        if not own["n_exams"]:
            return "no label in the table"
        return with_interval(own, "auc") + (f", no anatomy {own['no_anatomy']['auc']:.3f}" if own["no_anatomy"] else "")

    if len(each) == 1:
        return [("auc", auc(summary))] + [(key, with_interval(summary, key)) for key in _HEADLINE[1:] if key in summary]
    mean = [("their mean", f"{summary['auc']:.3f}")] if summary["auc"] is not None else []
    return [(f"auc of {name}", auc(own)) for name, own in each.items()] + mean
