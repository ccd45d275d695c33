"""Keeping the cache small: what is outdated goes, and a run that would not fit stops early."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mskmri import __version__
from mskmri.console import log
from mskmri.errors import UserError
from mskmri.files import read_json, remove_scratch
from mskmri.outputs import cache_folder

UNUSED_DAYS = 30
DOWNLOADS = "dicomweb"
_SETTLED_SECONDS = 600  # for which a new folder may lack its JSON file
_SPARE = 1.1
_OURS = re.compile(r"[0-9a-f]{32}([.-].*)?")


def size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # another run's scratch file
                size += Path(parent, name).stat().st_size
    return size


def require_room(folder: Path, size: float, what: str) -> None:
    if (free := shutil.disk_usage(folder).free) < size * _SPARE:
        raise UserError(
            f"caching the {what} needs about {size / 1e9:.2g} GB in {folder}, which has {free / 1e9:.2g} GB free. "
            "Give --cache_dir on a larger disk, lower --image_size, or run `mskmri cache --clear`."
        )
    if size > 1e9:
        log.info(f"Caching the {what} takes about {size / 1e9:.1f} GB, of {free / 1e9:.0f} GB that are free.")


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return 0


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sweep(folder: Path, keep: Collection[str] = (), *, look_for_sources: bool = False) -> None:
    """Remove what kills have left, what another release made, and what has long been unused.

    Args:
        keep: the JSON files of exams that are about to be read.
        look_for_sources: also remove the exams whose files are gone. They may only be on a disk that is not mounted.
    """
    remove_scratch(folder, ".*", "*/.*")
    wanted, month = set(), UNUSED_DAYS * 24 * 3600
    for index in filter(lambda path: _OURS.fullmatch(path.name), folder.glob("*.json")):
        with suppress(OSError, ValueError, KeyError):
            stored = read_json(index)
            is_gone = look_for_sources and not Path(stored["source"]).exists()
            if stored["version"] == __version__ and not is_gone and (index.name in keep or _age(index) < month):
                wanted |= {index.name, stored["name"]}
    settled = 0 if look_for_sources else _SETTLED_SECONDS
    for path in folder.iterdir():
        is_recent = _age(path) < (month if path.name.endswith(".nii.gz") else settled)
        if _OURS.fullmatch(path.name) and path.name not in wanted and not is_recent:
            _remove(path)
    for path in [*folder.glob("*/embedding-*"), *folder.glob(f"{DOWNLOADS}/*")]:
        if _age(path) > month:
            _remove(path)


def manage(cache_dir: Path | None, clear: bool) -> str:
    """`mskmri cache`. Returns what to say."""
    if cache_dir and not cache_dir.expanduser().is_dir():
        raise UserError(f"{cache_dir}: no such folder. Check --cache_dir.")
    folder = cache_folder(cache_dir)
    before = size_of(folder)
    sweep(folder, look_for_sources=True)
    if clear:
        for path in folder.iterdir():
            if _OURS.fullmatch(path.name) or path.name in (DOWNLOADS, "headers.sqlite"):
                _remove(path)
    after, exams = size_of(folder), len(list(folder.glob("[!.]*.json")))
    embeddings = sum(path.stat().st_size for path in folder.glob("*/embedding-*"))
    return (
        f"{folder} holds {after / 1e6:,.0f} MB for {exams} prepared exams, of which embeddings are "
        f"{embeddings / 1e6:,.0f} MB.\n"
        f"Removed {max(0, before - after) / 1e6:,.0f} MB{'' if clear else ' that were outdated'}."
    )
