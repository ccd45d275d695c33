"""From a prepared exam to a prediction: the one road that the bundles, Deploy and Label share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from monai.inferers import SimpleInferer
from monai.transforms import Activationsd

from mskmri import distributed
from mskmri.datasets.prepared import PreparedExam, Refusal
from mskmri.datasets.records import Record
from mskmri.model.profile import departures
from mskmri.model.trained import Model

DECIMALS = 8  # of a probability in predictions.csv. Decisions and metrics come from the same rounded numbers


@dataclass
class Explanation:
    """Where a prediction came from. For a model of several planes, it covers the first."""

    exam: PreparedExam
    method: str
    target: int  # the class that is explained
    maps: np.ndarray  # (S, H, W) on the network's input, in [0, 1], with one scale for all slices
    curve: np.ndarray | None = None  # the T-distribution's weights, which sum to 1

    @property
    def slices(self) -> np.ndarray:
        return self.exam.image[0, : len(self.maps)].numpy()

    @property
    def relevance(self) -> np.ndarray:
        """Each slice's share of the map."""
        totals = self.maps.sum(axis=(1, 2), dtype=float)
        return totals / (totals.sum() or 1)


class Explains(Protocol):
    network: Any

    def __call__(self, exam: PreparedExam, target: int | None = None) -> tuple[torch.Tensor, Explanation]: ...


@dataclass
class Prediction:
    record: Record
    probabilities: np.ndarray | None = None  # None if the exam was refused
    predicted: int | None = None
    notes: list[str] = field(default_factory=list)  # or the reason for a refusal
    series: str = ""
    fingerprint: str = ""
    explanation: Explanation | None = None
    heatmap: str = ""  # its file, relative to the output folder

    @property
    def message(self) -> str:
        return "; ".join(self.notes)


class Predictor:
    """Scores exams with `network` and decides by the model's threshold.

    Args:
        guard: returns the reason, if there is one, to refuse an exam that could be read.
    """

    def __init__(
        self,
        model: Model,
        network: Callable,
        device: torch.device | str = "cpu",
        *,
        inferer: Callable | None = None,
        postprocessing: Callable | None = None,
        explainer: Explains | None = None,
        guard: Callable[[PreparedExam], str | None] | None = None,
    ) -> None:
        self.model, self.network, self.device, self.explainer, self.guard = model, network, device, explainer, guard
        self.inferer = inferer or SimpleInferer()
        self.postprocessing = postprocessing or Activationsd("pred", softmax=True, dim=-1)

    def __call__(self, exam: PreparedExam | Refusal) -> Prediction:
        self.model.require_trained()
        record = exam.record
        if isinstance(exam, Refusal):
            return Prediction(record, notes=[exam.reason])
        record.patient = record.patient or exam.facts.patient
        result = Prediction(record, series=exam.facts.series, fingerprint=exam.facts.fingerprint)
        if reason := self.guard and self.guard(exam):
            result.notes = [reason]
            return result

        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 moves the third decimal
            if self.explainer and self.explainer.network is self.network:
                logits, result.explanation = self.explainer(exam)
            else:
                image, *lengths = exam.inputs
                with torch.no_grad():
                    logits = self.inferer(image.to(self.device), self.network, *lengths)
        probabilities = np.asarray(self.postprocessing({"pred": logits[0].cpu()})["pred"], dtype=float).round(DECIMALS)
        if not np.isfinite(probabilities).all():
            return Prediction(record, notes=["the network's output is not a number. Train the model again."])
        result.probabilities, result.predicted = probabilities, int(self.model.decision(probabilities))
        result.notes = exam.facts.notes + departures(exam.facts, self.model.description["profile"])
        if self.explainer and result.explanation is None:
            result.explanation = self.explainer(exam, result.predicted)[1]
        return result

    def step(self, _: Any, exam: PreparedExam | Refusal | None) -> list[Prediction]:
        """An evaluator's `iteration_update`. Under `torchrun`, the first process gets every process's prediction."""
        predictions = distributed.gather(exam and self(exam))
        return [prediction for prediction in predictions if prediction] if distributed.rank() == 0 else []
