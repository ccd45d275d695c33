"""How a network's encoders are run: in chunks, recomputed, compiled or on faster kernels. The results stay the same."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from mskmri.networks.classifier import ExamClassifier
from mskmri.networks.cpu import LinearAsConvolution, PreparedConvolutions, fold_batch_norms
from mskmri.networks.encoder import SliceEncoder

_PIXELS_PER_THREAD = 160_000  # a chunk of this size stays in the processor's cache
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
        fixed: give up training, and loading other weights, for faster convolutions.
        recompute_above: in training, more slices than this are recomputed in the backward pass, a chunk at a time.
    """

    compile: bool | dict[str, Any] = False
    fixed: bool = False
    recompute_above: int = 0

    def applied_to(self, network: ExamClassifier) -> ExamClassifier:
        for encoder in network.encoders():
            run = self._compiled(encoder.maps) if self.compile else encoder.maps
            kernels: Any = LinearAsConvolution() if encoder.has_tokens else None
            if self.fixed:
                first = fold_batch_norms(encoder.eval().requires_grad_(False).backbone)
                if kernels is None and PreparedConvolutions.is_available() and encoder.mean.is_cpu:
                    kernels = PreparedConvolutions(first, encoder.mean, encoder.std)
            encoder.features = partial(self._in_chunks, encoder, run, kernels)  # type: ignore[method-assign]
        return network

    def _compiled(self, run: Callable) -> Callable:
        compiled = torch.compile(run, **(self.compile if isinstance(self.compile, dict) else {}))

        def for_any_count(slices: torch.Tensor) -> torch.Tensor:
            slices = slices.flatten().view(slices.shape)  # the same strides for one exam as for several
            torch._dynamo.maybe_mark_dynamic(slices, 0)
            return compiled(slices)

        return for_any_count

    def _in_chunks(self, encoder: SliceEncoder, run: Callable, kernels: Any, slices: torch.Tensor) -> torch.Tensor:
        if encoder.training and not encoder.freeze_norm and uses_exam_statistics(encoder):
            return run(slices)
        learning, on_cpu = encoder.training and torch.is_grad_enabled(), slices.is_cpu and not self.compile
        size = len(slices) if learning else _GPU_CHUNK
        if on_cpu:
            size = max(1, _PIXELS_PER_THREAD * torch.get_num_threads() // slices[0].numel())
        if learning and 0 < self.recompute_above < len(slices):
            chunks = slices.split(min(size, self.recompute_above))
            return torch.cat([checkpoint(run, chunk, use_reentrant=False) for chunk in chunks])
        has_gradient = learning or (isinstance(kernels, PreparedConvolutions) and torch.is_grad_enabled())
        with kernels if kernels and on_cpu and not has_gradient else nullcontext():
            return torch.cat([run(chunk) for chunk in slices.tensor_split(-(-len(slices) // size))])


class _ChunkedEncoder(SliceEncoder):
    def features(self, slices: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.maps(chunk) for chunk in slices.split(128 if slices.is_cuda else 4)])


def for_export(network: ExamClassifier, *, script: bool) -> ExamClassifier:
    """What speed can be written into a file. TorchScript has loops; a traced graph would fix the slice count."""
    for encoder in network.encoders():
        fold_batch_norms(encoder.backbone)
        if script:
            encoder.__class__ = _ChunkedEncoder
    return network.requires_grad_(False)


def slices_that_fit(network: ExamClassifier) -> int:
    """In one training pass, from the bytes that the backward pass keeps of one slice."""
    kept: dict[int, torch.Tensor] = {}
    weights, device = {parameter.numel() for parameter in network.parameters()}, network.device

    def keep(tensor: torch.Tensor) -> None:
        if tensor.numel() not in weights or tensor.shape[0] == 1:  # not a weight, or autocast's copy of one
            kept[tensor.data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        for encoder in [encoder.eval() for encoder in network.encoders() if not encoder.freeze][:1]:
            encoder.embed(encoder.maps(torch.zeros(1, 1, encoder.image_size, encoder.image_size, device=device)))
    per_slice = max(2**22, sum(tensor.nbytes for tensor in kept.values()))
    kept.clear()
    if device.type != "cuda":
        return max(1, _CPU_ACTIVATION_BYTES // per_slice)
    return max(1, int(torch.cuda.get_device_properties(device).total_memory * _GPU_ACTIVATION_SHARE / per_slice))
