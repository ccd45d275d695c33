"""What evaluate.json and inference.json run: list the exams, score each, and write the results."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from monai.data import MetaTensor
from monai.engines import IterationEvents, SupervisedEvaluator

from mskmri import distributed
from mskmri.config.settings import EVALUATE
from mskmri.console import log, some
from mskmri.datasets.findings import with_map
from mskmri.datasets.layouts import list_unlabelled
from mskmri.datasets.loading import exam_loader
from mskmri.datasets.prepared import ExamDataset
from mskmri.datasets.records import Listing
from mskmri.inference.predict import Prediction, Predictor
from mskmri.inference.selection import list_for_evaluation
from mskmri.outputs import OutputFolder
from mskmri.reports.analysis import Analysis
from mskmri.reports.heatmaps import HeatmapWriter
from mskmri.reports.table import PredictionWriter


class ScoringJob:
    """The evaluator sees only the exams that were scored, so that any MONAI metric or handler can follow it."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self.model, self.settings = predictor, predictor.model, predictor.settings
        self._writers: list[Any] = []

    @cached_property
    def exams(self) -> Listing:
        settings = self.settings
        if settings.workflow is EVALUATE:
            return list_for_evaluation(
                self.model, settings.dataset_dir, settings.labels, settings.split, settings.cache_dir, **settings.table
            )
        layout: dict[str, Any] = settings.table | {"labels": settings.labels, "plane": self.model.plane}
        layout |= {"cache_dir": settings.cache_dir, "whole_study": self.model.description.reads_whole_study}
        del layout["test_on"]
        return list_unlabelled(settings.dataset_dir, self.model.label_columns, **layout)

    @property
    def dataset(self) -> ExamDataset:
        return ExamDataset(self.exams.records, self.predictor.preprocessing)

    def start(self) -> None:
        self.predictor.require_ready()
        if self.exams.unlisted:
            log.info(f"Note: {len(self.exams.unlisted)} studies have no row in the table: {some(self.exams.unlisted)}.")
        settings, folder, total = self.settings, str(self.settings.output_dir), len(self.exams.checked().records)
        if distributed.rank() > 0:
            return
        self._writers = []
        if settings.explain:
            self._writers.append(HeatmapWriter(folder, self.model, index=settings.workflow is not EVALUATE))
        self._writers.append(table := PredictionWriter(folder, self.model, total, heatmaps=settings.explain))
        if settings.workflow is EVALUATE:
            self._writers.append(self._evaluation())
        self._table = table

    def _evaluation(self) -> Any:
        from mskmri.reports.results import EvaluationWriter  # Matplotlib takes a while to import

        settings = self.settings
        findings = with_map(self.model.label_columns, settings.label_map or self.model.dataset.get("label_map"))
        analysis = Analysis(self.exams, findings, settings.group_by, settings.readers)
        predictor_of = (lambda _: self.predictor) if settings.report else None
        return EvaluationWriter(OutputFolder(str(settings.output_dir)), self.model, analysis, predictor_of)

    def scored(self, dataset: ExamDataset) -> Iterator[list[dict[str, Any]]]:
        """The evaluator's batches. Under `torchrun`, the first process writes every process's predictions."""
        for exams in exam_loader(dataset, device=self.settings.device, num_workers=self.settings.num_workers):
            own = [self.predictor(exam, explain=self.settings.explain) for exam in exams]
            for prediction in (prediction for share in distributed.gather(own) for prediction in share):
                for writer in self._writers:
                    writer.add(prediction)
            if outputs := [_output(p, exam.image) for p, exam in zip(own, exams, strict=True) if not p.causes]:
                yield outputs

    @staticmethod
    def pass_on(engine: SupervisedEvaluator, outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The evaluator's `iteration_update`."""
        engine.state.output = [dict(output) for output in outputs]
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    def finish(self) -> None:
        for writer in self._writers:
            writer.finish()
        if self._writers:
            self._table.raise_if_refused()


def _output(prediction: Prediction, image: torch.Tensor) -> dict[str, Any]:
    meta, answers = {"filename_or_obj": prediction.record.exam}, prediction.answers.values()
    output = {"image": MetaTensor(image, meta=meta), "image_meta_dict": meta}
    output["pred"] = torch.cat([torch.tensor(answer.probabilities) for answer in answers])
    if prediction.record.is_labelled:
        output["label"] = torch.tensor([-1 if own.label is None else own.label for own in answers]).squeeze(0)
    return output
