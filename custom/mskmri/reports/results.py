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
from mskmri.datasets.prepared import PreparedExam, prepare
from mskmri.datasets.records import Listing
from mskmri.datasets.sheets import column_key
from mskmri.datasets.splits import linked_groups
from mskmri.errors import UserError
from mskmri.files import write_json
from mskmri.inference.predict import Answer, Prediction, Predictor
from mskmri.outputs import OutputFolder
from mskmri.reports import figures, pages
from mskmri.reports.metrics import Outcomes, summarise, with_interval

MAX_GROUPS = 50
_ERRORS_LISTED = 20
_ERRORS_VIEWED = 8
_VIEWING_SECONDS = 12  # no further error is explained after this, so that a slow CPU does not hold up the report


Scored = Sequence[tuple[Prediction, Answer]]  # for one finding, with its label


def outcomes_of(scored: Scored, classes: Sequence[str]) -> Outcomes:
    patients = linked_groups([[prediction.record.group, *prediction.fingerprints] for prediction, _ in scored])
    columns = zip(*((answer.label, answer.predicted, answer.probabilities) for _, answer in scored), strict=True)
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
        self.predictions.append(prediction.without_maps())

    def finish(self) -> None:
        findings = self.model.findings
        each = {finding.name: self._evaluate(number) for number, finding in enumerate(findings)}
        summary = each[findings[0].name] if len(findings) == 1 else self._together(each)
        with self.folder.writing("metrics.json") as path:
            write_json(path, summary)
        if not summary["n_exams"]:
            return
        names = ("auc", "accuracy", "sensitivity", "specificity", "f1_macro", "kappa_quadratic")
        rows = [[name, with_interval(summary, name)] for name in names if name in summary and len(each) == 1]
        if len(each) > 1:
            rows = [[f"auc of {name}", with_interval(own, "auc")] for name, own in each.items() if own["n_exams"]]
            rows += [[f"auc of {name}", "no label in the table"] for name, own in each.items() if not own["n_exams"]]
            rows += [["their mean", f"{summary['auc']:.3f}"]] if summary["auc"] is not None else []
        rows = [[name, figure.ljust(22)] for name, figure in rows]
        seen = f", {count} of them seen in training" if (count := summary["n_seen_in_training"]) else ""
        log.info(f"{summary['n_exams']} exams ({self.exams.split}){seen}, with 95% intervals:\n{aligned(rows)}")
        if why := ", ".join(f"{cause} {count}" for cause, count in summary["refused"].items()):
            log.info(f"Refused, and in no figure: {summary['n_refused']} exams ({why}).")
        name = "report.html" if self.report else "metrics.json"
        log.info(f"{'Report' if self.report else 'Metrics'}: {self.folder.path / name}")

    def _counts(self, scored: Sequence[Prediction]) -> dict[str, Any]:
        causes = Counter(cause for prediction in self.predictions for cause in prediction.causes)
        known = self.model.seen("train", "val")
        return {
            "model": self.model.version,
            "split": self.exams.split,
            "n_exams": len(scored),
            "n_refused": sum(not prediction.answers for prediction in self.predictions),
            "refused": dict(causes.most_common()),
            "n_seen_in_training": sum(not known.isdisjoint(prediction.fingerprints) for prediction in scored),
        }

    @property
    def _is_synthetic(self) -> bool:
        return any("synthetic" in prediction.record.columns for prediction in self.predictions)

    def _together(self, each: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """The mean AUC is of the findings that have one."""
        aucs = [own["auc"] for own in each.values() if own.get("auc") is not None]
        summary = self._counts([prediction for prediction in self.predictions if prediction.answers])
        summary |= {"auc": float(np.mean(aucs)) if aucs else None, "n_findings_in_auc": len(aucs), "findings": each}
        if self.report:
            values = {"model": self.model, "summary": summary, "synthetic": self._is_synthetic}
            pages.write_page(self.folder, "report.html", "findings.html", **values)
        return summary

    def _evaluate(self, number: int) -> dict[str, Any]:
        finding = self.model.findings[number]
        answered = [(p, p.answers[finding.name]) for p in self.predictions if finding.name in p.answers]
        scored = [(prediction, answer) for prediction, answer in answered if answer.label is not None]
        summary = self._counts([prediction for prediction, _ in scored])
        summary |= {"finding": finding.name, "proven": finding.is_proven, "classes": finding.classes}
        summary |= {"decision": finding.rule, "threshold": finding.decision.threshold}
        if not scored:
            return summary
        if soft := sum(prediction.record.labels[number] != answer.label for prediction, answer in scored):
            summary["n_soft_labels"] = soft
        outcomes = outcomes_of(scored, finding.classes)
        summary |= summarise(outcomes)
        for column in self.group_by:
            values = np.array([p.record.columns.get(column_key(column)) or "(empty)" for p, _ in scored])
            groups = {str(value): summarise(outcomes[values == value]) for value in np.unique(values)}
            summary.setdefault("groups", {})[column] = groups
        if self.report:
            self._write_report(number, summary, outcomes, scored)
        return summary

    def _write_report(self, number: int, summary: dict[str, Any], outcomes: Outcomes, scored: Scored) -> None:
        findings = self.model.findings
        folder = OutputFolder(self.folder.path / findings[number].stem) if len(findings) > 1 else self.folder
        folder.remove(*figures.FILES)
        drawn = figures.draw_all(folder, outcomes, summary, self.model.description.training)
        truths = outcomes.probabilities[np.arange(len(scored)), outcomes.labels]
        worst_first = [scored[i] for i in np.argsort(truths, kind="stable")]
        errors = [(prediction, answer) for prediction, answer in worst_first if answer.predicted != answer.label]
        pages.write_page(
            folder,
            "report.html",
            "report.html",
            model=self.model,
            summary=summary,
            figures={title: pages.data_uri(path.read_bytes()) for title, path in drawn.items()},
            error_count=len(errors),
            errors=errors[:_ERRORS_LISTED],
            cases=list(self._cases(errors[:_ERRORS_VIEWED] or worst_first[:1])),
            refused=[prediction for prediction in self.predictions if not prediction.answers],
            synthetic=self._is_synthetic,
        )

    def _cases(self, errors: Scored) -> Iterator[dict]:
        """Each on the series with the most evidence."""
        began, size = time.monotonic(), 0
        for prediction, answer in errors:
            if isinstance(exam := prepare(self.predictor.preprocessing, prediction.record), PreparedExam):
                with suppress(UserError):  # an exported file alone, or a backbone that has no maps
                    explained = self.predictor(exam, explain=True).answers.get(answer.finding.name, answer)
                    strongest = sorted(explained.explanations, key=lambda own: own.maps.max())[-1:]
                    answer = replace(answer, explanations=strongest)
                case = pages.viewer_cases(prediction, answer, exam)[0]
                if (size := size + case["bytes"]) > pages.VIEWER_BYTES:
                    return
                yield case
            if time.monotonic() - began > _VIEWING_SECONDS / len(self.model.findings):
                return
