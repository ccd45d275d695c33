"""Training data: cached exams or their cached embeddings, the order they come in, and their augmentation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.transforms import Compose, MapTransform, Transform

from mskmri import distributed
from mskmri.datasets.cache import Entry, ExamCache
from mskmri.errors import UserError
from mskmri.model.building import steps_of
from mskmri.training.embeddings import EmbeddingCache


class CachedExams(Dataset):
    """Items have "image" (1, S, H, W), "label", and what the step needs besides. They are read from disk each time.

    Args:
        embeddings: if given, items have the frozen backbone's "maps" in place of an image.
    """

    def __init__(self, data: Sequence[Entry], cache: ExamCache, embeddings: EmbeddingCache | None = None) -> None:
        super().__init__(data)
        self.cache, self.embeddings = cache, embeddings

    def _transform(self, index: int) -> dict[str, Any]:
        entry = self.data[index]
        item: dict[str, Any] = {
            "label": entry.record.label,
            "labels": entry.record.labels,
            "index": index,
            "name": entry.record.exam,
        }
        item |= {"lengths": entry.facts.lengths, "is_study": bool(entry.facts.parts)}
        if self.embeddings:
            return item | {"maps": self.embeddings.maps(entry)}
        return item | {"image": self.cache.pixels(entry)}


class ExamBatches:
    """A batch sampler in which one batch is one update, shared among the processes under `torchrun`.

    Every random number follows from the seed and the epoch alone. That is why a resumed run repeats an unbroken one.

    Args:
        batch_size: exams per update over all processes, raised if need be to one for each.
        seed: None keeps the exams in order.
    """

    def __init__(self, count: int, batch_size: int, seed: int | None = None) -> None:
        self.count, self.seed, self.epoch = count, seed, 1
        self.batch_size = max(batch_size, distributed.world_size())

    def random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed or 0, self.epoch, *purpose])

    def start(self, epoch: int) -> None:
        self.epoch = epoch
        torch.manual_seed(int(self.random(1, distributed.rank()).integers(2**63)))

    def __len__(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        order = list(range(self.count)) if self.seed is None else self.random(0).permutation(self.count).tolist()
        for start in range(0, self.count, self.batch_size):
            batch = order[start : start + self.batch_size]
            yield batch[distributed.rank() :: distributed.world_size()] or batch[:1]  # a filler, of weight 0

    def exam_weight(self, iteration: int) -> float:
        """What each of this process's exams counts for, so that DDP's mean over processes is the mean over exams."""
        size = min(self.batch_size, self.count - (iteration - 1) % len(self) * self.batch_size)
        return distributed.world_size() / size if distributed.rank() < size else 0.0


class Augmentation:
    """Applies any MONAI transform, of dictionaries or of arrays, to one stack (1, S, H, W) with a given seed."""

    def __init__(self, transform: Callable) -> None:
        self.transform = Compose(transform if isinstance(transform, list) else [transform])
        steps = steps_of(self.transform)
        self.takes_arrays = any(isinstance(step, Transform) and not isinstance(step, MapTransform) for step in steps)
        if self.takes_arrays and any(isinstance(step, MapTransform) for step in steps):
            raise UserError("augmentation mixes dictionary and array transforms. Use those whose names end in d.")

    def __call__(self, stack: torch.Tensor, seed: int) -> torch.Tensor:
        self.transform.set_random_state(seed)
        changed = self.transform(stack) if self.takes_arrays else self.transform({"image": stack})["image"]
        return torch.as_tensor(changed).as_subclass(torch.Tensor).float()
