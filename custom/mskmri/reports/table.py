"""`predictions.csv`, written a row at a time, so that an interrupted batch keeps what it finished."""

from __future__ import annotations

import csv
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mskmri.console import log, progress
from mskmri.errors import UserError, bullets
from mskmri.files import as_text, file_sha256, read_csv
from mskmri.inference.predict import DECIMALS, Prediction
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder
from mskmri.reports.metrics import Outcomes

_NAME = "predictions.csv"
_SHOWN = 10


def row_of(prediction: Prediction, model: Model, heatmaps: bool = False) -> dict[str, Any]:
    """Probabilities are numbers, or None for an exam that was refused."""
    record, classes, is_scored = prediction.record, model.classes, prediction.probabilities is not None
    probabilities = [None] * len(classes) if prediction.probabilities is None else prediction.probabilities.tolist()
    return {
        "exam": record.exam,
        "status": "ok" if is_scored else "refused",
        "prediction": "" if prediction.predicted is None else classes[prediction.predicted],
        **{f"p_{name}": p for name, p in zip(classes, probabilities, strict=True)},
        "label": "" if record.label is None else classes[record.label],
        "series": prediction.series,
        **({"heatmap": prediction.heatmap} if heatmaps else {}),
        "message": prediction.message,
        **prediction.identity._asdict(),
    }


def read_outcomes(folders: Sequence[Path], classes: Sequence[str], patients: Sequence[int]) -> Outcomes:
    """From the tables of evaluations that refused nothing, one after another."""
    rows = [row for folder in folders for row in read_csv(folder / _NAME)]
    labels, predicted = (np.array([classes.index(row[column]) for row in rows]) for column in ("label", "prediction"))
    probabilities = np.array([[float(row[f"p_{name}"]) for name in classes] for row in rows])
    return Outcomes(classes, labels, predicted, probabilities, np.array(patients))


class PredictionWriter:
    def __init__(self, output_dir: str | os.PathLike, model: Model, total: int, heatmaps: bool = False) -> None:
        self.folder, self.path = OutputFolder(output_dir), Path(output_dir, _NAME)
        self.model, self.heatmaps = model, heatmaps
        self.folder.require_free(_NAME)
        self.folder.open()
        self.refused: list[str] = []
        self.counts: Counter[str] = Counter()
        self.noted, self._bar = 0, progress(None, "Scoring", total=total)

    def add(self, prediction: Prediction) -> None:
        row = row_of(prediction, self.model, self.heatmaps)
        if not self.rows:  # an earlier table stays until there is a row to replace it with
            self.folder.claim(_NAME)
            self._write("w", {column: column for column in row})
        if prediction.causes:
            self.refused.append(f"{row['exam']}: {prediction.message}")
        else:
            self.counts[row["prediction"]] += 1
            self.noted += bool(prediction.notes)
        self._write(
            "a", {key: f"{cell:.{DECIMALS}f}" if isinstance(cell, float) else cell for key, cell in row.items()}
        )
        self._bar.update()

    @property
    def rows(self) -> int:
        return self.counts.total() + len(self.refused)

    def finish(self) -> None:
        self._bar.close()
        if self.rows:
            self.folder.record(_NAME, file_sha256(self.path))
        found = ", ".join(f"{self.counts[name]} {name}" for name in self.model.classes)
        noted = f" {self.noted} have a note in the message column." if self.noted else ""
        log.info(f"Scored {self.rows - len(self.refused)} of {self.rows} exams ({found}): {self.path}{noted}")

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
