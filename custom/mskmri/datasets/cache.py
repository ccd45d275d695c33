"""The training cache: each exam is decoded and resized once. It holds patients' pixels, for its owner's eyes only.

An exam has a JSON file, named after its path and preprocessing, that leads to a folder, named after the resulting
pixels. So what was computed from those pixels outlives a `chmod`, a `touch` or a move of the exam's files.
"""

from __future__ import annotations

import hashlib
import io
import math
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mskmri import __version__, distributed
from mskmri.console import log, progress
from mskmri.datasets import upkeep
from mskmri.datasets.loading import exam_loader, spare_workers
from mskmri.datasets.prepared import Facts, Refusal, prepare
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import digest, read_json, replacing, state_of, write_json
from mskmri.io.volume_files import with_data_file
from mskmri.io.walk import files_in
from mskmri.outputs import cache_folder

_PIXELS = "pixels.npz"
_REVISION = 2  # raised when the same files, within one version, come to give other pixels
_SAMPLE = 8  # exams, from which the size of the rest is estimated


@dataclass
class Entry:
    record: Record
    facts: Facts
    name: str  # of its folder: a hash of its pixels, so no machine's cache can serve stale ones
    group: int = 0  # shared by the exams of one patient, and by those with the same pixels


def save_arrays(path: Path, **arrays: Any) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, durable=False) as scratch:
        scratch.touch(mode=0o600)
        np.savez(content := io.BytesIO(), **arrays)  # its own writer would not say why a write failed
        scratch.write_bytes(content.getbuffer())


def load_arrays(path: Path) -> dict[str, torch.Tensor] | None:
    """None if the file is missing or damaged."""
    try:
        with np.load(path) as arrays:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
    except Exception:  # zipfile and NumPy each have their own kinds
        return None


class ExamCache:
    """Keeps what `preprocessing` makes of each exam, until the exam's files or `settings` change.

    Files are written whole and then renamed, so any number of runs can share one cache.

    Args:
        settings: the preprocessing as JSON.
        cache_dir: where its own folder, `mskmri-cache`, lies. By default, in the user's cache folder.
        embedded: an exam whose pixels have made way for its embeddings need not be decoded again.
    """

    def __init__(
        self, preprocessing: Any, settings: Any, cache_dir: str | os.PathLike | None = None, embedded: bool = False
    ) -> None:
        self.preprocessing, self.cache_dir, self.embedded = preprocessing, cache_dir, embedded
        self.settings = digest(__version__, _REVISION, [field.name for field in fields(Facts)], settings)
        loader = getattr(preprocessing, "transforms", [preprocessing])[0]
        self._paths: Callable[[Path], list[Path]] | None = getattr(loader, "paths", None)

    @cached_property
    def folder(self) -> Path:
        return cache_folder(self.cache_dir)

    def fill(self, records: Sequence[Record]) -> list[Entry | Refusal]:
        """Decode whatever is new or has changed. Processes under `torchrun` share the work."""
        if not records:
            return []
        own = range(distributed.rank(), len(records), distributed.world_size())
        found: dict[int, Entry | Refusal | None] = {i: self._find(records[i]) for i in own}
        missing = [i for i in own if found[i] is None]
        found |= {i: self.decode(records[i]) for i in missing[:: len(missing) // _SAMPLE + 1]}
        missing = [i for i in missing if found[i] is None]
        distributed.on_first_process(lambda: self._make_room([records[i] for i in missing], list(found.values())))
        decoded = exam_loader(_Decoding(self, [records[i] for i in missing]), num_workers=spare_workers(len(missing)))
        found |= dict(zip(missing, progress(decoded, "Reading exams"), strict=True))
        results: dict[int, Any] = {i: item for part in distributed.gather(found) for i, item in part.items()}
        for i, record in enumerate(records):
            results[i].record = record  # not the copy that came back from a worker
        return [results[i] for i in range(len(records))]

    def _make_room(self, missing: Sequence[Record], found: Sequence[Entry | Refusal | None]) -> None:
        upkeep.sweep(self.folder, keep={self._index(record).name for record in missing})
        sizes = [2 * sum(own.facts.lengths) * math.prod(own.facts.size) for own in found if isinstance(own, Entry)]
        new = sum(not self._index(record).exists() for record in missing) * distributed.world_size()
        upkeep.require_room(self.folder, new * sum(sizes) / max(1, len(sizes)), "exams")

    def report(self) -> None:
        size = upkeep.size_of(self.folder) / 1e6
        log.info(
            f"Cache: {self.folder} ({size:,.0f} MB). It holds patients' pixels; `mskmri cache --clear` empties it."
        )

    def pixels(self, entry: Entry) -> torch.Tensor:
        """(1, S, H, W), mostly in float16. An entry that is gone, or lies on another machine, is decoded again."""
        if (stored := load_arrays(self.folder / entry.name / _PIXELS)) is None:
            cache_folder(self.cache_dir)
            again = self.decode(entry.record, anew=True)
            if isinstance(again, Entry) and again.facts.fingerprint == entry.facts.fingerprint:
                stored = load_arrays(self.folder / again.name / _PIXELS)
            if stored is None:
                raise UserError(f"{entry.record.image} has changed or cannot be cached. Start the run again.")
        return stored["pixels"]

    def drop_pixels(self, entry: Entry) -> None:
        (self.folder / entry.name / _PIXELS).unlink(missing_ok=True)

    def decode(self, record: Record, anew: bool = False) -> Entry | Refusal:
        index, signature = self._index(record), self._signature(record)
        if isinstance(exam := prepare(self.preprocessing, record), Refusal):
            return exam
        pixels = np.ascontiguousarray(exam.image.numpy(), np.float16 if exam.facts.peak < 1000 else np.float32)
        entry = Entry(
            record, exam.facts, digest(hashlib.sha256(pixels.data).hexdigest(), pixels.shape, exam.facts.lengths)
        )
        with suppress(OSError, ValueError, KeyError):
            if (outdated := read_json(index)["name"]) != entry.name:
                shutil.rmtree(self.folder / Path(outdated).name)
        try:
            if anew or not self._holds(entry.name):
                save_arrays(self.folder / entry.name / _PIXELS, pixels=pixels)
            about = {"name": entry.name, "signature": signature, "source": str(record.image.resolve())}
            write_json(index, about | {"version": __version__, "facts": asdict(exam.facts)}, private=True)
        except OSError as error:
            return Refusal(record, f"it cannot be cached ({error.strerror}). Free space, or give --cache_dir.")
        return entry

    def _holds(self, name: str) -> bool:
        return any((self.folder / name).glob("[!.]*.npz" if self.embedded else _PIXELS))

    def _find(self, record: Record) -> Entry | None:
        with suppress(OSError, ValueError, KeyError):
            stored = read_json(index := self._index(record))
            if stored["signature"] == self._signature(record) and self._holds(stored["name"]):
                index.touch()  # it is in use
                return Entry(record, Facts(**stored["facts"]), stored["name"])
        return None

    def _index(self, record: Record) -> Path:
        name = digest(self.settings, record.image.resolve(), record.series, record.side, record.files)
        return self.folder / f"{name}.json"

    def _signature(self, record: Record) -> str:
        states = []
        with suppress(OSError, UserError):  # decoding will report it
            for path in self._paths(record.image) if self._paths else [record.image]:
                beside = with_data_file(path) if path.suffix == ".nhdr" else []
                for file in record.files or beside or files_in(path):
                    states.append((file.name, *state_of(file)))
        return digest(states)


@dataclass
class _Decoding:
    cache: ExamCache
    records: Sequence[Record]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Entry | Refusal:
        return self.cache.decode(self.records[index])
