"""How a network's encoders are run: in chunks, recomputed, compiled or in ONNX Runtime. The results stay the same."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from mskmri.networks.classifier import ExamClassifier
from mskmri.networks.encoder import SliceEncoder
from mskmri.networks.folding import fold, fold_while_training
from mskmri.networks.onnx_runtime import converted

_PIXELS_PER_THREAD = 160_000  # a chunk of this size stays in the processor's cache
_TIMES_IN_16_BITS = 4  # there each chunk also costs a copy of the weights
WORTH_CONVERTING = 10**6  # parameters
_GPU_CHUNK = 128
_CPU_ACTIVATION_BYTES = 4 * 2**30
_GPU_ACTIVATION_SHARE = 0.5  # of the card; the rest is for weights, optimiser state and workspace


def uses_exam_statistics(network: torch.nn.Module) -> bool:
    """Whether a slice's features now depend on the other slices that it is run with."""
    encoders = [module for module in network.modules() if isinstance(module, SliceEncoder)]
    return any(isinstance(layer, _BatchNorm) and layer.training for encoder in encoders for layer in encoder.modules())


@dataclass
class Speed:
    """Takes the place of each encoder's `features`.

    Args:
        compile: `torch.compile` the backbone once for every slice count: True, or its options.
        fixed: the weights will not change, so on a CPU the backbone can run in ONNX Runtime, as a frozen one does.
        recompute_above: in training, more slices than this are recomputed in the backward pass, a chunk at a time.
    """

    compile: bool | dict[str, Any] = False
    fixed: bool = False
    recompute_above: int = 0

    def applied_to(self, network: ExamClassifier) -> ExamClassifier:
        for encoder in network.encoders():
            run = self._compiled(encoder.maps) if self.compile else encoder.maps
            features = partial(self._in_chunks, encoder, run)
            if self.fixed:
                fold(encoder.eval().requires_grad_(False))
            elif encoder.freeze_norm and not (encoder.freeze or self.compile) and encoder.mean.is_cpu:
                fold_while_training(encoder.backbone)
            is_large = sum(parameter.numel() for parameter in encoder.parameters()) >= WORTH_CONVERTING
            if is_large and not self.compile:
                features = partial(self._converted_if_possible, encoder, {}, features)
            encoder.features = features  # type: ignore[method-assign]
        return network

    def _converted_if_possible(
        self, encoder: SliceEncoder, graphs: dict, otherwise: Callable, slices: torch.Tensor
    ) -> torch.Tensor:
        """Heatmaps look inside the backbone through hooks, which only PyTorch can serve."""
        if not (self.fixed or encoder.freeze) or not slices.is_cpu or torch.is_autocast_enabled("cpu"):
            return otherwise(slices)
        if slices.requires_grad or any(module._forward_hooks for module in encoder.backbone.modules()):
            return otherwise(slices)
        if (size := slices.shape[2:]) not in graphs:
            graphs[size] = converted(encoder, slices[len(slices) // 2][None].contiguous())
        return (graphs[size] or otherwise)(slices)

    def _compiled(self, run: Callable) -> Callable:
        compiled = torch.compile(run, **(self.compile if isinstance(self.compile, dict) else {}))

        def for_any_count(slices: torch.Tensor) -> torch.Tensor:
            slices = slices.flatten().view(slices.shape)  # the same strides for one exam as for several
            torch._dynamo.maybe_mark_dynamic(slices, 0)
            return compiled(slices)

        return for_any_count

    def _in_chunks(self, encoder: SliceEncoder, run: Callable, slices: torch.Tensor) -> torch.Tensor:
        if encoder.training and not encoder.freeze_norm and uses_exam_statistics(encoder):
            return run(slices)
        learning = encoder.training and torch.is_grad_enabled()
        size = len(slices) if learning else _GPU_CHUNK
        if slices.is_cpu and not self.compile:
            pixels = _PIXELS_PER_THREAD * (_TIMES_IN_16_BITS if torch.is_autocast_enabled("cpu") else 1)
            size = max(1, pixels * torch.get_num_threads() // slices[0].numel())
        if learning and 0 < self.recompute_above < len(slices):
            chunks = slices.split(min(size, self.recompute_above))
            return torch.cat([checkpoint(run, chunk, use_reentrant=False) for chunk in chunks])
        return torch.cat([run(chunk) for chunk in slices.tensor_split(math.ceil(len(slices) / size))])


class _ChunkedEncoder(SliceEncoder):
    def features(self, slices: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.maps(chunk) for chunk in slices.split(128 if slices.is_cuda else 4)])


def for_export(network: ExamClassifier, *, script: bool) -> ExamClassifier:
    """What speed can be written into a file. TorchScript has loops; a traced graph would fix the slice count."""
    for encoder in network.encoders():
        fold(encoder)
        if script:
            encoder.__class__ = _ChunkedEncoder
    return network.requires_grad_(False)


def slices_that_fit(network: ExamClassifier) -> int:
    """In one training pass, from the bytes that the backward pass keeps of one slice."""
    kept: dict[int, torch.Tensor] = {}
    weights, device = {parameter.numel() for parameter in network.parameters()}, network.device

    def keep(tensor: torch.Tensor) -> None:
        if tensor.numel() not in weights or tensor.shape[:1] == (1,):  # not a weight, or autocast's copy of one
            kept[tensor.data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        for encoder in [encoder.eval() for encoder in network.encoders() if not encoder.freeze][:1]:
            encoder.embed(encoder.maps(torch.zeros(1, 1, encoder.image_size, encoder.image_size, device=device)))
    per_slice = max(2**22, sum(tensor.nbytes for tensor in kept.values()))
    kept.clear()
    if device.type != "cuda":
        return max(1, _CPU_ACTIVATION_BYTES // per_slice)
    return max(1, int(torch.cuda.get_device_properties(device).total_memory * _GPU_ACTIVATION_SHARE / per_slice))
