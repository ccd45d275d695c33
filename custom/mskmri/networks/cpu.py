"""Exact speed-ups for the CPU that leave a model's definition alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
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


class PreparedConvolutions(TorchFunctionMode):
    """Run convolutions whose weights no longer change, without laying the weights out again for each chunk.

    Args:
        first: the weight of a convolution that reads the normalised slices. Their channels are all one grey image, so
            it needs to read only one of them.
        mean, std: the normalisation, (1, channels, 1, 1).
    """

    def __init__(self, first: torch.Tensor | None, mean: torch.Tensor, std: torch.Tensor) -> None:
        super().__init__()
        self.first, self.gain, self.offset = first, std[:, :1] / std, (mean[:, :1] - mean) / std
        self.prepared: dict[tuple, tuple] = {}

    @staticmethod
    def is_available() -> bool:
        return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not F.conv2d or len(args) != 7 or not isinstance(args[1], nn.Parameter) or isinstance(args[4], str):
            return func(*args, **(kwargs or {}))
        x, weight, bias, stride, padding, dilation, groups = args
        if (key := (id(weight), *x.shape[2:])) not in self.prepared:
            rest = None
            if self.first is not None and weight is self.first:  # channel c is gain[c] times channel 0, plus offset[c]
                rest = func(self.offset.expand(1, -1, *x.shape[2:]), *args[1:])
                weight, bias = (weight * self.gain).sum(dim=1, keepdim=True), None
            shape = [len(x), weight.shape[1] * groups, *x.shape[2:]]
            packed = torch.ops.mkldnn._reorder_convolution_weight(weight, padding, stride, dilation, groups, shape)
            self.prepared[key] = packed, bias, rest
        packed, bias, rest = self.prepared[key]
        x = x if rest is None else x[:, :1].contiguous(memory_format=torch.channels_last)
        y = torch.ops.mkldnn._convolution_pointwise(
            x, packed, bias, padding, stride, dilation, groups, "none", [], None
        )
        return y if rest is None else y.add_(rest)


def fold_batch_norms(backbone: nn.Module) -> torch.Tensor | None:
    """Merge each BatchNorm into the convolution that only it reads, in place. For inference only.

    Returns:
        The weight of the plain convolution that reads the backbone's input, if that can be seen.
    """
    modules = dict(backbone.named_modules())
    if not any(type(module) is nn.BatchNorm2d for module in modules.values()):
        return None
    try:
        calls: list[Any] = [node for node in fx.Tracer().trace(backbone).nodes if node.op == "call_module"]
    except Exception:  # control flow that depends on the input; the backbone is just as right unfolded
        return None
    names = [node.target for node in calls]
    for node in calls:
        source: Any = node.args[0] if node.args else None
        if source in calls and len(source.users) == names.count(source.target) == names.count(node.target) == 1:
            convolution, norm = modules[source.target], modules[node.target]
            if type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                backbone.set_submodule(source.target, fuse_conv_bn_eval(convolution, norm))
                backbone.set_submodule(node.target, nn.Identity())
    first = backbone.get_submodule(names[0])
    is_plain = type(first) is nn.Conv2d and (first.groups, first.padding_mode, names.count(names[0])) == (1, "zeros", 1)
    return first.get_parameter("weight") if is_plain and calls[0].args[0].op == "placeholder" else None
