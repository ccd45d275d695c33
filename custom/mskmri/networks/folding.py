"""Less arithmetic for the same result: fixed steps, merged into the convolution beside them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import ResNet
from torch import fx, nn

from mskmri.networks.encoder import SliceEncoder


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


def fold(encoder: SliceEncoder) -> None:
    """In place, for inference only."""
    _fold_batch_norms(encoder.backbone)
    _fold_channels(encoder)


def _fold_channels(encoder: SliceEncoder) -> None:
    """Each of a grey slice's three channels, (x - mean) / std, is a mix of two: x and x - 1.

    One would not do, because the convolution pads with zeros, which stand for another grey in each channel.
    """
    first: Any = encoder.backbone.conv1 if type(encoder.backbone) is ResNet else None  # others spend little there
    if type(first) is not nn.Conv2d or first.in_channels != 3:
        return
    mean, std = encoder.mean.flatten().expand(3), encoder.std.flatten().expand(3)
    mix = torch.stack([(1 - mean) / std, mean / std], dim=1)
    weight = torch.einsum("ochw,cm->omhw", first.weight, mix).contiguous(memory_format=torch.channels_last)
    first.weight, first.in_channels = nn.Parameter(weight, requires_grad=False), 2
    encoder.mean, encoder.std = mean.new_tensor([0, 1]).view(1, 2, 1, 1), std.new_ones(1, 2, 1, 1)


def _fold_batch_norms(backbone: nn.Module) -> None:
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
