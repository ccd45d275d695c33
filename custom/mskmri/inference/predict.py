"""From a prepared exam to a prediction: the one road that the bundles, Deploy and Label share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from monai.inferers import SimpleInferer
from monai.transforms import Activationsd

from mskmri import distributed
from mskmri.datasets.prepared import PreparedExam, Refusal
from mskmri.datasets.records import Record
from mskmri.errors import NotAccepted
from mskmri.io.volume import Identity
from mskmri.model.guard import Guard, assess
from mskmri.model.trained import Model

DECIMALS = 8  # of a probability in predictions.csv. Decisions and metrics come from the same rounded numbers
UNREADABLE, OVERLAP = "unreadable", "overlap"  # the causes of a refusal that `--accept` does not lift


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

    def __call__(self, exam: PreparedExam, target: int | None = None) -> tuple[Any, Explanation]: ...


@dataclass
class Prediction:
    record: Record
    probabilities: np.ndarray | None = None  # None if the exam was refused
    predicted: int | None = None
    notes: list[str] = field(default_factory=list)  # or the reason for a refusal
    causes: Sequence[str] = ()  # of a refusal
    identity: Identity = field(default_factory=Identity)
    series: str = ""
    fingerprint: str = ""
    unfamiliarity: float | None = None
    explanation: Explanation | None = None
    heatmap: str = ""  # its file, relative to the output folder

    @property
    def message(self) -> str:
        return "; ".join(self.notes)

    def refused(self, reason: object, causes: Sequence[str] = (UNREADABLE,)) -> Prediction:
        self.probabilities = self.predicted = self.explanation = None
        self.notes, self.causes = [str(reason)], causes
        return self


class Predictor:
    """Scores exams with `network` and decides by the model's threshold, unless the model's guard refuses them.

    Args:
        accept: the causes for which an exam gets a note instead of a refusal.
        overlap: returns the reason, if there is one, why an exam must not count in an evaluation.
    """

    def __init__(
        self,
        model: Model,
        network: Callable,
        device: torch.device | str = "cpu",
        *,
        accept: Collection[str] | None = None,
        inferer: Callable | None = None,
        postprocessing: Callable | None = None,
        explainer: Explains | None = None,
        overlap: Callable[[PreparedExam], str | None] | None = None,
    ) -> None:
        self.model, self.network, self.device, self.explainer = model, network, device, explainer
        self.guard, self.overlap = model.guard(accept), overlap
        self.inferer = SimpleInferer() if inferer is None or isinstance(inferer, Guard) else inferer
        self.postprocessing = postprocessing or Activationsd("pred", softmax=True, dim=-1)

    def __call__(self, exam: PreparedExam | Refusal) -> Prediction:
        self.model.require_trained()
        record = exam.record
        if isinstance(exam, Refusal):
            return Prediction(record, identity=exam.identity).refused(exam.reason)
        facts, record.patient = exam.facts, record.patient or exam.facts.patient
        result = Prediction(record, identity=facts.identity, series=facts.series, fingerprint=facts.fingerprint)
        if self.overlap and (reason := self.overlap(exam)):
            return result.refused(reason, [OVERLAP])

        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 moves the third decimal
            if self.explainer and self.explainer.network is self.network:
                (logits, unfamiliarity), result.explanation = self.explainer(exam)
            else:
                logits, unfamiliarity = self._infer(exam)
        result.unfamiliarity = float(unfamiliarity.max())
        try:
            result.notes = self.guard.notes(facts, result.unfamiliarity)
        except NotAccepted as refusal:
            return result.refused(refusal, refusal.causes)
        probabilities = np.asarray(self.postprocessing({"pred": logits[0].cpu()})["pred"], dtype=float).round(DECIMALS)
        if not np.isfinite(probabilities).all():
            return result.refused("the network's output is not a number. Train the model again.")
        result.probabilities, result.predicted = probabilities, int(self.model.decision(probabilities))
        if self.explainer and result.explanation is None:
            result.explanation = self.explainer(exam, result.predicted)[1]
        return result

    @torch.no_grad()
    def _infer(self, exam: PreparedExam) -> tuple[torch.Tensor, torch.Tensor]:
        """An inferer may call the network more than once, and passes on only the logits."""
        distances = []

        def network(*inputs: torch.Tensor) -> torch.Tensor:
            logits, unfamiliarity = assess(self.network, *inputs)
            distances.append(unfamiliarity)
            return logits

        image, *lengths = exam.inputs
        return self.inferer(image.to(self.device), network, *lengths), distances[0]

    def step(self, _: Any, exams: Sequence[PreparedExam | Refusal]) -> list[Prediction]:
        """An evaluator's `iteration_update`. Under `torchrun`, the first process gets every process's predictions."""
        shares = distributed.gather([self(exam) for exam in exams])
        return [prediction for share in shares for prediction in share] if distributed.rank() == 0 else []
