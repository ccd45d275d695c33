"""A frozen backbone's feature maps, kept in the cache until the exam or the weights change."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from mskmri import distributed
from mskmri.console import progress
from mskmri.datasets import upkeep
from mskmri.datasets.cache import Entry, ExamCache, load_arrays, save_arrays
from mskmri.devices import exact_float32
from mskmri.networks.classifier import ExamClassifier
from mskmri.networks.familiarity import summaries


def frozen_digest(network: ExamClassifier) -> str:
    """A hash of the frozen backbones and stages, which neither a checkpoint nor an embedding holds."""
    weights = hashlib.sha256()
    for encoder in filter(lambda encoder: encoder.freeze, network.encoders()):
        weights.update(repr(encoder).encode())
        for tensor in encoder.state_dict().values():
            weights.update(tensor.cpu().contiguous().numpy().tobytes())
    for encoder in filter(lambda encoder: not encoder.freeze, network.encoders()):
        for tensor in filter(lambda parameter: not parameter.requires_grad, encoder.parameters()):
            weights.update(tensor.cpu().contiguous().numpy().tobytes())
    return weights.hexdigest()


class EmbeddingCache:
    """Each channel of an exam's maps is kept in 256 steps over its own range. `key` stands for the weights."""

    def __init__(self, cache: ExamCache, network: ExamClassifier, key: str) -> None:
        self.cache, self.network, self.name = cache, network, f"embedding-{key[:32]}.npz"

    def fill(self, entries: Sequence[Entry], keep_pixels: bool) -> None:
        for entry in entries:
            with suppress(FileNotFoundError):
                os.utime(self._path(entry))  # it is in use
        for share in (entries[distributed.rank() :: distributed.world_size()], entries):
            missing = [entry for entry in share if not self._path(entry).exists()]
            for entry in progress(missing, "Embedding exams"):
                self._stored(entry)
                if entry is missing[0]:
                    self._require_room(missing, keep_pixels)
                if not keep_pixels:
                    self.cache.drop_pixels(entry)
            distributed.gather(None)  # what is still missing after this lies on another machine

    def _require_room(self, missing: Sequence[Entry], keep_pixels: bool) -> None:
        rows, columns = missing[0].facts.size
        per_slice = self._path(missing[0]).stat().st_size / sum(missing[0].facts.lengths)
        per_slice -= 0 if keep_pixels else 2 * rows * columns
        slices = sum(sum(entry.facts.lengths) for entry in missing[1:]) * distributed.world_size()
        upkeep.require_room(self.cache.folder, per_slice * slices, "embeddings")

    def maps(self, entry: Entry) -> torch.Tensor:
        stored = self._stored(entry)
        return stored["levels"].float().mul_(stored["step"]).add_(stored["low"]).permute(0, 3, 1, 2)

    def summaries(self, entry: Entry) -> list[torch.Tensor]:
        """Of the pixels and the maps before they were rounded."""
        stored = self._stored(entry)
        return [stored["texture"], stored["features"]]

    def _stored(self, entry: Entry) -> dict[str, torch.Tensor]:
        if (stored := load_arrays(self._path(entry))) is None:
            stored = {name: tensor.cpu().contiguous() for name, tensor in self._embed(entry).items()}
            save_arrays(self._path(entry), **{name: tensor.numpy() for name, tensor in stored.items()})
        return stored

    @torch.no_grad()
    def _embed(self, entry: Entry) -> dict[str, torch.Tensor]:
        slices = self.cache.pixels(entry).transpose(0, 1).to(self.network.device).float()
        with exact_float32():
            maps = self.network.features(slices, lengths := torch.tensor([entry.facts.lengths])).float()
            texture, features = summaries(slices, maps, lengths)
        maps = maps.permute(0, 2, 3, 1)
        low = maps.amin(dim=(0, 1, 2))
        step = ((maps.amax(dim=(0, 1, 2)) - low) / 255).clamp(min=1e-12)
        levels = ((maps - low) / step).round_().byte()
        return {"levels": levels, "low": low, "step": step, "texture": texture, "features": features}

    def _path(self, entry: Entry) -> Path:
        return self.cache.folder / entry.name / self.name
