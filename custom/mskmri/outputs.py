"""Which files in a folder are ours. Only those are ever replaced, moved or deleted, or passed over among exams.

The folder's `.mskmri-output` has a JSON line for each file that was written: its name and the hash of its content. A
line without a hash stands for a folder that is ours as a whole, or for a file that is still growing.
"""

from __future__ import annotations

import fnmatch
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from mskmri.errors import UserError
from mskmri.files import csv_text, file_sha256, replacing

MARKER, _CACHE = ".mskmri-output", "mskmri-cache"
# Format 1 marked a folder without listing its files.
_FORMAT_1_RESULTS = (
    "predictions.csv", "metrics.json", "report.html", "exams.csv", "contact_sheet*.png", "comparison.*", "roc.p??",
    "figures/roc.p??", "figures/precision_recall.p??", "figures/confusion_matrix.p??", "figures/reliability.p??",
    "figures/training_*.p??", "heatmaps/*-????????.*", "*-????????-report.dcm", "*-????????-heatmap/*.dcm",
    "knee_phantoms", "shoulder_phantoms", "runs/*/split", "runs/*/fold*",
)  # fmt: skip
_FORMAT_1_EXPORTS = (
    "models/model.ts", "models/model.onnx", "models/model.int8.onnx", "export/model_card.md",
    "export/knee_acl_tslice.zip", "export/shoulder_rct_pavit.zip", "export/deploy/**/*.*", "export/deploy/**/LICENSE",
)  # fmt: skip

Written = dict[str, list[str | None]]  # each name's hashes, the latest last


def written_in(folder: Path) -> Written:
    written: Written = defaultdict(list)
    is_marked = (folder / MARKER).is_file()
    lines = (folder / MARKER).read_bytes().splitlines() if is_marked else []
    for line in lines:
        with suppress(ValueError):  # a line that a crash cut short
            name, content = json.loads(line)
            if ".." not in Path(name).parts and not Path(name).is_absolute():
                written[name].append(content)
    if written:
        return written
    patterns: tuple[str, ...] = _FORMAT_1_RESULTS if is_marked else ()
    if (folder / "export/deploy/app.yaml").is_file() and (folder / "models/model.json").is_file():
        patterns += _FORMAT_1_EXPORTS
    return {path.relative_to(folder).as_posix(): [None] for pattern in patterns for path in folder.glob(pattern)}


class OutputFolder:
    """A folder that may also hold the user's files. Names are relative to it. It is made by the first write."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)
        self._written = written_in(self.path)
        self._is_open = False

    def is_ours(self, name: str) -> bool:
        """Whether we wrote this, and nobody has changed it since."""
        path = self.path / name
        content = file_sha256(path) if path.is_file() else None
        if content not in self._written.get(name, []):
            self._written = written_in(self.path)
        known = self._written.get(name)
        return known is not None and not path.is_symlink() and (known[-1] is None or content in known)

    def require_free(self, *names: str) -> None:
        for name in names:
            if os.path.lexists(self.path / name) and not self.is_ours(name):
                raise UserError(
                    f"{self.path / name} was not written by mskmri, or has been changed since, so it is not replaced. "
                    "Move it, or choose another output folder."
                )

    def matching(self, *patterns: str) -> list[str]:
        """Our unchanged files with such names."""
        names = [name for pattern in patterns for name in fnmatch.filter(self._written, pattern)]
        return [name for name in names if (self.path / name).is_file() and self.is_ours(name)]

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a scratch path, which becomes the file `name` once the block has finished."""
        self.require_free(name)
        self.open()
        with replacing(self.path / name, durable=False) as scratch:
            yield scratch
            self.record(name, file_sha256(scratch))

    def write_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        with self.writing(name) as scratch:
            scratch.write_bytes(csv_text(rows).encode(errors="replace"))

    def claim(self, name: str) -> Path:
        """The path of a folder that will be ours as a whole, or of a file that will grow."""
        if not (self.path / name).is_dir() or set(os.listdir(self.path / name)) - {MARKER}:  # noqa: PTH208
            self.require_free(name)
        if self._written.get(name, [""])[-1] is not None:
            self.record(name, None)
        return self.path / name

    def remove(self, *patterns: str) -> None:
        for name in self.matching(*patterns):
            self.open()
            (self.path / name).unlink()
            self.prune(name)

    def prune(self, name: str) -> None:
        """Remove the folders that the file `name` has left empty."""
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()

    def record(self, name: str, content: str | None) -> None:
        self.open()
        self._append([(name, content)])
        self._written.setdefault(name, []).append(content)

    def open(self) -> None:
        """Make the folder, and list what format 1 left in it."""
        if self._is_open:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not (self.path / MARKER).exists() or not (self.path / MARKER).stat().st_size:
                earlier = {name: self.path / name for name in written_in(self.path)}
                hashes = [(name, file_sha256(path) if path.is_file() else None) for name, path in earlier.items()]
                self._append([(MARKER, None), *hashes])
        except OSError as error:
            raise UserError(
                f"nothing can be written to {self.path} ({error.strerror}). Choose another output folder."
            ) from None
        self._is_open = True

    def _append(self, lines: list[tuple[str, str | None]]) -> None:
        with (self.path / MARKER).open("a", encoding="ascii") as file:
            file.write("".join(f"\n{json.dumps(line)}" for line in lines))


def cache_folder(cache_dir: str | os.PathLike | None) -> Path:
    """Ours, inside `cache_dir` or the user's cache folder, and for its owner only."""
    folder = Path(cache_dir or platformdirs.user_cache_dir("mskmri")).expanduser()
    folder = folder if folder.name == _CACHE and (folder / MARKER).exists() else folder / _CACHE
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        OutputFolder(folder).claim(".").chmod(0o700)
    except OSError as error:
        raise UserError(f"the cache cannot be kept in {folder} ({error.strerror}). Give --cache_dir.") from None
    return folder
