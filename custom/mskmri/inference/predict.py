"""From a prepared exam to a prediction: the one road that the bundles, Deploy and Label share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from monai.inferers import SimpleInferer

from mskmri.config.settings import EVALUATE, Settings
from mskmri.datasets.prepared import PreparedExam, Refusal
from mskmri.datasets.records import Record
from mskmri.errors import Cause, NotAccepted, UserError
from mskmri.inference.explain.explainer import Explainer, Explanation
from mskmri.inference.runtime import runnable
from mskmri.inference.selection import Overlap
from mskmri.io.volume import Identity
from mskmri.model.building import require_repeatable
from mskmri.model.guard import Guard, assess
from mskmri.model.trained import Model

DECIMALS = 8  # of a probability in predictions.csv. Decisions and metrics come from the same rounded numbers
UNREADABLE, OVERLAP = "unreadable", "overlap"  # the causes of a refusal that `--accept` does not lift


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
    """Scores exams and decides by the model's threshold, unless the model's guard refuses them.

    An evaluation also scores an unproven model's exams, and refuses those that the model has seen.
    """

    def __init__(
        self, settings: Settings, model: Model, preprocessing: Callable, inferer: Callable, postprocessing: Callable
    ) -> None:
        self.settings, self.model, self.preprocessing = settings, model, require_repeatable(preprocessing)
        self.inferer, self.postprocessing = SimpleInferer() if isinstance(inferer, Guard) else inferer, postprocessing
        is_evaluation = settings.workflow is EVALUATE
        self.guard = model.guard([*settings.accept, Cause.UNPROVEN] if is_evaluation else settings.accept)
        self.overlap = Overlap(model, settings.split) if is_evaluation and not settings.allow_overlap else None
        self.network = runnable(model, settings.model, settings.device)
        self.explainer = Explainer(model, self.network, settings.explain_method)

    def require_ready(self) -> Predictor:
        self.model.require_trained()
        self.guard.require_proven()
        return self

    def __call__(self, exam: PreparedExam | Refusal, *, explain: bool = False) -> Prediction:
        self.model.require_trained()
        record = exam.record
        if isinstance(exam, Refusal):
            return Prediction(record, identity=exam.identity).refused(exam.reason)
        facts, record.patient = exam.facts, record.patient or exam.facts.patient
        result = Prediction(record, identity=facts.identity, series=facts.series, fingerprint=facts.fingerprint)
        if self.overlap and (reason := self.overlap(exam)):
            return result.refused(reason, [OVERLAP])

        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 moves the third decimal
            if explain and self.explainer.network is self.network:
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
        if probabilities.shape != (len(self.model.classes),) or not np.isclose(probabilities.sum(), 1):
            raise UserError("postprocessing must leave probabilities. Give a metric's own as evaluator#postprocessing.")
        result.probabilities, result.predicted = probabilities, int(self.model.decision(probabilities))
        if explain and result.explanation is None:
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
        return self.inferer(image.to(self.settings.device), network, *lengths), distances[0]
