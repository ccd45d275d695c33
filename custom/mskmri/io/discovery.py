"""Finding the exams in a folder that has no table."""

from __future__ import annotations

import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mskmri.console import log, some
from mskmri.errors import UserError
from mskmri.io import formats, vocabulary
from mskmri.io.dicom import files
from mskmri.io.dicom.files import Instance
from mskmri.io.dicom.stacks import has_a_study_per_slice
from mskmri.io.geometry import PLANES
from mskmri.io.walk import Listed, walk
from mskmri.spelling import natural_key

# Exams that cannot be read get a row that says so, where other files are passed over.
_UNREAD_SUFFIXES = (
    ".mha", ".mhd", ".img", ".mgz", ".par", ".npz", ".h5", ".mat", ".tar", ".tar.gz", ".tgz", ".7z", ".rar",
)  # fmt: skip
_MASK = re.compile(r"(?i)(?<![a-z])(masks?|seg|segmentations?|labels(tr|ts|/final|/original))(?![a-z])")
# A patient's disc has previews and a viewer beside its DICOM files.
_DISC_NAMES = {"dicomdir", "dirfile", "ihe_pdi", "autorun.inf"}
_PROGRAM_SUFFIXES = (".exe", ".dll", ".jar", ".dylib", ".msi")


SortOut = Callable[[Path], Instance | bool]


class Found(NamedTuple):
    name: str  # its path in the folder, with the study's UID if it shares that path with other studies
    path: Path
    study: str = ""  # see `Instance.study`. Empty if it is not loose DICOM files
    files: list[Path] | None = None  # set where `path` holds more than this exam
    accessions: frozenset[str] = frozenset()


@dataclass
class _Folder:
    listed: Listed
    volumes: list[Path] = field(default_factory=list)
    dicoms: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # study -> file names
    strays: list[Path] = field(default_factory=list)  # damaged DICOM files of no known study
    images: list[Path] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)
    children: list[_Folder] = field(default_factory=list)
    # Of the whole subtree: one instance of each study, which shows when two folders are copies.
    studies: dict[str, str] = field(default_factory=dict)
    holders: dict[str, list[_Folder]] = field(default_factory=lambda: defaultdict(list))  # the children with each

    @property
    def path(self) -> Path:
        return self.listed.path

    def tree(self) -> Iterator[_Folder]:
        yield self
        for child in self.children:
            yield from child.tree()

    def files_of(self, study: str) -> list[Path]:
        own = [self.path / name for name in self.dicoms.get(study, [])]
        return own + [file for child in self.holders[study] for file in child.files_of(study)]

    def sort_files(self, sort_out: SortOut, accessions: dict[str, set[str]]) -> None:
        instances: dict[Path, Instance] = {}
        damaged = []
        for file in (self.path / name for name in self.listed.names):
            if formats.reader_for(file) or (file.suffix.lower() == ".zip" and not _is_viewer(file)):
                self.volumes.append(file)
            elif file.suffix.lower() in formats.IMAGE_SUFFIXES:
                self.images.append(file)
            elif isinstance(found := sort_out(file), Instance):
                instances[file] = found
                accessions[found.study].add(found.accession)
            elif found:
                damaged.append(file)
            elif file.name.lower().endswith(_UNREAD_SUFFIXES):
                self.unread.append(file)
        self._group(instances, damaged)

    def _group(self, instances: dict[Path, Instance], damaged: list[Path]) -> None:
        """A series stays together even if its study changes, so that reading it can refuse it for that."""
        is_shattered = has_a_study_per_slice(list(instances.values()))
        study_of_series: dict[str, str] = {}

        def study_of(instance: Instance) -> str:
            series = "all" if is_shattered else instance.series_uid or instance.study
            return study_of_series.setdefault(series, instance.study)

        for file, instance in instances.items():
            study = study_of(instance)
            self.dicoms[study].append(file.name)
            self.studies[study] = min(instance.uid, self.studies.get(study, instance.uid))
        if not damaged:
            return
        for file, owners in files.owners(damaged, instances).items():
            studies = set(self.studies) if len(self.studies) == 1 else set(map(study_of, owners))
            for study in studies:
                self.dicoms[study].append(file.name)
            if not studies:
                self.strays.append(file)


def _is_viewer(path: Path) -> bool:
    """Whether a zip is a program, or empty. A damaged one may have been an exam."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.lower() for name in archive.namelist()]
    except Exception:  # zipfile raises several kinds
        return False
    is_program = any(name.endswith(_PROGRAM_SUFFIXES) for name in names)
    return not names or (is_program and not any("dicomdir" in name or name.endswith(".dcm") for name in names))


def _survey(root: Path, plane: str | None, sort_out: SortOut, accessions: dict[str, set[str]]) -> _Folder:
    folders: dict[Path, _Folder] = {}
    for listed in walk(root):
        path = listed.path
        other_plane = plane and path.name in PLANES and path.name != plane and (path.parent / plane).is_dir()
        if path != root and (path.parent not in folders or other_plane):
            continue
        folder = folders[path] = _Folder(listed)
        folder.sort_files(sort_out, accessions)
        if path != root:
            folders[path.parent].children.append(folder)
    for folder in reversed(folders.values()):
        for child in folder.children:
            for study, instance in child.studies.items():
                folder.studies.setdefault(study, instance)
                folder.holders[study].append(child)
        names = {name.lower() for name in (*folder.listed.names, *(child.path.name for child in folder.children))}
        if folder.studies and names & _DISC_NAMES:
            folder.children = [child for child in folder.children if child.studies or _has_volumes(child)]
    return folders[root]


def _has_volumes(folder: _Folder) -> bool:
    return any(inner.volumes for inner in folder.tree())


def _exams(folder: _Folder, done: frozenset[str], depth: int) -> Iterator[Found]:
    """A study is the smallest folder that holds all of it. Each name is only what follows the exam's path.

        ann/t1/, ann/t2/    one study, `ann`
        flat/*.dcm          of two studies: `flat (UID)` for each
        first/, copy/       with the same instances: an exam each

    Args:
        done: the studies that a folder above has claimed.
    """
    remaining = [study for study in folder.studies if study not in done]
    copied = {study for study in remaining if _has_copies(folder, study)}
    spread = {study for study in remaining if len(folder.holders[study]) > 1} - copied
    here = [study for study in remaining if study in folder.dicoms or study in spread]
    is_one_study = len(folder.studies) == len(remaining) == 1 and not _has_volumes(folder)
    if is_one_study and (here or (depth > 0 and not copied)):
        has_links = any(inner.listed.has_links for inner in folder.tree())  # they may lead to other exams
        yield Found("", folder.path, remaining[0], folder.files_of(remaining[0]) if has_links else None)
        return

    found = [Found("", file) for file in folder.volumes] + list(_sharing(folder, here))
    claimed = done.union(here) if here else done
    below = [exam for child in folder.children for exam in _exams(child, claimed, depth + 1)]
    if folder.volumes or not (below or folder.studies or folder.images):
        stacks = [file for file in folder.images if file.suffix.lower().startswith(".tif")]
        found += [Found("", file) for file in folder.unread + stacks]
    is_empty = not (found or below or folder.studies)
    if is_empty and (folder.images or folder.strays or (depth == 1 and not folder.listed.has_results)):
        yield Found("", folder.path)  # an empty folder is reported, not skipped
    else:
        yield from (Found("", file) for file in folder.strays)
    yield from found + below


def _has_copies(folder: _Folder, study: str) -> bool:
    holders = folder.holders[study]
    return len({child.studies[study] for child in holders}) < len(holders)


def _sharing(folder: _Folder, studies: list[str]) -> Iterator[Found]:
    """Several are told apart by their UIDs or, where an anonymiser made those the same, by an instance's."""
    uids = Counter(study.partition("/")[0] for study in studies)
    for study in studies:
        uid = study.partition("/")[0]
        name = uid if uid and uids[uid] == 1 else folder.studies[study]
        yield Found(f" ({name})" if len(studies) > 1 else "", folder.path, study, folder.files_of(study))


def _is_mask(exam: Found) -> bool:
    return bool(formats.reader_for(exam.path) and _MASK.search(exam.name))


def without_masks(exam: Path, files: Sequence[Path]) -> Sequence[Path]:
    """An exam's files, less those whose path inside it names a mask, unless that would leave no pixels."""
    inside = {file: file.relative_to(exam).as_posix() if file.is_relative_to(exam) else file.name for file in files}
    kept = [file for file in files if not _MASK.search(inside[file])]
    has_pixels = any(formats.reader_for(file) or file.suffix.lower() in formats.IMAGE_SUFFIXES for file in kept)
    return kept if has_pixels else files


def _as_studies(exams: list[Found], root: Path) -> list[Found]:
    """A folder of volumes whose names differ only in words for planes and contrasts is one study."""
    by_folder = defaultdict(list)
    for exam in exams:
        by_folder[exam.path.parent if formats.reader_for(exam.path) else None].append(exam)
    studies = by_folder.pop(None, [])
    for folder, own in by_folder.items():
        names = [vocabulary.plain(exam.path.name.partition(".")[0]) for exam in own]
        rest = {vocabulary.without(name, vocabulary.SERIES_WORDS) for name in names}
        is_study = folder and len(rest) == 1 and (rest == {""} or len(own) > 1) and rest.isdisjoint(names)
        studies += [Found(_name_in(root, folder), folder)] if folder and is_study else own
    return studies


def _name_in(root: Path, path: Path) -> str:
    return root.resolve().name if path == root else path.relative_to(root).as_posix()


def find_exams(
    path: Path, plane: str | None = None, *, whole_study: bool = False, sort_out: SortOut = files.sort_out
) -> list[Found]:
    """Each exam at or under `path`. Of sibling folders named after planes, only `plane` is searched."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder. Check --dataset_dir.")
    if not path.is_dir():
        return [Found(path.name, path)]
    exams, accessions = [], defaultdict[str, set[str]](set)
    for exam in _exams(_survey(path, plane, sort_out, accessions), frozenset(), 0):
        own = frozenset(accessions[exam.study] - {""})
        exams.append(exam._replace(name=_name_in(path, exam.path) + exam.name, accessions=own))
    masks = [exam.name for exam in exams if _is_mask(exam)]
    if 0 < len(masks) < len(exams):
        log.info(f"Note: passed over as masks, by their names: {some(masks)}. List them in a table if they are exams.")
        exams = [exam for exam in exams if not _is_mask(exam)]
    if not exams:
        raise UserError(f"{path} holds no exams (DICOM, zip, NIfTI, NRRD, .npy, .pck or folders of slice images).")
    return sorted(_as_studies(exams, path) if whole_study else exams, key=lambda exam: natural_key(exam.name))
