"""`mskmri.load(...).predict(...)`: a bundle's inference.json, from Python. Deploy and Label come this way too."""

from __future__ import annotations

import html
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mskmri.config.workflows import open_workflow
from mskmri.datasets.folders import exams_in
from mskmri.datasets.prepared import PreparedExam, Refusal, prepare_each_side
from mskmri.datasets.records import Record
from mskmri.errors import UserError, user_error_behind
from mskmri.files import shipped
from mskmri.inference.predict import Answer, Prediction, Predictor
from mskmri.inference.runtime import bundle_and_file
from mskmri.io.geometry import check_side
from mskmri.model.trained import Model
from mskmri.reports import pages
from mskmri.reports.grid import on_own_grid
from mskmri.reports.table import row_of


@dataclass(repr=False)
class Result:
    """One exam's answer. A notebook shows it with the slices that the network saw."""

    model: Model
    exam: PreparedExam | Refusal
    details: Prediction
    finding: str | None = None
    row: dict[str, Any] = field(init=False)  # of predictions.csv

    def __post_init__(self) -> None:
        self.row = row_of(self.details, self.model)

    @property
    def is_refused(self) -> bool:
        return not self.details.answers

    @property
    def notes(self) -> list[str]:
        """Or the reason for a refusal."""
        return self.details.notes

    def _answer(self, finding: str | None = None) -> Answer:
        if self.is_refused:
            raise UserError(f"{self.row['exam']} was refused: {self.details.message}")
        if finding is None and len(self.model.findings) > 1:
            raise UserError(f"the model has several findings ({self.model.subject}). Pick one, as in result['name'].")
        if (name := finding or self.model.finding.name) not in self.details.answers:
            raise UserError(f"there is no answer for {name}, only for {', '.join(self.details.answers)}.")
        return self.details.answers[name]

    def __getitem__(self, finding: str) -> Result:
        """The result for one of several findings."""
        self._answer(finding)
        return replace(self, finding=finding)

    @property
    def prediction(self) -> str:
        return self._answer(self.finding).prediction

    @property
    def probabilities(self) -> dict[str, float]:
        answer = self._answer(self.finding)
        return dict(zip(answer.finding.classes, answer.probabilities.tolist(), strict=True))

    @property
    def heatmaps(self) -> dict[str, np.ndarray]:
        """By series. Each is in [0, 1], on the grid that `read_exam` gives."""
        if not (explanations := self._answer(self.finding).explanations):
            raise UserError("there is no heatmap. Call predict with explain=True.")
        return {own.exam.facts.series: on_own_grid(own) for own in explanations}

    @property
    def heatmap(self) -> np.ndarray:
        if len(heatmaps := self.heatmaps) > 1:
            raise UserError("several series were read. Use heatmaps, which has one for each.")
        return next(iter(heatmaps.values()))

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{key}={value!r}' for key, value in self.row.items() if value not in ('', None))})"

    def _repr_html_(self) -> str | None:
        if self.is_refused or isinstance(self.exam, Refusal):
            return None
        answers = [self._answer(self.finding)] if self.finding else self.details.answers.values()
        cases = [case for answer in answers for case in pages.viewer_cases(self.details, answer, self.exam)]
        page = html.escape(pages.render("exam.html", model=self.model, cases=cases))
        return f'<iframe srcdoc="{page}" sandbox="allow-scripts" width="700" height="1020" style="border: 0"></iframe>'


class LoadedModel:
    """A trained model that is ready to answer."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.model = predictor.require_ready(), predictor.model

    def predict(
        self,
        path: str | os.PathLike,
        *,
        series: str | int | None = None,
        side: str | None = None,
        explain: bool = False,
    ) -> Result:
        """One exam, in any form that inference takes. If it is refused, so is the result."""
        records = self._records(path, series, side)
        results = self.score(records[0], explain) if len(records) == 1 else []
        if len(results) == 1:
            return results[0]
        raise UserError(f"{path} holds several exams, or both sides. Call predict_all, or give one exam and its side.")

    def predict_all(
        self, path: str | os.PathLike, *, series: str | int | None = None, explain: bool = False
    ) -> list[Result]:
        """Every exam at or under `path`."""
        return [result for record in self._records(path, series, None) for result in self.score(record, explain)]

    def score(self, record: Record, explain: bool = False) -> list[Result]:
        """One result, or one for each side."""
        exams = prepare_each_side(self.predictor.preprocessing, record)
        scored = [self.predictor.with_input(exam, explain) for exam in exams]
        return [Result(self.model, exam, prediction) for prediction, exam in scored]

    def _records(self, path: str | os.PathLike, series: str | int | None, side: str | None) -> list[Record]:
        if not isinstance(path, str | os.PathLike):
            raise UserError("give the exam's path, not its pixels: the model reads and prepares an exam itself.")
        name = self.predictor.settings.series if series is None else str(series)
        records = exams_in(Path(path), self.model.plane, self.model.description.reads_whole_study)
        return [replace(record, series=name, side=check_side(side)) for record in records]

    def __repr__(self) -> str:
        return f"<{self.model.version}: {self.model.subject}>"


def load(path: str | os.PathLike, **settings: Any) -> LoadedModel:
    """Open a trained bundle, or an exported `.ts` or `.onnx` file.

    Args:
        settings: those of inference.json, such as `accept="contrast"` or `device="cpu"`.
    """
    bundle, file = bundle_and_file(Path(path))
    settings = {key: value for key, value in {"model": file, **settings}.items() if value is not None}
    if bundle is None or not (bundle / "configs/inference.json").exists():  # the file carries all that differs
        bundle, settings = shipped("bundles") / "knee_acl_tslice", settings | {"trained#bundle": bundle or ""}
    try:
        workflow = open_workflow(bundle, "inference", logging_file=False, **settings)
        return LoadedModel(workflow.parser.get_parsed_content("predictor"))
    except RuntimeError as error:  # MONAI wraps whatever a component raises
        raise user_error_behind(error) or error from None
