"""The MONAI Deploy application: read a study -> classify it -> write its report.

It reads with mskmri's own reader, because the SDK's volume operator swaps the spacings of non-square pixels, mixes
echoes and accepts missing slices.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Operator, OperatorSpec, RuntimeEnv

from mskmri.datasets.layouts import list_unlabelled
from mskmri.datasets.prepared import PreparedExam, Refusal, prepare_each_side
from mskmri.datasets.records import Record
from mskmri.errors import UserError, user_error_behind
from mskmri.files import digest
from mskmri.inference.predict import Prediction, Predictor
from mskmri.interface import load
from mskmri.io.dicom.files import read_header
from mskmri.io.walk import opened
from mskmri.reports.dicom.captures import heatmap_series
from mskmri.reports.dicom.report import structured_report
from mskmri.reports.dicom.sources import Sources, model_key
from mskmri.reports.table import PredictionWriter


def _headers_of(exam: PreparedExam | Refusal) -> dict[Path, Any]:
    infos = [exam.info, *exam.info.others] if isinstance(exam, PreparedExam) else []
    return {path: read_header(path) for path in {path for info in infos for path, _ in info.sources}}


class StudyReader(Operator):
    def __init__(self, fragment: Any, records: Sequence[Record], predictor: Predictor) -> None:
        self.records, self.preprocessing = iter(records), predictor.preprocessing
        super().__init__(fragment, CountCondition(fragment, len(records)), name="reader")

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("study")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        record = next(self.records)
        try:
            with opened(record.image) as path:  # a zip's headers are needed for the report, after its pixels
                exams = prepare_each_side(self.preprocessing, replace(record, image=path))
                sides = [(exam, _headers_of(exam)) for exam in exams]
        except Exception as error:  # zipfile and pydicom have their own kinds, and one study must not stop the rest
            sides = [(Refusal.of(record, error), {})]
        op_output.emit(sides, "study")


class Classifier(Operator):
    def __init__(self, fragment: Any, predictor: Predictor, explain: bool) -> None:
        self.predict = partial(predictor.with_input, explain=explain)
        super().__init__(fragment, name="classifier")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("study")
        spec.output("result")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        results = []
        for exam, headers in op_input.receive("study"):
            try:
                prediction, scored = self.predict(exam)
                sources = Sources(scored.info, headers.__getitem__) if isinstance(scored, PreparedExam) else None
                results.append((prediction, sources))
            except UserError as error:
                results.append((Prediction(exam.record).refused(error), None))
        op_output.emit(results, "result")


class ReportWriter(Operator):
    def __init__(self, fragment: Any, predictor: Predictor, table: PredictionWriter) -> None:
        self.model, self.table = predictor.model, table
        super().__init__(fragment, name="writer")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("result")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        for prediction, sources in op_input.receive("result"):
            record = prediction.record
            stem = f"{record.stem}-{digest(record.exam, prediction.identity.study_uid, model_key(self.model))[:8]}"
            results = self.table.folder
            if any((results.path / f"{stem}-{kind}").exists() for kind in ("heatmap", "report.dcm")):
                results.remove(f"{stem}-heatmap/*", f"{stem}-report.dcm")  # this model's, from an earlier run
            if prediction.answers:
                try:
                    self._write(prediction, sources, stem)
                except (ValueError, OSError) as error:
                    reason = Refusal.of(record, user_error_behind(error) or error).reason
                    prediction.refused(f"its report cannot be written ({reason})")
            self.table.add(prediction)

    def _write(self, prediction: Prediction, sources: Sources, stem: str) -> None:
        files: dict[str, Any] = {}
        for answer in prediction.answers.values():
            for number, explanation in enumerate(answer.explanations, 1):
                is_alone = len(self.model.findings) == len(answer.explanations) == 1
                folder = f"{stem}-heatmap" if is_alone else f"{stem}-heatmap/{answer.finding.stem}-{number}"
                answer.heatmaps.append(folder)
                images = heatmap_series(explanation, answer, self.model, sources)
                files |= {f"{folder}/{image.InstanceNumber:04d}.dcm": image for image in images}
        files[f"{stem}-report.dcm"] = structured_report(prediction, self.model, sources)
        for name, dataset in files.items():
            with self.table.folder.writing(name) as scratch:
                dataset.save_as(scratch, enforce_file_format=True)


class ExamClassification(Application):
    def __init__(self, records: Sequence[Record], predictor: Predictor, table: PredictionWriter, explain: bool) -> None:
        self._parts = records, predictor, table, explain
        super().__init__(["mskmri"])

    def compose(self) -> None:
        records, predictor, table, explain = self._parts
        classifier = Classifier(self, predictor, explain)
        self.add_flow(StudyReader(self, records, predictor), classifier)
        self.add_flow(classifier, ReportWriter(self, predictor, table))


def run_application(
    model: Path | None,
    studies: Path | None,
    output: Path | None,
    *,
    series: str | None = None,
    explain: bool = False,
    accept: Sequence[str] = (),
) -> None:
    """A path that is None comes from the environment, as in a MONAI Application Package."""
    defaults = RuntimeEnv()
    model, studies = Path(model or defaults.model), Path(studies or defaults.input)
    for flag, path in (("-m", model), ("-i", studies)):
        if not path.exists():
            raise UserError(f"{path}: no such file or folder. Check {flag}.")
    inside = [] if (model / "configs").exists() else list(model.glob("*/configs"))  # a package has a folder per model
    predictor = load(inside[0].parent if len(inside) == 1 else model, accept=accept or None).predictor
    series = series or predictor.settings.series
    records = list_unlabelled(studies, (), plane=predictor.model.plane, series=series).checked().records
    table = PredictionWriter(Path(output or defaults.output), predictor.model, len(records), heatmaps=explain)
    ExamClassification(records, predictor, table, explain).run()
    table.finish()
    table.raise_if_refused()
    if table.rows < len(records):
        raise UserError(f"the application stopped after {table.rows} of {len(records)} studies.")
