"""The training cache: each exam is decoded and resized once. It holds patients' pixels, for its owner's eyes only."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch

from mskmri import __version__, distributed
from mskmri.console import log, progress
from mskmri.data.exam import files_in
from mskmri.data.loading import exam_loader, spare_workers
from mskmri.data.prepared import Facts, Refusal, prepare
from mskmri.data.records import Record
from mskmri.errors import UserError
from mskmri.files import digest, read_json, replacing, write_json


@dataclass
class Entry:
    record: Record
    facts: Facts
    name: str  # of its files: the same for one exam under one preprocessing
    signature: str  # changes with the exam's files


def save_array(path: Path, array: np.ndarray) -> None:
    with replacing(path, durable=False) as scratch:
        scratch.touch(mode=0o600)
        np.save(scratch, array)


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
        cache_dir: by default, the user's cache folder.
    """

    def __init__(self, preprocessing: Any, settings: Any, cache_dir: str | os.PathLike | None = None) -> None:
        self.preprocessing, self.settings = preprocessing, digest(__version__, settings)
        self.folder = Path(cache_dir or platformdirs.user_cache_dir("mskmri")).expanduser() / "exams"
        loader = getattr(preprocessing, "transforms", [preprocessing])[0]
        self._paths: Callable[[Path], list[Path]] | None = getattr(loader, "paths", None)

    def fill(self, records: Sequence[Record]) -> list[Entry | Refusal]:
        """Decode whatever is new or has changed. Processes under `torchrun` share the work."""
        if not records:
            return []
        try:
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self.folder.chmod(0o700)
        except OSError as error:
            raise UserError(
                f"the cache cannot be kept in {self.folder} ({error.strerror}). Give --cache_dir."
            ) from None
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
        """(1, S, H, W) in float16. An entry that is gone, or lies on another machine, is decoded again."""
        path = self.folder / f"{entry.name}.npy"
        if (pixels := load_array(path)) is None:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if isinstance(result := self.decode(entry.record), Refusal):
                raise UserError(f"{entry.record.image} has changed during training: {result.reason}")
            pixels = torch.from_numpy(np.load(path))
        return pixels

    def decode(self, record: Record) -> Entry | Refusal:
        name, signature = self._name(record), self._signature(record)
        if isinstance(exam := prepare(self.preprocessing, record), Refusal):
            return exam
        try:
            save_array(self.folder / f"{name}.npy", exam.image.half().numpy())
            write_json(
                self.folder / f"{name}.json", {"signature": signature, "facts": asdict(exam.facts)}, private=True
            )
        except OSError as error:
            return Refusal(record, f"it cannot be cached in {self.folder} ({error}). Free space, or give --cache_dir.")
        return Entry(record, exam.facts, name, signature)

    def _find(self, record: Record) -> Entry | None:
        name = self._name(record)
        with suppress(OSError, ValueError):
            stored = read_json(self.folder / f"{name}.json")
            if stored["signature"] == self._signature(record) and (self.folder / f"{name}.npy").exists():
                return Entry(record, Facts(**stored["facts"]), name, stored["signature"])
        return None

    def _name(self, record: Record) -> str:
        return digest(self.settings, record.image.resolve(), record.series, record.files)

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
