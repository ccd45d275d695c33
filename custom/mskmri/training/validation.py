"""Scoring the validation exams after an epoch."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from ignite.engine import Engine, Events
from sklearn.metrics import roc_auc_score

from mskmri import distributed
from mskmri.networks.classifier import ExamClassifier
from mskmri.training.step import summed_loss

_RUNAWAY = 1e8  # the penalty loss stays finite however far the logits have gone


def auc_of(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """The second class's AUC or, for more classes, the macro mean of each against the rest."""
    if logits.shape[1] == 2:  # from the logits, because saturated probabilities would tie
        return float(roc_auc_score(labels, logits[:, 1] - logits[:, 0]))
    return float(roc_auc_score(np.asarray(labels), logits.double().softmax(dim=1).numpy(), multi_class="ovr"))


class ValidationAUC:
    """A key metric that counts each exam once over all processes, and adds "val_loss". NaN if training has diverged.

    It keeps the epoch's `scores` and `logits`, for calibration and for the proof against chance.
    """

    def __init__(self, network: ExamClassifier, loss: Callable) -> None:
        self.network, self.loss = network, loss
        self.scores = self.logits = torch.empty(0)
        self._batches: list[tuple[list[tuple[int, int]], torch.Tensor]] = []

    def attach(self, engine: Engine, name: str) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: self._batches.clear())
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._compute, name)

    def _collect(self, engine: Engine) -> None:
        exams = [(item["index"], item["label"]) for item in engine.state.batch]
        self._batches.append((exams, engine.state.output["pred"]))

    def _compute(self, engine: Engine, name: str) -> None:
        own = {exam: row for exams, rows in self._batches for exam, row in zip(exams, rows.tolist(), strict=True)}
        rows = sorted({exam: row for part in distributed.gather(own) for exam, row in part.items()}.items())
        self.scores, labels = torch.tensor([row for _, row in rows]), torch.tensor([exam[1] for exam, _ in rows])
        scores = self.scores.to(engine.state.device)
        self.logits = self.network.combine(scores).cpu()
        finite = bool((scores.abs() < _RUNAWAY).all())
        engine.state.metrics[name] = auc_of(self.logits, labels) if finite else math.nan
        engine.state.metrics["val_loss"] = summed_loss(self.loss, scores, labels.to(scores.device)).item()
