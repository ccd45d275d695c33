"""What a processor or a card can do."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from mskmri.console import log

# On a CPU, PyTorch's bfloat16 gradient of a convolution can be garbage where the kernel is larger than its input.
_LEAST_SIDE = 64


def process_device() -> torch.device:
    """This process's GPU, or the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return device if _has_kernels(device) else torch.device("cpu")


@cache
def _has_kernels(device: torch.device) -> bool:
    """PyTorch calls a card available even if it was built only for newer ones."""
    built = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"(?:sm|compute)_(\d+)", name))]
    major, minor = torch.cuda.get_device_capability(device)
    if is_too_old := 10 * major + minor < min(built, default=0):
        log.info(
            f"Note: this build of PyTorch has no kernels for the {torch.cuda.get_device_name(device)}, so the CPU is "
            "used. Install a build for an older CUDA, from pytorch.org."
        )
    return not is_too_old


def mixed_precision(device: torch.device | str, image_size: int = _LEAST_SIDE) -> torch.dtype | None:
    """bfloat16 where the hardware has it, and otherwise float16 on a card and none on a processor."""
    if torch.device(device).type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if torch.device(device).type != "cpu" or image_size < _LEAST_SIDE:
        return None
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    is_allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"  # elsewhere it is emulated, and slower
    return torch.bfloat16 if has_instructions and is_allowed else None


def autocast(device: torch.device, precision: torch.dtype | None) -> Any:
    return nullcontext() if precision in (None, torch.float32) else torch.autocast(device.type, precision)


@contextmanager
def exact_float32() -> Iterator[None]:
    """TF32, which cuDNN and NVIDIA's containers turn on, moves a probability's third decimal."""
    switches: Any = torch.backends.cuda.matmul, torch.backends.cudnn
    before = [switch.allow_tf32 for switch in switches]
    try:
        for switch in switches:
            switch.allow_tf32 = False
        yield
    finally:
        for switch, was_on in zip(switches, before, strict=True):
            switch.allow_tf32 = was_on
