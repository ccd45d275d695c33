"""BatchNorm with fixed statistics, merged into the convolution before it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn


def _pairs(backbone: nn.Module) -> list[tuple[str, str]]:
    """The names of each convolution and the BatchNorm that alone reads it."""
    modules = dict(backbone.named_modules())
    if not any(type(module) is nn.BatchNorm2d for module in modules.values()):
        return []
    try:
        calls: list[Any] = [node for node in fx.Tracer().trace(backbone).nodes if node.op == "call_module"]
    except Exception:  # control flow that depends on the input; the backbone is just as right unfolded
        return []
    names, pairs = [node.target for node in calls], []
    for node in calls:
        source: Any = node.args[0] if node.args else None
        if source in calls and len(source.users) == names.count(source.target) == names.count(node.target) == 1:
            convolution, norm = modules[source.target], modules[node.target]
            is_plain = type(convolution) is nn.Conv2d and convolution.padding_mode == "zeros"
            if is_plain and type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats:
                pairs.append((source.target, node.target))
    return pairs


def _merged(convolution: Any, norm: Any) -> tuple[torch.Tensor, torch.Tensor]:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = -norm.running_mean if convolution.bias is None else convolution.bias - norm.running_mean
    return convolution.weight * scale[:, None, None, None], norm.bias + shift * scale


def fold_batch_norms(backbone: nn.Module) -> None:
    """In place, for inference only."""
    for name, norm in _pairs(backbone):
        convolution: Any = backbone.get_submodule(name)
        merged = _merged(convolution, backbone.get_submodule(norm))
        convolution.weight, convolution.bias = (nn.Parameter(own.detach(), requires_grad=False) for own in merged)
        backbone.set_submodule(norm, nn.Identity())


def fold_while_training(backbone: nn.Module) -> None:
    """For frozen statistics. Every parameter stays, and gets the same gradient, with no pass over the activations."""

    def forward(convolution: Any, norm: nn.Module, x: torch.Tensor) -> torch.Tensor:
        options = convolution.stride, convolution.padding, convolution.dilation, convolution.groups
        return F.conv2d(x, *_merged(convolution, norm), *options)

    for names in _pairs(backbone):
        convolution, norm = map(backbone.get_submodule, names)
        convolution.forward, norm.forward = partial(forward, convolution, norm), nn.Identity().forward
