"""What `--explain` writes for each exam: a NIfTI map, a PNG overlay, its slices' relevance, and a viewer."""

from __future__ import annotations

import os

from mskmri.console import log
from mskmri.files import digest, write_csv
from mskmri.inference.explain.explainer import Explanation
from mskmri.inference.predict import Prediction
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder
from mskmri.reports import pages
from mskmri.reports.grid import write_nifti


class HeatmapWriter:
    """It comes before `PredictionWriter`, whose rows name its files.

    Args:
        index: also write `report.html`, with the first exams' viewers and a link to every exam's.
    """

    def __init__(self, output_dir: str | os.PathLike, model: Model, index: bool = True) -> None:
        self.folder, self.model, self.index = OutputFolder(output_dir), model, index
        self._rows: list[tuple[Prediction, str]] = []
        self._cases: list[dict] = []
        if index:
            self.folder.require_free("report.html")

    def add(self, prediction: Prediction) -> None:
        record, cases, strongest = prediction.record, [], []
        stem = f"heatmaps/{record.stem}-{digest(record.exam, record.series)[:8]}"
        for answer in prediction.answers.values():
            own = f"{stem}-{answer.finding.stem}" if len(self.model.findings) > 1 else stem
            for number, explanation in enumerate(answer.explanations, 1):
                name = f"{own}-{number}" if self.model.description.reads_whole_study else own
                answer.heatmaps.append(self._write(name, explanation))
            each = pages.viewer_cases(prediction, answer, answer.explanations[0].exam)
            cases += each
            strongest.append(each[answer.strongest])
        if cases:
            pages.write_page(self.folder, f"{stem}.html", "exam.html", model=self.model, cases=cases)
        self._rows.append((prediction.without_maps(), f"{stem}.html" if cases else ""))
        shown = self._cases + strongest
        if len(shown) <= pages.MAX_VIEWERS and sum(case["bytes"] for case in shown) <= pages.VIEWER_BYTES:
            self._cases = shown

    def _write(self, stem: str, explanation: Explanation) -> str:
        with self.folder.writing(f"{stem}.nii.gz") as path:
            write_nifti(path, explanation)
        grey, heat = (pages.tiled(pages.to_bytes(stack)) for stack in (explanation.slices, explanation.maps))
        with self.folder.writing(f"{stem}.png") as path:
            pages.overlay(grey, heat).save(path, compress_level=1)
        columns = {"slice": range(1, len(explanation.maps) + 1), "relevance": explanation.relevance.round(6).tolist()}
        columns |= {} if explanation.curve is None else {"t_weight": explanation.curve.astype(float).round(6).tolist()}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        with self.folder.writing(f"{stem}.csv") as path:
            write_csv(path, list(columns), rows)
        return f"{stem}.nii.gz"

    def finish(self) -> None:
        if self.index:
            values = {"model": self.model, "cases": self._cases, "rows": self._rows}
            pages.write_page(self.folder, "report.html", "predictions.html", **values)
            log.info(f"Heatmaps: {self.folder.path / 'report.html'}")
