"""Data loaders that leave items as they are: exams differ in length, so there is nothing to stack."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from mskmri.console import log

_MAX_WORKERS = 8
_SHARED_MEMORY, _SHARED_PER_WORKER = Path("/dev/shm"), 256 * 2**20


def _unchanged(item: Any) -> Any:
    return item


def exam_loader(
    dataset: Any,
    *,
    batches: Iterable[list[int]] | None = None,
    device: torch.device | str = "cpu",
    num_workers: int | None = None,
) -> DataLoader:
    """Yields single items or, with `batches`, lists of them.

    Args:
        device: where the network runs. Workers feed a GPU; on a CPU they would only take cores from the network.
            Embeddings get none either: one that is missing is computed again, which a worker cannot do on a GPU.
        num_workers: overrides that choice.
    """
    on_gpu = torch.device(device).type == "cuda"
    if num_workers is None:
        num_workers = (
            _that_fit(spare_workers(len(dataset))) if on_gpu and not getattr(dataset, "embeddings", None) else 0
        )
    batching: dict[str, Any] = {"batch_size": None} if batches is None else {"batch_sampler": batches}
    return DataLoader(
        dataset,
        **batching,
        collate_fn=_unchanged,
        num_workers=num_workers,
        persistent_workers=bool(num_workers) and batches is not None,
        pin_memory=on_gpu,
        generator=torch.Generator(),  # or each epoch would draw from the generator that dropout uses
    )


def _that_fit(workers: int) -> int:
    """Workers hand tensors over in shared memory, of which Docker gives 64 MB."""
    if not _SHARED_MEMORY.is_dir():
        return workers
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if (room := shutil.disk_usage(_SHARED_MEMORY).free // _SHARED_PER_WORKER // processes) < workers:
        log.info(f"Note: shared memory has room for {room} of {workers} loading processes. Give Docker --shm-size 4g.")
    return min(workers, room)


def spare_workers(exams: int) -> int:
    """As many processes as there are cores, if there are enough exams to repay starting them."""
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 0))  # torchrun leaves each process one thread
    workers = min(_MAX_WORKERS, (os.cpu_count() or 1) // sharing if sharing else torch.get_num_threads(), exams // 16)
    return workers if workers > 1 else 0
