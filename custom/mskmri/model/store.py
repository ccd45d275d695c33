"""Putting a model into a bundle so that a crash at any moment leaves either the earlier model or the new one.

The new files are written to a scratch folder. Renaming that to `.incoming` commits them. Whoever holds the bundle's
lock next, usually the same call, moves them into place.
"""

from __future__ import annotations

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from mskmri.errors import UserError
from mskmri.files import file_sha256
from mskmri.outputs import OutputFolder

BUNDLE_PARTS = ("configs", "docs", "scripts", "LICENSE")
MODEL_FILES = ("models/model.pt", "models/model.json", "models/split.csv", "models/dataset.json")
EXPORTS = ("models/model.ts", "models/model.onnx", "models/model.int8.onnx", "export/*")
_INCOMING, _PREVIOUS = "models/.incoming", "models/previous"
_PATIENCE_SECONDS = 5  # of a reader that may not take the lock, for a save to finish


def stamp() -> str:
    """A name that sorts by time."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{nanoseconds // 1000:06d}"


def _files(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _parts(bundle: Path) -> list[Path]:
    """All but the models and what runs have left."""
    paths = [path for part in BUNDLE_PARTS for path in (bundle / part, *(bundle / part).rglob("*"))]
    return [path.relative_to(bundle) for path in paths if path.is_file() and path.suffix != ".pyc"]


def copy_bundle(source: Path, target: Path) -> None:
    for name in _parts(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def _says(path: Path, word: bytes) -> bool:
    return path.is_file() and word in path.read_bytes()


def require_room(bundle: Path, source: Path) -> None:
    """Refuse a folder in which saving a model would replace files that are not an mskmri bundle's."""
    taken = [] if _says(bundle / "models/model.json", b"weights_sha256") else list(map(Path, MODEL_FILES))
    if not _says(bundle / "configs/train.json", b"mskmri."):
        present = [name for name in _parts(source) if (bundle / name).exists()]
        taken += [name for name in present if (bundle / name).read_bytes() != (source / name).read_bytes()]
    folder = OutputFolder(bundle)
    folder.require_free(*(name.as_posix() for name in taken))
    folder.open()
    if not os.access(bundle, os.W_OK):
        raise UserError(f"nothing can be written to {bundle}. Give --output_dir.")


@contextmanager
def locked(bundle: Path) -> Iterator[None]:
    """Nobody else saves or reads the bundle's model meanwhile. One thread may nest these."""
    with ExitStack() as held:
        try:
            if (bundle / "models").is_dir():
                held.enter_context(FileLock((bundle / "models/.lock").resolve(), is_singleton=True))
                _move_into_place(bundle)
        except OSError:
            if os.access(bundle / "models", os.W_OK) and (bundle / _INCOMING).exists():
                raise
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while (bundle / _INCOMING).exists() and time.monotonic() < deadline:
                time.sleep(0.01)
        yield


def earlier_models(bundle: Path) -> list[Path]:
    """The folders of replaced models, the latest first."""
    return sorted((bundle / _PREVIOUS).glob("[0-9]*"), reverse=True)


@contextmanager
def publishing(bundle: Path) -> Iterator[Path]:
    """Yield a scratch bundle whose files then replace those of `bundle`.

    What they replace is kept in `models/previous/<time>/`, and so are the exports of the earlier model.
    """
    scratch = bundle / "models" / f".{uuid.uuid4().hex[:8]}"
    (scratch / "models").mkdir(parents=True)
    try:
        yield scratch
        with locked(bundle):
            _set_earlier_aside(bundle, scratch)
            scratch.rename(bundle / _INCOMING)
            _move_into_place(bundle)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _set_earlier_aside(bundle: Path, scratch: Path) -> None:
    """Link what will be replaced into the scratch bundle, so that it arrives whole with the commit, or not at all."""
    folder, previous = OutputFolder(bundle), scratch / _PREVIOUS / stamp()
    replaced = []
    for name in _files(scratch):
        if name.parts[0] == "models":
            folder.record(name.as_posix(), file_sha256(scratch / name))
        elif (bundle / name).exists() and (bundle / name).read_bytes() == (scratch / name).read_bytes():
            (scratch / name).unlink()
            continue
        if (bundle / name).exists():
            replaced.append(name)
    exports = list(map(Path, folder.matching(*EXPORTS)))
    for name in replaced + exports:
        target = previous / (name.name if name.parts[0] == "models" else name)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(bundle / name)
        except OSError:  # a file system without links
            shutil.copy2(bundle / name, target)
    (scratch / ".outdated").write_text("".join(f"{name.as_posix()}\n" for name in exports), encoding="utf-8")
    if previous.exists():
        folder.record(previous.relative_to(scratch).as_posix(), None)


def _move_into_place(bundle: Path) -> None:
    if not (incoming := bundle / _INCOMING).exists():
        return
    for earlier in (incoming / _PREVIOUS).glob("*"):
        (bundle / _PREVIOUS).mkdir(exist_ok=True)
        earlier.rename(bundle / _PREVIOUS / earlier.name)
    with suppress(FileNotFoundError):
        for name in (incoming / ".outdated").read_text(encoding="utf-8").splitlines():
            (bundle / name).unlink(missing_ok=True)
            OutputFolder(bundle).prune(name)
        (incoming / ".outdated").unlink()
    for path in _files(incoming):
        (bundle / path).parent.mkdir(parents=True, exist_ok=True)
        (incoming / path).replace(bundle / path)
    shutil.rmtree(incoming)
