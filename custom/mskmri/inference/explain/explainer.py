"""Heatmaps on the network's input. docs/explanations.md gives each method's formula."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from mskmri.datasets.prepared import PreparedExam
from mskmri.errors import UserError
from mskmri.inference.explain.methods import Reader, log_odds, reader
from mskmri.inference.explain.taps import inputs_of
from mskmri.inference.runtime import runnable
from mskmri.model.trained import Model
from mskmri.networks.classifier import ExamClassifier, parts_of

METHODS = {
    "gradient": "gradient times activation",
    "gradcam": "Grad-CAM",
    "rollout": "attention rollout",
    "last_attention": "the last block's attention",
}


@dataclass
class Explanation:
    """Where one series' evidence for one finding lies. Under `three_planes`, that is the first plane."""

    exam: PreparedExam
    method: str
    maps: np.ndarray  # (S, H, W) on the network's input. The whole exam's peak is the decision's `strength`
    curve: np.ndarray | None = None  # the T-distribution's weights, which sum to 1

    @property
    def slices(self) -> np.ndarray:
        return self.exam.shown

    @property
    def peak(self) -> float:
        return float(self.maps.max())

    @property
    def relevance(self) -> np.ndarray:
        """Each slice's share of the map."""
        totals = self.maps.sum(axis=(1, 2), dtype=float)
        return totals / (totals.sum() or 1)


Explained = dict[str, list[Explanation]]  # by finding, with one for each series


class Explainer:
    """Predicts an exam and maps the evidence for its findings, in one forward pass and a backward one for each.

    Args:
        network: the one to explain. An exported file cannot be, so the bundle's weights stand in for it.
        method: "gradient" (for any backbone), "gradcam" (for a CNN), "rollout" or "last_attention" (for a
            transformer, and the same for every finding).
    """

    def __init__(self, model: Model, network: nn.Module | None = None, method: str = "gradient") -> None:
        if method not in METHODS:
            raise UserError(f"the explanation method {method!r} is not one of {', '.join(METHODS)}.")
        self.model, self.method = model, method
        self.network = network if isinstance(network, ExamClassifier) else None

    @cached_property
    def _network(self) -> ExamClassifier:
        return (self.network or runnable(self.model)).requires_grad_(False)

    def __call__(self, exam: PreparedExam, findings: Collection[str]) -> tuple[Any, Explained]:
        """What the network's `assess` gives, and the evidence for each of these findings, whatever is predicted."""
        network = self._network
        if not network.encoders():
            raise UserError("heatmaps need a network that is built on mskmri.SliceEncoder. Leave out --explain.")
        slices, series, explained = exam.image.transpose(0, 1).to(network.device), exam.parts or [exam], {}
        counts = [own.facts.slices for own in series]
        with ExitStack() as hooks, torch.enable_grad():
            members = [member.first_plane() for member in getattr(network, "members", [network])]
            readers = [reader(member, self.method, slices.shape[2:], hooks) for member in members]
            weighted = [inputs_of(member.attention, hooks) if member.attention else [] for member in members]
            raw, unfamiliarity = network.uncalibrated(slices, torch.tensor([exam.facts.lengths]))
            logits, curves = network.calibration(raw.detach()), _curves(members, weighted, counts)
            for finding, part in zip(self.model.findings, parts_of(network.sizes), strict=True):
                if finding.name not in findings:
                    continue
                if raw.requires_grad:
                    log_odds(raw, part).backward(retain_graph=True)
                strength = finding.decision.strength(logits[0, part].softmax(dim=0).cpu().numpy())
                maps = (strength * _combined(readers, part, sum(counts))).split(counts)
                each = zip(series, maps, curves, strict=True)
                explained[finding.name] = [Explanation(own, METHODS[self.method], m.numpy(), c) for own, m, c in each]
        return (logits, unfamiliarity), explained


@torch.no_grad()
def _combined(readers: Sequence[Reader], finding: slice, count: int) -> torch.Tensor:
    """Over an ensemble's members and a mirrored pass, with one scale for all series."""
    members = []
    for read in readers:
        maps, *mirrored = read(finding).cpu().split(count)
        maps = sum((mirror.flip(2) for mirror in mirrored), start=maps)
        members.append(maps / maps.max().clamp(min=1e-30))
    total = torch.stack(members).sum(dim=0)
    return total / total.max().clamp(min=1e-30)


def _curves(members: Sequence[Any], inputs: Sequence[list], counts: list[int]) -> list[np.ndarray | None]:
    """The slice attention's weights on each series."""
    pairs = [(member.attention, maps[0]) for member, maps in zip(members, inputs, strict=True) if maps]
    weights = [attention.weights(maps, torch.tensor(counts)).split(counts) for attention, maps in pairs]
    each = [torch.stack([w / w.sum() for w in own]).mean(dim=0).cpu().numpy() for own in zip(*weights, strict=True)]
    return [*each] or [None] * len(counts)
