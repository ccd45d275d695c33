"""What a model refuses: exams that it was not trained for, and every exam while it is unproven."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.inferers import Inferer

from mskmri.datasets.prepared import Facts
from mskmri.errors import Cause, NotAccepted, Objection, UserError
from mskmri.io.volume import ExamInfo
from mskmri.model.profile import Profile, departures, objections

UNPROVEN = Objection(Cause.UNPROVEN, "the model is unproven: its validation could not tell it from chance")


def assess(network: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits, and each stack's unfamiliarity. That is 0 for an exported file of format 1."""
    network = getattr(network, "predictor", network)  # the Deploy SDK wraps it
    if hasattr(network, "assess"):
        return network.assess(*inputs)
    return network(*inputs), torch.zeros(1)


class Guard(Inferer):
    """A model's limits. As an inferer, it brings them to the stock apps of MONAI Label and MONAI Deploy.

    Args:
        contrasts: those that the model's loader asks for.
        accept: the causes for which an exam gets a note instead.
        is_plain: the model reads one series for one finding, which is all that those apps can serve.
    """

    def __init__(
        self, profile: Profile, contrasts: Sequence[str], proven: bool, accept: object = (), is_plain: bool = True
    ) -> None:
        self.profile, self.contrasts, self.proven, self.accept = profile, contrasts, proven, Cause.named(accept or ())
        self.is_plain = is_plain

    def require_proven(self) -> None:
        if not self.proven and Cause.UNPROVEN not in self.accept:
            raise NotAccepted([UNPROVEN])

    def _against(self, series: Facts, unfamiliarity: float) -> list[Objection]:
        found = series.objections + objections(series, self.profile, self.contrasts)
        if not unfamiliarity <= 1:
            text = f"its pixels are unlike the model's training exams ({unfamiliarity:.1f} times the limit)"
            found.append(Objection(Cause.UNFAMILIAR, text))
        return found

    def unusable(self, exam: Facts, distances: Sequence[float] = ()) -> dict[int, str]:
        """The series of a whole study to leave out, with the reasons. None, if that would leave nothing."""
        found = {}
        for i, series in enumerate(exam.parts):
            against = self._against(series, distances[i] if distances else 0)
            if reasons := [objection.text for objection in against if objection.cause not in self.accept]:
                found[i] = " and ".join(reasons)
        return found if len(found) < len(exam.parts) else {}

    def notes(self, exam: Facts, distances: Sequence[float]) -> list[str]:
        """What to say beside the exam's result, given the unfamiliarity of each of its stacks.

        Raises:
            NotAccepted: it must have no result.
        """
        found, notes = [] if self.proven else [UNPROVEN], []
        for i, series in enumerate(exam.each_series):
            name = f"series {series.series}: " if exam.parts else ""
            against = self._against(series, distances[i] if exam.parts else max(distances))
            found += [Objection(cause, name + text) for cause, text in against]
            notes += [name + text for text in departures(series, self.profile)]
        if refused := [objection for objection in found if objection.cause not in self.accept]:
            raise NotAccepted(refused)
        return exam.notes + [objection.text for objection in found] + notes

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self.is_plain:
            raise UserError("this host takes one series and one finding. Use `mskmri deploy` or `mskmri label`.")
        logits, unfamiliarity = assess(network, inputs, *args)
        info = getattr(inputs, "meta", {}).get("exam")
        facts = Facts.of(info if isinstance(info, ExamInfo) else ExamInfo(), inputs[0])
        self.notes(facts, unfamiliarity.tolist())
        return logits
