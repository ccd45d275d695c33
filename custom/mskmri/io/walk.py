"""Listing the files under a folder: each once, and none that is clutter, a result of ours, or not a file at all."""

from __future__ import annotations

import os
import tempfile
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mskmri.errors import UserError
from mskmri.io.volume import MAX_FILES, MAX_UNPACKED_BYTES
from mskmri.outputs import MARKER, written_in


class Listed(NamedTuple):
    path: Path
    names: list[str]  # of its files, sorted. A link that leads nowhere counts, so that it can be reported
    has_results: bool = False  # we have written into it
    has_links: bool = False  # to folders, which may have been listed elsewhere


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def walk(root: Path) -> Iterator[Listed]:
    """Each folder, after its parent. Linked folders come last, and are left out if they were seen or lead upwards."""
    waiting, seen, ours = deque([root]), set[Path](), set[Path]()
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        if real in seen or (folder != root and root.resolve().is_relative_to(real)):
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            yield Listed(folder, [])  # reading it as an exam gives the cause
            continue
        is_marked = any(entry.name == MARKER for entry in entries)
        if is_marked:
            ours.update(folder / name for name in written_in(folder))
        if folder in ours and folder != root:
            continue
        entries = [entry for entry in entries if not is_clutter(entry.name)]
        theirs = [entry for entry in entries if not ours or Path(entry) not in ours]
        folders = [entry for entry in theirs if _is_folder(entry)]
        waiting.extendleft(Path(entry) for entry in reversed(folders) if not entry.is_symlink())
        waiting.extend(Path(entry) for entry in folders if entry.is_symlink())
        names = [entry.name for entry in theirs if _is_file(entry)]
        has_results = is_marked or len(theirs) < len(entries)
        yield Listed(folder, names, has_results, any(entry.is_symlink() for entry in folders))


def _is_folder(entry: os.DirEntry) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112 - it never raises


def _is_file(entry: os.DirEntry) -> bool:
    """False for a pipe or a device, which would block or never end."""
    if entry.is_symlink():
        return os.path.isfile(entry) or not os.path.exists(entry)  # noqa: PTH110, PTH113 - these never raise
    return entry.is_file()


def files_in(path: Path) -> list[Path]:
    """An exam's files in a stable order."""
    if not path.is_dir():
        if not path.is_file():
            raise UserError("it is a pipe or a device, not a file. Give a file or a folder")
        return [path]
    os.scandir(path).close()  # raises if it cannot be listed
    found: list[Path] = []
    for folder in walk(path):
        found += [folder.path / name for name in folder.names]
        if len(found) > MAX_FILES:
            raise UserError(f"it holds more than {MAX_FILES:,} files, the limit for one exam. Give one study's folder")
    return found


@contextmanager
def opened(path: Path) -> Iterator[Path]:
    """`path` itself or, for a zip, a private scratch folder with its contents."""
    if path.suffix.lower() != ".zip" or not path.is_file():
        yield path
        return
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(prefix="mskmri-") as scratch:
        members = archive.infolist()
        if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise UserError(
                f"it unpacks to more than the limit of {MAX_FILES:,} files or {MAX_UNPACKED_BYTES >> 30} GiB. "
                "Zip one study at a time"
            )
        if len({member.filename for member in members}) < len(members):
            raise UserError("it holds several files under one name. Zip the study with its folders")
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise UserError("it uses a compression that cannot be unpacked within a bound. Zip it in the usual way")
        archive.extractall(scratch)  # drops "..", drives and leading slashes, and makes no links
        yield Path(scratch)
