"""From a prepared exam to a prediction: the one road that the bundles, Deploy and Label share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from monai.inferers import SimpleInferer

from mskmri.config.settings import EVALUATE, Settings
from mskmri.datasets.prepared import Facts, PreparedExam, Refusal
from mskmri.datasets.records import Record
from mskmri.devices import exact_float32
from mskmri.errors import Cause, NotAccepted, UserError
from mskmri.inference.explain.explainer import Explained, Explainer, Explanation
from mskmri.inference.runtime import runnable
from mskmri.inference.selection import Overlap
from mskmri.io.volume import Identity
from mskmri.model.building import require_repeatable
from mskmri.model.description import Finding
from mskmri.model.guard import Guard, assess
from mskmri.model.trained import Model

DECIMALS = 8  # of a probability in predictions.csv. Decisions and metrics come from the same rounded numbers
UNREADABLE, OVERLAP = "unreadable", "overlap"  # the causes of a refusal that `--accept` does not lift


@dataclass
class Answer:
    """For one finding."""

    finding: Finding
    probabilities: np.ndarray
    label: int | None = None
    explanations: list[Explanation] = field(default_factory=list)  # one for each series
    heatmaps: list[str] = field(default_factory=list)  # their files, relative to the output folder

    @property
    def predicted(self) -> int:
        return int(self.finding.decision(self.probabilities))

    @property
    def prediction(self) -> str:
        return self.finding.classes[self.predicted]

    @property
    def strongest(self) -> int:
        """Which of the explanations has the highest peak."""
        return int(np.argmax([own.peak for own in self.explanations]))


@dataclass
class Prediction:
    record: Record
    answers: dict[str, Answer] = field(default_factory=dict)  # by finding. A refused exam has none
    notes: list[str] = field(default_factory=list)  # or the reason for a refusal
    causes: Sequence[str] = ()  # of a refusal
    identity: Identity = field(default_factory=Identity)
    facts: Facts = field(default_factory=lambda: Facts([0], [], 0))  # of the series that were scored
    was_seen: bool = False  # in training or validation
    unfamiliarity: float | None = None

    @property
    def message(self) -> str:
        return "; ".join(self.notes)

    def refused(self, reason: object, causes: Sequence[str] = (UNREADABLE,)) -> Prediction:
        self.answers, self.notes, self.causes = {}, [str(reason)], causes
        return self

    def without_maps(self) -> Prediction:
        """A copy that is small enough to keep."""
        return replace(self, answers={name: replace(own, explanations=[]) for name, own in self.answers.items()})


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
        self._seen = model.seen("train", "val")
        probe = torch.tensor([-1.0, 1.0])
        if not (callable(postprocessing) and np.allclose(self._probabilities(probe), probe.softmax(dim=0), atol=1e-6)):
            raise UserError(
                "postprocessing must leave the softmax of pred, which is what the threshold and the calibration are "
                "for. Give a metric's own as evaluator#postprocessing."
            )
        self.network = runnable(model, settings.model, settings.device)
        self.explainer = Explainer(model, self.network, settings.explain_method)

    def require_ready(self) -> Predictor:
        self.model.require_trained()
        self.guard.require_proven()
        return self

    def __call__(self, exam: PreparedExam | Refusal, *, explain: bool | Collection[str] = False) -> Prediction:
        """`explain` may name the findings to explain."""
        return self.with_input(exam, explain)[0]

    def with_input(
        self, exam: PreparedExam | Refusal, explain: bool | Collection[str]
    ) -> tuple[Prediction, PreparedExam | Refusal]:
        """The prediction, and the exam less any series that were left out."""
        self.model.require_trained()
        record = exam.record
        if isinstance(exam, Refusal):
            return Prediction(record, identity=exam.identity).refused(exam.reason), exam
        record.patient = record.patient or exam.facts.patient
        result = Prediction(record, identity=exam.facts.identity, facts=exam.facts)
        result.was_seen = not self._seen.isdisjoint(exam.facts.fingerprints)
        if self.overlap and (reason := self.overlap(exam)):
            return result.refused(reason, [OVERLAP]), exam

        exam = exam.without(self.guard.unusable(exam.facts))
        wanted = [own.name for own in self.model.findings] if explain is True else explain or ()
        logits, distances, explained = self._run(exam, wanted)
        if unfamiliar := self.guard.unusable(exam.facts, distances):
            logits, distances, explained = self._run(exam := exam.without(unfamiliar), wanted)
        result.facts, result.unfamiliarity = exam.facts, max(distances)
        try:
            result.notes = self.guard.notes(exam.facts, distances)
        except NotAccepted as refusal:
            return result.refused(refusal, refusal.causes), exam
        if not logits.isfinite().all():
            return result.refused("the network's output is not a number. Train the model again."), exam
        if wanted and not explained:
            explained = self.explainer(exam, wanted)[1]
        self._answer(result, logits, explained)
        return result, exam

    def _run(self, exam: PreparedExam, explain: Collection[str]) -> tuple[torch.Tensor, list[float], Explained]:
        with exact_float32():
            is_one_pass = explain and self.explainer.network is self.network
            (logits, distances), explained = self.explainer(exam, explain) if is_one_pass else (self._infer(exam), {})
        return logits[0].cpu(), distances.tolist(), explained

    def _answer(self, result: Prediction, logits: torch.Tensor, explained: Explained) -> None:
        for i, (finding, own) in enumerate(zip(self.model.findings, logits.split(self.model.sizes), strict=True)):
            name = finding.name
            answer = Answer(finding, self._probabilities(own), result.record.label_of(i), explained.get(name, []))
            if answer.finding.is_proven or Cause.UNPROVEN in self.guard.accept:
                result.answers[name] = answer
            if self.model.is_proven and not answer.finding.is_proven:
                advice = "" if name in result.answers else ", so it has no answer without --accept unproven"
                result.notes.append(f"the finding {name} is unproven{advice}")

    def _probabilities(self, logits: torch.Tensor) -> np.ndarray:
        return np.asarray(self.postprocessing({"pred": logits})["pred"], dtype=float).round(DECIMALS)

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
