"""Scoring the validation exams after an epoch."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator
from sklearn.metrics import roc_auc_score

from mskmri import distributed
from mskmri.training.step import Batch, Scores, autocast, hand_over, pack, summed_loss

_RUNAWAY = 1e8  # the penalty loss stays finite however far the logits have gone


def auc_of(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """The second class's AUC or, for more classes, the macro mean of each against the rest."""
    if logits.shape[1] == 2:  # from the logits, because saturated probabilities would tie
        return float(roc_auc_score(labels, logits[:, 1] - logits[:, 0]))
    return float(roc_auc_score(np.asarray(labels), logits.double().softmax(dim=1).numpy(), multi_class="ovr"))


class Validation:
    """An evaluator's `iteration_update` and its key metric, the AUC. That is NaN if training has diverged.

    MONAI's `ROCAUC` would count the exams that fill up a batch under `torchrun` twice. This also adds "val_loss", and
    keeps the epoch's `scores` and `logits` for calibration and for the proof against chance.
    """

    def __init__(self, scores: Scores, loss: Callable, precision: torch.dtype | None = None) -> None:
        self.module, self.loss, self.precision = scores, loss, precision
        self.scores = self.logits = torch.empty(0)
        self._rows: dict[tuple[int, int], list] = {}  # by (index, label)

    @torch.no_grad()
    def __call__(self, engine: SupervisedEvaluator, batch: Batch) -> list[dict]:
        packed, labels, lengths = pack(batch, engine.state.device)
        with autocast(engine.state.device, self.precision):
            scores = engine.inferer(packed, self.module.eval(), lengths).float()
        self._rows |= {(item["index"], item["label"]): row for item, row in zip(batch, scores.tolist(), strict=True)}
        return hand_over(engine, batch, self.module.network.combine(scores), labels)

    def attach(self, engine: Engine, name: str) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._compute, name)

    def _compute(self, engine: Engine, name: str) -> None:
        rows = sorted({exam: row for part in distributed.gather(self._rows) for exam, row in part.items()}.items())
        self.scores, labels = torch.tensor([row for _, row in rows]), torch.tensor([exam[1] for exam, _ in rows])
        scores, self._rows = self.scores.to(engine.state.device), {}
        self.logits = self.module.network.combine(scores).cpu()
        engine.state.metrics[name] = auc_of(self.logits, labels) if (scores.abs() < _RUNAWAY).all() else math.nan
        engine.state.metrics["val_loss"] = summed_loss(self.loss, scores, labels.to(scores.device)).item()
