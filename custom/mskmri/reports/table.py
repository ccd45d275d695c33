"""`predictions.csv`, written a row at a time, so that an interrupted batch keeps what it finished."""

from __future__ import annotations

import csv
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from mskmri.console import log, progress
from mskmri.errors import UserError, bullets
from mskmri.files import as_text, file_sha256, read_csv
from mskmri.inference.predict import DECIMALS, Prediction
from mskmri.model.description import Finding
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder

_NAME = "predictions.csv"
_SHOWN = 10


def _suffix(model: Model, finding: Finding) -> str:
    return f"_{finding.name}" if len(model.findings) > 1 else ""


def row_of(prediction: Prediction, model: Model, heatmaps: bool = False) -> dict[str, Any]:
    """Probabilities are numbers, or None where there is no answer. The user's own columns come last."""
    record = prediction.record
    row: dict[str, Any] = {"exam": record.exam, "status": "ok" if prediction.answers else "refused"}
    files = {}
    for i, finding in enumerate(model.findings):
        answer, suffix, label = prediction.answers.get(finding.name), _suffix(model, finding), record.label_of(i)
        row[f"prediction{suffix}"] = answer.prediction if answer else ""
        for k, name in enumerate(finding.classes):
            row[f"p{suffix}_{name}"] = float(answer.probabilities[k]) if answer else None
        row[f"label{suffix}"] = "" if label is None else finding.classes[label]
        files[f"heatmap{suffix}"] = " | ".join(answer.heatmaps) if answer else ""
    row |= {"series": prediction.facts.series, **(files if heatmaps else {}), "message": prediction.message}
    row |= prediction.identity._asdict()
    return row | {f"table_{key}" if key in row or key[:2] == "p_" else key: cell for key, cell in record.own.items()}


def read_probabilities(folder: Path, model: Model) -> list[list[np.ndarray]]:
    """By exam and finding, from the table of a run that refused nothing."""
    columns = [[f"p{_suffix(model, finding)}_{name}" for name in finding.classes] for finding in model.findings]
    return [[np.array([float(row[key]) for key in own]) for own in columns] for row in read_csv(folder / _NAME)]


class PredictionWriter:
    def __init__(self, output_dir: str | os.PathLike, model: Model, total: int, heatmaps: bool = False) -> None:
        self.folder, self.path = OutputFolder(output_dir), Path(output_dir, _NAME)
        self.model, self.heatmaps = model, heatmaps
        self.folder.require_free(_NAME)
        self.folder.open()
        self.refused: list[str] = []
        self.counts: Counter[str] = Counter()
        self.scored, self.noted, self._bar = 0, 0, progress(None, "Scoring", total=total)

    def add(self, prediction: Prediction) -> None:
        row = row_of(prediction, self.model, self.heatmaps)
        if not self.rows:  # an earlier table stays until there is a row to replace it with
            self.folder.claim(_NAME)
            self._write("w", {column: column for column in row})
        if prediction.causes:
            self.refused.append(f"{row['exam']}: {prediction.message}")
        else:
            self.scored += 1
            self.counts[row.get("prediction", "")] += 1
            self.noted += bool(prediction.notes)
        self._write(
            "a", {key: f"{cell:.{DECIMALS}f}" if isinstance(cell, float) else cell for key, cell in row.items()}
        )
        self._bar.update()

    @property
    def rows(self) -> int:
        return self.scored + len(self.refused)

    def finish(self) -> None:
        self._bar.close()
        if self.rows:
            self.folder.record(_NAME, file_sha256(self.path))
        found = "predicted: " + ", ".join(f"{self.counts[name]} {name}" for name in self.model.classes)
        found = found if len(self.model.findings) == 1 else f"{len(self.model.findings)} findings"
        noted = f"\n{self.noted} have a note in the message column." if self.noted else ""
        log.info(f"Scored {self.scored} of {self.rows} exams ({found}): {self.path}{noted}")

    def raise_if_refused(self) -> None:
        if self.refused:
            more = [f"and {len(self.refused) - _SHOWN} more"] if len(self.refused) > _SHOWN else []
            title = f"{len(self.refused)} refused, each with its reason in {self.path}:"
            raise UserError(bullets(title, self.refused[:_SHOWN] + more))

    def _write(self, mode: str, row: dict[str, Any]) -> None:
        try:
            with self.path.open(mode, newline="", encoding="utf-8", errors="replace") as file:
                csv.writer(file).writerow(as_text(row).values())
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be written ({error.strerror}). Close it, or give --output_dir."
            ) from None
