"""Scoring the validation exams after an epoch."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator

from mskmri import distributed
from mskmri.devices import autocast
from mskmri.training.findings import FindingsLoss, mean_auc
from mskmri.training.step import Batch, Scores, hand_over, pack

_RUNAWAY = 1e8  # the penalty loss stays finite however far the logits have gone


class Validation:
    """An evaluator's `iteration_update` and its key metric, the findings' mean AUC, or NaN after a runaway.

    MONAI's `ROCAUC` would count the exams that fill up a batch under `torchrun` twice. This also adds "val_loss", and
    keeps the epoch's `scores` and `logits` for calibration and for the proof against chance.
    """

    def __init__(self, scores: Scores, loss: Callable, precision: torch.dtype | None = None) -> None:
        self.module, self.loss, self.precision = scores, loss, precision
        self.scores = self.logits = torch.empty(0)
        self._rows: dict[int, tuple[list, list]] = {}  # each exam's scores and labels

    @torch.no_grad()
    def __call__(self, engine: SupervisedEvaluator, batch: Batch) -> list[dict]:
        packed, labels, lengths = pack(batch, engine.state.device)
        with autocast(engine.state.device, self.precision):
            scores = engine.inferer(packed, self.module.eval(), lengths).float()
        for item, own, label in zip(batch, scores.tolist(), labels.tolist(), strict=True):
            self._rows[item["index"]] = own, label
        return hand_over(engine, batch, self.module.network.combine(scores), labels)

    def attach(self, engine: Engine, name: str) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._compute, name)

    def _compute(self, engine: Engine, name: str) -> None:
        rows = sorted({exam: row for part in distributed.gather(self._rows) for exam, row in part.items()}.items())
        self.scores, labels = (torch.tensor([row[i] for _, row in rows]) for i in (0, 1))
        scores, self._rows = self.scores.to(engine.state.device), {}
        self.logits = self.module.network.combine(scores).cpu()
        sizes = self.module.network.sizes
        engine.state.metrics[name] = (
            mean_auc(self.logits, labels, sizes) if (scores.abs() < _RUNAWAY).all() else math.nan
        )
        engine.state.metrics["val_loss"] = FindingsLoss(self.loss, sizes, scores.device)(scores, labels).item()
