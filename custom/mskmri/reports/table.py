"""`predictions.csv`, written a row at a time, so that an interrupted batch keeps what it finished."""

from __future__ import annotations

import csv
import os
from collections import Counter
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from mskmri import distributed
from mskmri.console import log, progress
from mskmri.errors import UserError, bullets
from mskmri.files import as_text, file_sha256
from mskmri.inference.predict import DECIMALS, Prediction
from mskmri.io.volume import Identity
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder

_NAME = "predictions.csv"
_SHOWN = 10


class PredictionWriter:
    """An evaluator's handler, or on its own through `start`, `add` and `finish`."""

    def __init__(self, output_dir: str | os.PathLike, model: Model, heatmaps: bool = False) -> None:
        self.folder, self.path, self.classes = OutputFolder(output_dir), Path(output_dir, _NAME), model.classes
        self.columns = ["exam", "status", "prediction", *(f"p_{name}" for name in self.classes), "label", "series"]
        self.columns += ["heatmap", "message"] if heatmaps else ["message"]
        self.columns += Identity._fields
        self.refused: list[str] = []
        self.counts: Counter[str] = Counter()
        self.noted = 0

    def attach(self, engine: Engine) -> None:
        if distributed.rank() == 0:
            engine.add_event_handler(Events.STARTED, lambda: self.start(len(engine.data_loader.dataset.data)))
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._add_all)
            engine.add_event_handler(Events.COMPLETED, self.finish)

    def start(self, total: int) -> None:
        self.folder.require_free(_NAME)
        self.folder.open()
        self.refused, self.counts, self.noted = [], Counter(), 0
        self._bar = progress(None, "Scoring", total=total)

    def _add_all(self, engine: Engine) -> None:
        for prediction in engine.state.output:
            self.add(prediction)

    def add(self, prediction: Prediction) -> None:
        if not self.rows:  # an earlier table stays until there is a row to replace it with
            self.folder.claim(_NAME)
            self._write("w", dict(zip(self.columns, self.columns, strict=True)))
        record = prediction.record
        row = {"exam": record.exam, "status": "refused", "series": prediction.series, "message": prediction.message}
        row |= {"label": "" if record.label is None else self.classes[record.label], "heatmap": prediction.heatmap}
        row |= prediction.identity._asdict()
        if prediction.probabilities is None or prediction.predicted is None:
            self.refused.append(f"{record.exam}: {prediction.message}")
        else:
            row |= {"status": "ok", "prediction": self.classes[prediction.predicted]}
            row |= {
                f"p_{name}": f"{p:.{DECIMALS}f}" for name, p in zip(self.classes, prediction.probabilities, strict=True)
            }
            self.counts[row["prediction"]] += 1
            self.noted += bool(prediction.notes)
        self._write("a", row)
        self._bar.update()

    @property
    def rows(self) -> int:
        return self.counts.total() + len(self.refused)

    def finish(self) -> None:
        self._bar.close()
        if self.rows:
            self.folder.record(_NAME, file_sha256(self.path))
        found = ", ".join(f"{self.counts[name]} {name}" for name in self.classes)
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
                csv.DictWriter(file, self.columns, extrasaction="ignore").writerow(as_text(row))
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be written ({error.strerror}). Close it, or give --output_dir."
            ) from None
