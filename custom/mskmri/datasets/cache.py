"""The training cache: each exam is decoded and resized once. It holds patients' pixels, for its owner's eyes only."""

from __future__ import annotations

import io
import os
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
from mskmri.datasets.loading import exam_loader, spare_workers
from mskmri.datasets.prepared import Facts, Refusal, prepare
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import digest, read_json, replacing, write_json
from mskmri.io.walk import files_in
from mskmri.outputs import cache_folder


@dataclass
class Entry:
    record: Record
    facts: Facts
    name: str  # of its pixels' file. It changes with the exam's files, so no machine's cache can serve stale ones
    group: int = 0  # shared by the exams of one patient, and by those with the same pixels


def save_array(path: Path, array: np.ndarray) -> None:
    with replacing(path, durable=False) as scratch:
        scratch.touch(mode=0o600)
        np.save(content := io.BytesIO(), array)  # its own writer would not say why a write failed
        scratch.write_bytes(content.getbuffer())


def load_array(path: Path) -> torch.Tensor | None:
    """The array, or None if it is missing or was cut short."""
    try:
        return torch.from_numpy(np.load(path))
    except (OSError, ValueError, EOFError):
        return None


class ExamCache:
    """Keeps what `preprocessing` makes of each exam, until the exam's files or `settings` change.

    Files are written whole and then renamed, so any number of runs can share one cache.

    Args:
        settings: the preprocessing as JSON.
        cache_dir: where its own folder, `mskmri-cache`, lies. By default, in the user's cache folder.
    """

    def __init__(self, preprocessing: Any, settings: Any, cache_dir: str | os.PathLike | None = None) -> None:
        self.preprocessing, self.cache_dir = preprocessing, cache_dir
        self.settings = digest(__version__, [field.name for field in fields(Facts)], settings)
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
        decoded = exam_loader(_Decoding(self, [records[i] for i in missing]), num_workers=spare_workers(len(missing)))
        found |= dict(zip(missing, progress(decoded, "Reading exams"), strict=True))
        results: dict[int, Any] = {i: item for part in distributed.gather(found) for i, item in part.items()}
        for i, record in enumerate(records):
            results[i].record = record  # not the copy that came back from a worker
        return [results[i] for i in range(len(records))]

    def report(self) -> None:
        size = 0
        for file in os.scandir(self.folder):
            with suppress(FileNotFoundError):  # another run's scratch file
                size += file.stat().st_size
        log.info(f"Cache: {self.folder} ({size / 1e6:,.0f} MB). It holds patients' pixels; delete it at any time.")

    def pixels(self, entry: Entry) -> torch.Tensor:
        """(1, S, H, W), mostly in float16. An entry that is gone, or lies on another machine, is decoded again."""
        if (pixels := load_array(self.folder / f"{entry.name}.npy")) is None:
            cache_folder(self.cache_dir)
            again = self.decode(entry.record)
            if isinstance(again, Refusal) or again.facts != entry.facts:
                raise UserError(f"{entry.record.image} has changed or cannot be cached. Start the run again.")
            entry.name = again.name
            pixels = torch.from_numpy(np.load(self.folder / f"{entry.name}.npy"))
        return pixels

    def decode(self, record: Record) -> Entry | Refusal:
        index, signature = self._index(record), self._signature(record)
        if isinstance(exam := prepare(self.preprocessing, record), Refusal):
            return exam
        entry = Entry(record, exam.facts, f"{index.stem}-{signature}")
        with suppress(OSError, ValueError):
            if (outdated := read_json(index)["name"]) != entry.name:
                (self.folder / f"{outdated}.npy").unlink()
        try:
            save_array(
                self.folder / f"{entry.name}.npy",
                exam.image.numpy().astype(np.float16 if exam.facts.peak < 1000 else np.float32),
            )
            write_json(index, {"name": entry.name, "facts": asdict(exam.facts)}, private=True)
        except OSError as error:
            return Refusal(record, f"it cannot be cached ({error.strerror}). Free space, or give --cache_dir.")
        return entry

    def _find(self, record: Record) -> Entry | None:
        with suppress(OSError, ValueError):
            stored = read_json(index := self._index(record))
            name = f"{index.stem}-{self._signature(record)}"
            if stored["name"] == name and (self.folder / f"{name}.npy").exists():
                return Entry(record, Facts(**stored["facts"]), name)
        return None

    def _index(self, record: Record) -> Path:
        """The file with the facts of one exam under this preprocessing, and the name of its latest pixels."""
        return (
            self.folder
            / f"{digest(self.settings, record.image.resolve(), record.series, record.side, record.files)}.json"
        )

    def _signature(self, record: Record) -> str:
        states = []
        with suppress(OSError, UserError):  # decoding will report it
            for path in self._paths(record.image) if self._paths else [record.image]:
                beside = sorted(path.parent.glob(f"{path.stem}.*")) if path.suffix == ".nhdr" else []
                for file in record.files or beside or files_in(path):
                    state = file.stat()
                    states.append((file.name, state.st_size, state.st_mtime_ns, state.st_ctime_ns))
        return digest(states)


@dataclass
class _Decoding:
    cache: ExamCache
    records: Sequence[Record]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Entry | Refusal:
        return self.cache.decode(self.records[index])
