"""The little that the rest of the package needs to know about `torchrun`. Each call also works in one process."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mskmri.devices import process_device
from mskmri.errors import UserError, user_error_behind

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Every process's `value`, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """Over all processes, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def on_first_process(action: Callable[[], T]) -> T:
    """Run `action` once, while the other processes wait, and give all of them its result or its error."""
    if world_size() == 1:
        return action()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = action()
        except Exception as error:
            if (cause := user_error_behind(error)) is None:
                raise
            outcome[0] = UserError(str(cause))
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def join_process_group(device: torch.device | str) -> None:
    if not dist.is_initialized():
        if (device := torch.device(device)).type == "cuda":
            torch.cuda.set_device(process_device() if device.index is None else device)
        # Decoding a cohort can keep one process waiting for another far beyond the default limit.
        dist.init_process_group(
            "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo", timeout=timedelta(hours=3)
        )


def leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
