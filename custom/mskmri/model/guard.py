"""What a model refuses: exams that it was not trained for, and every exam while it is unproven."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.inferers import Inferer

from mskmri.datasets.prepared import Facts
from mskmri.errors import Cause, NotAccepted, Objection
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
    """

    def __init__(self, profile: Profile, contrasts: Sequence[str], proven: bool, accept: object = ()) -> None:
        self.profile, self.contrasts, self.proven, self.accept = profile, contrasts, proven, Cause.named(accept or ())

    def require_proven(self) -> None:
        if not self.proven and Cause.UNPROVEN not in self.accept:
            raise NotAccepted([UNPROVEN])

    def notes(self, exam: Facts, unfamiliarity: float) -> list[str]:
        """What to say beside the exam's result.

        Raises:
            NotAccepted: it must have no result.
        """
        found = [] if self.proven else [UNPROVEN]
        found += exam.objections + objections(exam, self.profile, self.contrasts)
        if not unfamiliarity <= 1:
            text = f"its pixels are unlike the model's training exams ({unfamiliarity:.1f} times the limit)"
            found.append(Objection(Cause.UNFAMILIAR, text))
        if refused := [objection for objection in found if objection.cause not in self.accept]:
            raise NotAccepted(refused)
        return exam.notes + [objection.text for objection in found] + departures(exam, self.profile)

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
        logits, unfamiliarity = assess(network, inputs, *args)
        info = getattr(inputs, "meta", {}).get("exam")
        facts = Facts.of(info if isinstance(info, ExamInfo) else ExamInfo(), inputs[0])
        self.notes(facts, float(unfamiliarity.max()))
        return logits
