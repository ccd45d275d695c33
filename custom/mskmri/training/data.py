"""Training data: cached exams or their cached embeddings, and the order they come in."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.data import Dataset

from mskmri import distributed
from mskmri.console import progress
from mskmri.datasets.cache import Entry, ExamCache, load_array, save_array
from mskmri.datasets.cohort import Cohort
from mskmri.files import digest
from mskmri.networks.classifier import ExamClassifier


def frozen_digest(network: ExamClassifier) -> str:
    """A hash of the frozen backbones, which neither a checkpoint nor an embedding holds."""
    weights = hashlib.sha256()
    for encoder in filter(lambda encoder: encoder.freeze, network.encoders()):
        weights.update(repr(encoder).encode())
        for tensor in encoder.state_dict().values():
            weights.update(tensor.cpu().contiguous().numpy().tobytes())
    return weights.hexdigest()


class CachedExams(Dataset):
    """Items are {"image": (S, C, H, W), "lengths", "label", "index"}, read from disk each time.

    Args:
        embeddings: if given, "image" holds the frozen backbone's feature maps in place of the slices.
    """

    def __init__(self, data: Sequence[Entry], cache: ExamCache, embeddings: EmbeddingCache | None = None) -> None:
        super().__init__(data)
        self.cache, self.embeddings = cache, embeddings

    def _transform(self, index: int) -> dict[str, Any]:
        entry = self.data[index]
        image = self.embeddings.maps(entry) if self.embeddings else self.cache.pixels(entry).transpose(0, 1)
        return {"image": image, "lengths": entry.facts.lengths, "label": entry.record.label, "index": index}


class EmbeddingCache:
    """A frozen backbone's feature maps, kept beside the exams until they or the weights change."""

    def __init__(self, cohort: Cohort, network: ExamClassifier, device: torch.device | str) -> None:
        self.cohort, self.network, self.device = cohort, network, torch.device(device)
        self.key = frozen_digest(network)

    def fill(self) -> None:
        entries = self.cohort.part("train") + self.cohort.part("val")
        for share in (entries[distributed.rank() :: distributed.world_size()], entries):
            for entry in progress([entry for entry in share if not self._path(entry).exists()], "Embedding exams"):
                self.maps(entry)
            distributed.gather(None)  # what is still missing after this lies on another machine
        self.cohort.cache.report()

    def maps(self, entry: Entry) -> torch.Tensor:
        if (stored := load_array(self._path(entry))) is None:
            slices = self.cohort.cache.pixels(entry).transpose(0, 1).to(self.device).float()
            with torch.no_grad():
                maps = self.network.features(slices, torch.tensor([entry.facts.lengths]))
            stored = maps.permute(0, 2, 3, 1).contiguous().float().cpu()
            save_array(self._path(entry), stored.numpy())
        return stored.permute(0, 3, 1, 2)

    def _path(self, entry: Entry) -> Path:
        return self.cohort.cache.folder / f"{digest(self.key, entry.name)}.npy"


class EmbedExams:
    """A handler that fills an `EmbeddingCache` when training starts."""

    def __init__(self, embeddings: EmbeddingCache) -> None:
        self.embeddings = embeddings

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self.embeddings.fill)


class ExamBatches:
    """A batch sampler in which one batch is one update, shared among the processes under `torchrun`.

    Args:
        batch_size: exams per update over all processes, raised if need be to one for each.
        seed: None keeps the exams in order.
    """

    def __init__(self, dataset: Sequence, batch_size: int, seed: int | None = None) -> None:
        self.count, self.seed, self.epoch = len(dataset), seed, 1
        self.batch_size = max(batch_size, distributed.world_size())

    def random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed or 0, self.epoch, *purpose])

    def __len__(self) -> int:
        return -(-self.count // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        order = list(range(self.count)) if self.seed is None else self.random(0).permutation(self.count).tolist()
        for start in range(0, self.count, self.batch_size):
            batch = order[start : start + self.batch_size]
            yield batch[distributed.rank() :: distributed.world_size()] or batch[:1]  # a filler, of weight 0

    def exam_weight(self, iteration: int) -> float:
        """What each of this process's exams counts for, so that DDP's mean over processes is the mean over exams."""
        size = min(self.batch_size, self.count - (iteration - 1) % len(self) * self.batch_size)
        return distributed.world_size() / size if distributed.rank() < size else 0.0


class SeedEpochs:
    """A handler that draws each epoch's order and random numbers from the seed and the epoch alone.

    That is why a resumed run repeats an unbroken one.
    """

    def __init__(self, batches: ExamBatches) -> None:
        self.batches = batches

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self)

    def __call__(self, engine: Engine) -> None:
        self.batches.epoch = engine.state.epoch
        torch.manual_seed(int(self.batches.random(1, distributed.rank()).integers(2**63)))
