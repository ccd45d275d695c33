"""Heatmaps on the network's input. docs/explanations.md gives each method's formula."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from mskmri.datasets.prepared import PreparedExam
from mskmri.errors import UserError
from mskmri.inference.explain.methods import log_odds, reader
from mskmri.inference.explain.taps import inputs_of
from mskmri.inference.runtime import runnable
from mskmri.model.trained import Model
from mskmri.networks.classifier import ExamClassifier

METHODS = {
    "gradient": "gradient times activation",
    "gradcam": "Grad-CAM",
    "rollout": "attention rollout",
    "last_attention": "the last block's attention",
}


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
        return self.exam.shown

    @property
    def relevance(self) -> np.ndarray:
        """Each slice's share of the map."""
        totals = self.maps.sum(axis=(1, 2), dtype=float)
        return totals / (totals.sum() or 1)


class Explainer:
    """Predicts an exam and maps the evidence for a class, in one forward and at most one backward pass.

    Args:
        network: the one to explain. An exported file cannot be, so the bundle's own weights stand in for it.
        method: "gradient" (class-specific, for any backbone), "gradcam" (class-specific, for a CNN), "rollout" or
            "last_attention" (the same for every class, for a transformer).
    """

    def __init__(self, model: Model, network: nn.Module | None = None, method: str = "gradient") -> None:
        if method not in METHODS:
            raise UserError(f"the explanation method {method!r} is not one of {', '.join(METHODS)}.")
        self.model, self.method = model, method
        self.network = network if isinstance(network, ExamClassifier) else None

    @cached_property
    def _network(self) -> ExamClassifier:
        return (self.network or runnable(self.model)).requires_grad_(False)

    def __call__(self, exam: PreparedExam, target: int | None = None) -> tuple[Any, Explanation]:
        """What the network's `assess` gives, and the explanation of `target`, by default the predicted class."""
        network, count = self._network, exam.facts.slices
        if not network.encoders():
            raise UserError("heatmaps need a network that is built on mskmri.SliceEncoder. Leave out --explain.")
        slices = exam.image.transpose(0, 1).to(network.device)
        with ExitStack() as hooks, torch.enable_grad():
            members = [member.first_plane() for member in getattr(network, "members", [network])]
            readers = [reader(member, self.method, slices.shape[2:], hooks) for member in members]
            weighted = [inputs_of(member.attention, hooks) if member.attention else [] for member in members]
            raw, unfamiliarity = network.uncalibrated(slices, torch.tensor([exam.facts.lengths]))
            logits = network.calibration(raw.detach())
            if target is None:
                target = int(self.model.decision(logits[0].softmax(dim=0).cpu().numpy()))
            if raw.requires_grad:
                log_odds(raw, target).backward()

        total = torch.zeros(count, *slices.shape[2:])
        for read in readers:
            maps, *mirrored = read(target).cpu().split(count)
            maps = sum((mirror.flip(2) for mirror in mirrored), start=maps)
            total += maps / maps.max().clamp(min=1e-30)
        curves = [member.attention.weights(maps[0]) for member, maps in zip(members, weighted, strict=True) if maps]
        curve = torch.stack([w / w.sum() for w in curves]).mean(dim=0).cpu().numpy() if curves else None
        total /= total.max().clamp(min=1e-30)
        return (logits, unfamiliarity), Explanation(exam, METHODS[self.method], target, total.numpy(), curve)
