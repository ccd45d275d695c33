"""Reading a backbone's inner activations and their gradients through hooks, in the one pass that also predicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from mskmri.errors import UserError
from mskmri.networks.encoder import SliceEncoder


class Tap:
    """Collects a module's output for each chunk of slices. The gradient of a `probe` is that of its output."""

    def __init__(self, module: nn.Module, hooks: ExitStack) -> None:
        self.outputs: list[torch.Tensor] = []
        self.probes: list[torch.Tensor] = []
        hooks.enter_context(module.register_forward_hook(self._watch))

    def _watch(self, _: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        self.outputs.append(output.detach())
        self.probes.append(output.new_zeros(()).expand_as(output).requires_grad_())
        return output + self.probes[-1]

    def map(self, rule: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """`rule(activation, gradient)` for all chunks, after a backward pass. It clears them for the next."""
        gradients = [probe.grad for probe in self.probes if probe.grad is not None]
        if not gradients:
            raise UserError("no gradient passes through this model's head, so it cannot be explained.")
        for probe in self.probes:
            probe.grad = None
        return torch.cat([rule(*pair) for pair in zip(self.outputs, gradients, strict=True)])


def inputs_of(module: nn.Module, hooks: ExitStack) -> list[torch.Tensor]:
    """A list that fills with the module's first argument on each call."""
    inputs: list[torch.Tensor] = []
    hooks.enter_context(module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].detach())))
    return inputs


def stages(encoder: SliceEncoder) -> Sequence[nn.Module]:
    """The modules whose outputs are a CNN's maps at each resolution, the coarsest last."""
    backbone = encoder.backbone
    names = [stage["module"] for stage in getattr(backbone, "feature_info", [])]
    if not names:
        raise UserError(f"{type(backbone).__name__} does not name its stages, so it cannot be explained.")
    return [backbone.get_submodule(name) for name in names]


def blocks(encoder: SliceEncoder) -> Sequence[Any]:
    """A vision transformer's blocks."""
    found = list(getattr(encoder.backbone, "blocks", []))
    if not (found and hasattr(encoder.backbone, "patch_embed") and all(hasattr(b, "norm1") for b in found)):
        raise UserError(f"{type(encoder.backbone).__name__} is not built like a ViT, so it cannot be explained.")
    return found


class AttentionTap:
    """Each block's attention, averaged over heads, recomputed from its queries and keys: fused attention keeps none."""

    def __init__(self, attention: Any, hooks: ExitStack) -> None:
        if not isinstance(getattr(attention, "qkv", None), nn.Module):
            raise UserError("this transformer's attention cannot be read. Use --explain_method gradient.")
        self.attention, self.matrices = attention, list[torch.Tensor]()
        hooks.enter_context(attention.qkv.register_forward_hook(self._watch))

    def _watch(self, _: nn.Module, __: Any, qkv: torch.Tensor) -> None:
        own = self.attention
        q, k, _ = qkv.detach().unflatten(2, (3, own.num_heads, -1)).permute(2, 0, 3, 1, 4)
        self.matrices.append((own.q_norm(q) * own.scale @ own.k_norm(k).transpose(2, 3)).softmax(dim=3).mean(dim=1))


def rollout(matrices: Sequence[torch.Tensor], start: torch.Tensor) -> torch.Tensor:
    """Attention rollout (Abnar and Zuidema 2020): start (A_L + I) / 2 ... (A_1 + I) / 2.

    Args:
        matrices: each layer's attention (N, T, T), the first layer first.
        start: (N, T), the share of each output token in what the head reads.
    """
    row = start[:, None]
    for attention in reversed(matrices):
        row = (row @ attention + row) / 2
    return row[:, 0]
