"""Exact speed-ups for the CPU that leave a model's definition alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode


class LinearAsConvolution(TorchFunctionMode):
    """Run a transformer's linear layers as 1 x 1 convolutions.

    PyTorch gives matrix products to MKL and convolutions to oneDNN, and only oneDNN uses AVX-512 on AMD processors.
    """

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not F.linear or kwargs or args[0].dim() != 3 or args[0].shape[1] == 1:
            return func(*args, **(kwargs or {}))
        tokens, weight, *bias = args
        image = tokens.reshape(1, -1, 1, tokens.shape[-1]).permute(0, 3, 1, 2)
        return F.conv2d(image, weight[:, :, None, None], *bias).permute(0, 2, 3, 1).reshape(*tokens.shape[:2], -1)


def fold_batch_norms(backbone: nn.Module) -> None:
    """Merge each BatchNorm into the convolution that only it reads, in place. For inference only."""
    modules = dict(backbone.named_modules())
    if not any(type(module) is nn.BatchNorm2d for module in modules.values()):
        return
    try:
        calls: list[Any] = [node for node in fx.Tracer().trace(backbone).nodes if node.op == "call_module"]
    except Exception:  # control flow that depends on the input; the backbone is just as right unfolded
        return
    names = [node.target for node in calls]
    for node in calls:
        source: Any = node.args[0] if node.args else None
        if source in calls and len(source.users) == names.count(source.target) == names.count(node.target) == 1:
            convolution, norm = modules[source.target], modules[node.target]
            if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                backbone.set_submodule(source.target, fuse_conv_bn_eval(convolution, norm))
                backbone.set_submodule(node.target, nn.Identity())
