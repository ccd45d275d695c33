"""Putting a model into a bundle so that a crash at any moment leaves either the earlier model or the new one.

The new files are written to a scratch folder. Renaming that to `.incoming` commits them. Whoever opens the bundle
next, usually the same call, moves them into place.
"""

from __future__ import annotations

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from mskmri.config.workflows import copy_bundle
from mskmri.errors import UserError
from mskmri.files import output_folder

MODEL_FILES = ("model.pt", "model.json", "split.csv", "dataset.json")
EXPORTS = ("model.ts", "model.onnx", "model.int8.onnx")
_INCOMING = ".incoming"


def stamp() -> str:
    """A name that sorts by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{time.time_ns() // 1000 % 10**6:06d}"


def require_writable(bundle: str | os.PathLike) -> None:
    """Find out before training, not after it."""
    output_folder(bundle)
    if not os.access(bundle, os.W_OK):
        raise UserError(f"nothing can be written to {bundle}. Give --output_dir.")


@contextmanager
def publishing(bundle: Path, source: Path | None = None) -> Iterator[Path]:
    """Yield a scratch bundle whose files then replace those of `bundle`.

    What they replace is kept in `models/previous/<time>/`, and so are the exports of the earlier model.

    Args:
        source: the bundle whose configs and docs are copied in first.
    """
    models = bundle / "models"
    scratch = models / f".{uuid.uuid4().hex[:8]}"
    (scratch / "models").mkdir(parents=True)
    try:
        if source:
            copy_bundle(source, scratch)
        yield scratch
        with FileLock(models / ".lock"):
            _move_into_place(bundle)
            _keep_earlier(bundle, scratch)
            scratch.rename(models / _INCOMING)
            _move_into_place(bundle)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def settle(models: Path) -> None:
    """Finish a publication that was cut short."""
    if (models / _INCOMING).exists():
        with FileLock(models / ".lock"):
            _move_into_place(models.parent)


def _files(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _keep_earlier(bundle: Path, scratch: Path) -> None:
    for name in _files(scratch):
        if (
            name.parts[0] != "models"
            and (bundle / name).exists()
            and (bundle / name).read_bytes() == (scratch / name).read_bytes()
        ):
            (scratch / name).unlink()
    replaced = {name for name in _files(scratch) if name.name != "metadata.json"}
    previous = bundle / "models/previous" / stamp()
    for name in replaced | {Path("models", name) for name in MODEL_FILES}:
        if (bundle / name).exists():
            target = previous / (name.name if name.parts[0] == "models" else name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(bundle / name, target)
    for path in (*(bundle / "models" / name for name in EXPORTS), bundle / "export"):
        if path.exists():
            previous.mkdir(parents=True, exist_ok=True)
            path.rename(previous / path.name)


def _move_into_place(bundle: Path) -> None:
    if (incoming := bundle / "models" / _INCOMING).exists():
        for name in _files(incoming):
            (bundle / name).parent.mkdir(parents=True, exist_ok=True)
            (incoming / name).replace(bundle / name)
        shutil.rmtree(incoming)
