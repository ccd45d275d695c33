"""Finding the exams in a folder that has no table."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mskmri.console import log, some
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.io import formats
from mskmri.io.dicom import headers as dicom
from mskmri.io.exam import walk
from mskmri.io.geometry import PLANES

# Exams that cannot be read get a row that says so, where other files are passed over.
_UNREAD_SUFFIXES = (
    ".mha",
    ".mhd",
    ".img",
    ".mgz",
    ".par",
    ".npz",
    ".h5",
    ".mat",
    ".tar",
    ".tar.gz",
    ".tgz",
    ".7z",
    ".rar",
)
_MASK = re.compile(r"(?i)(?<![a-z])(masks?|seg|segmentations?|labels(tr|ts))(?![a-z])")


@dataclass
class _Folder:
    path: Path
    volumes: list[Path] = field(default_factory=list)
    dicoms: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # study -> file names
    images: list[Path] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)
    children: list[_Folder] = field(default_factory=list)
    # Of the whole subtree: one instance of each study, which shows when two folders are copies.
    studies: dict[str, str] = field(default_factory=dict)
    has_volumes: bool = False

    def files_of(self, study: str) -> list[Path]:
        own = [self.path / name for name in (*self.dicoms.get(study, []), *self.dicoms.get("", []))]
        return own + [file for child in self.children if study in child.studies for file in child.files_of(study)]


def _survey(root: Path, plane: str | None) -> _Folder:
    folders: dict[Path, _Folder] = {}
    for path, names in walk(root):
        other_plane = plane and path.name in PLANES and path.name != plane and (path.parent / plane).is_dir()
        if path != root and (path.parent not in folders or other_plane):
            continue
        folder = folders[path] = _Folder(path)
        if path != root:
            folders[path.parent].children.append(folder)
        for file in (path / name for name in names):
            if formats.reader_for(file) or file.suffix.lower() == ".zip":
                folder.volumes.append(file)
            elif file.suffix.lower() in formats.IMAGE_SUFFIXES:
                folder.images.append(file)
            elif file.is_file() and dicom.looks_like_dicom(file):
                study, instance = dicom.identify(file) or ("", "")
                folder.dicoms[study].append(file.name)
                if study:
                    folder.studies[study] = min(instance, folder.studies.get(study, instance))
            elif file.name.lower().endswith(_UNREAD_SUFFIXES):
                folder.unread.append(file)
    for folder in reversed(folders.values()):
        folder.has_volumes = bool(folder.volumes) or any(child.has_volumes for child in folder.children)
        for child in folder.children:
            folder.studies = child.studies | folder.studies
    return folders[root]


def _exams(folder: _Folder, done: frozenset[str], depth: int) -> Iterator[tuple[Path, str, list[Path] | None]]:
    """(path, name suffix, files) for each exam. A study is the smallest folder that holds all of it."""
    holders: dict[str, list[_Folder]] = defaultdict(list)
    for child in folder.children:
        for study in child.studies:
            holders[study].append(child)
    remaining = [study for study in folder.studies if study not in done]
    copied = {study for study in remaining if len({c.studies[study] for c in holders[study]}) < len(holders[study])}
    here = [s for s in remaining if s in folder.dicoms or (len(holders[s]) > 1 and s not in copied)]
    if len(folder.studies) == len(remaining) == 1 and (here or (depth and not copied)) and not folder.has_volumes:
        yield folder.path, "", None
        return

    found = [(file, "", None) for file in folder.volumes]
    found += [
        (folder.path, f" (study {i})" if len(here) > 1 else "", folder.files_of(study))  # type: ignore[misc]
        for i, study in enumerate(here, 1)
    ]
    below = [exam for child in folder.children for exam in _exams(child, done | set(here), depth + 1)]
    if folder.volumes or not (below or folder.studies or folder.images):
        stacks = [file for file in folder.images if file.suffix.lower().startswith(".tif")]
        found += [(file, "", None) for file in folder.unread + stacks]
    is_empty = not (found or below or folder.studies)
    if is_empty and (folder.images or folder.dicoms or depth == 1):  # an empty folder is reported, not skipped
        yield folder.path, "", None
    elif "" in folder.dicoms and not set(folder.dicoms) - {""}:
        yield from ((folder.path / name, "", None) for name in folder.dicoms[""])
    yield from found + below


def _is_mask(record: Record) -> bool:
    return bool(formats.reader_for(record.image) and _MASK.search(record.exam))


def find_exams(path: Path, plane: str | None = None) -> list[Record]:
    """One record for each exam at or under `path`. Of sibling folders named after planes, only `plane` is searched."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder. Check --dataset_dir.")
    if path.is_file():
        return [Record(path.name, path)]
    records = [
        Record((path.resolve().name if exam == path else exam.relative_to(path).as_posix()) + suffix, exam, files=files)
        for exam, suffix, files in _exams(_survey(path, plane), frozenset(), 0)
    ]
    masks = [record.exam for record in records if _is_mask(record)]
    if 0 < len(masks) < len(records):
        log.info(f"Note: passed over as masks, by their names: {some(masks)}. List them in a table if they are exams.")
        records = [record for record in records if not _is_mask(record)]
    if not records:
        raise UserError(f"{path} holds no exams (DICOM, zip, NIfTI, NRRD, .npy, .pck or folders of slice images).")
    return sorted(records, key=lambda record: formats.natural_key(Path(record.exam)))
