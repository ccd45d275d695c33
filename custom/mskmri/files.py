"""Writing files so that a crash leaves the old version, and hashing them."""

from __future__ import annotations

import csv
import hashlib
import io
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_ABANDONED_SECONDS = 60
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name[-60:]}")
    try:
        yield scratch
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(folder: Path, *patterns: str) -> None:
    """Among these paths: the scratch files and folders that a killed process has left."""
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        if re.fullmatch(r"\.[0-9a-f]{8}(-.+)?", path.name):
            with suppress(OSError):  # it has just been renamed
                if time.time() - max(own.stat().st_mtime for own in (path, *path.rglob("*"))) > _ABANDONED_SECONDS:
                    (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def state_of(path: Path) -> tuple[int, int, int]:
    """Changes when the file does. On Windows the last of these is when it was made."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def write_json(path: Path, content: Any, *, private: bool = False) -> None:
    """A `private` file belongs to the cache: it is readable by its owner only, and not worth waiting for the disk."""
    with replacing(path, durable=not private) as scratch:
        scratch.touch(mode=0o600 if private else 0o666)
        scratch.write_text(json.dumps(content, indent=4, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def as_text(row: Mapping[str, Any]) -> dict[str, Any]:
    """Put an apostrophe before each string that a spreadsheet would run as a formula."""
    return {k: f"'{v}" if isinstance(v, str) and v.startswith(_FORMULA_STARTS) else v for k, v in row.items()}


def csv_text(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()) -> str:
    """By default, every key of any row is a column."""
    rows, text = list(rows), io.StringIO()
    writer = csv.DictWriter(text, columns or list({key: None for row in rows for key in row}), extrasaction="ignore")
    writer.writerow(as_text({name: name for name in writer.fieldnames}))
    writer.writerows(map(as_text, rows))
    return text.getvalue()


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(csv_text(rows, columns).encode(errors="replace"))


def read_csv(path: Path) -> list[dict[str, str]]:
    """The rows that `write_csv` was given, as text."""
    with path.open(newline="", encoding="utf-8") as file:
        return [
            {
                key: text[1:] if text[:1] == "'" and text[1:].startswith(_FORMULA_STARTS) else text
                for key, text in row.items()
            }
            for row in csv.DictReader(file)
        ]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*parts: Any) -> str:
    """A short stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def shipped(name: str) -> Path:
    """The `bundles` or `configs` folder: inside the package when installed, at the top of a checkout otherwise."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parents[1] / name
