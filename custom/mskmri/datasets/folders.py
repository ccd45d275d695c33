"""The folders of a dataset that has no table, and a folder for each class, as Kim's shoulders are."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mskmri.datasets import sheets
from mskmri.datasets.findings import Labels, is_healthy
from mskmri.datasets.records import Listing, Record, parse_split
from mskmri.errors import UserError
from mskmri.io.discovery import find_exams
from mskmri.io.walk import is_clutter
from mskmri.outputs import MARKER, written_in


def exams_in(folder: Path, plane: str | None, whole_study: bool = False) -> list[Record]:
    return [Record.of(found) for found in find_exams(folder, plane, whole_study=whole_study)]


def _subfolders(root: Path) -> list[Path]:
    folders = (path for path in root.iterdir() if path.is_dir() and not is_clutter(path.name))
    return sorted(path for path in folders if not holds_only_results(path))


def holds_only_results(folder: Path) -> bool:
    if not (folder / MARKER).exists():
        return False
    try:
        return "." in written_in(folder) or not find_exams(folder)
    except UserError:
        return True


def holding(root: Path, *names: str) -> Path | None:
    """`root` or the folder in it (an unpacked download) that has one of these files."""
    return next((path for path in (root, *_subfolders(root)) if any((path / name).is_file() for name in names)), None)


def _folders_by_split(root: Path) -> list[tuple[Path, str | None]]:
    """The class folders, each with the split that a `train/`, `val/` or `test/` level above it gives."""
    folders = _subfolders(root)
    if len(folders) == 1 and folders[0].name == "Total_RCT_dataset":
        return _folders_by_split(folders[0])
    try:
        return [(inner, parse_split(folder.name)) for folder in folders for inner in _subfolders(folder) or [folder]]
    except UserError:
        return [(folder, None) for folder in folders]


def _folder_label(name: str, parse: Labels) -> int | None:
    """`Partial-thickness tear` is the class `partial`."""
    label = parse.get(name)
    return parse.get(re.sub(r"(?i)[-_ ]thickness([-_ ]tears?)?$", "", name)) if label is None else label


def list_class_folders(root: Path, parse: Labels, plane: str, whole_study: bool) -> Listing:
    folders = _folders_by_split(root)
    if not any(_folder_label(folder.name, parse) is not None for folder, _ in folders):
        raise UserError(
            f"{root} has no labels.csv, and is not MRNet, KneeMRI or a folder per class ({', '.join(parse.classes)}). "
            "Give a table with the columns image and label as --labels, or name the class folders with --classes."
        )
    is_kim = any(folder.name == "Partial-thickness tear" for folder, _ in folders)
    listing = Listing(root, "Kim shoulder" if is_kim else "class folders")
    for folder, split in folders:
        if (label := _folder_label(folder.name, parse)) is None:
            listing.problems.append(
                f"the folder {folder.name} is not a class; move it, or give --classes or --label_map"
            )
            continue
        records = exams_in(folder, plane, whole_study) if any(folder.iterdir()) else []
        owners = Counter(
            record.image.parent for record in records if record.image.is_file() and record.image.parent != folder
        )
        for record in records:
            if len(owners) > 1 and owners[record.image.parent] > 1:  # several volumes in one of several folders
                record.patient = record.image.parent.relative_to(folder).as_posix()
            prefix = folder.parent if record.image == folder else folder
            record.exam = (prefix.relative_to(root) / record.exam).as_posix()
            record.labels, record.split = [label], split
            listing.records.append(record)
    parent = folders[0][0].parent
    test_lists = [folder / "mri_testset.txt" for folder in (root, parent, parent.parent)]
    if test_list := next(filter(Path.is_file, test_lists), None):
        _apply_test_list(listing, test_list)
    return listing


def _apply_test_list(listing: Listing, path: Path) -> None:
    """Kim's list has lines such as `../Total_RCT_dataset/Full-thickness tear/457 2`."""
    by_name = {record.image.parts[-2:]: record for record in listing.records}
    for record in listing.records:
        record.split = "train"
    for number, line in enumerate(sheets.text_of(path).splitlines(), 1):
        if line.strip():
            name = re.sub(r"\s+\d$", "", line.strip()).replace("\\", "/")
            if match := by_name.get(Path(name).parts[-2:]):
                match.split = "test"
            else:
                listing.problems.append(f"{path.name}, line {number}: no such exam: {name}")


def class_names(root: Path, classes: Sequence[str]) -> list[str] | None:
    """The folders' names, if they are classes and not these."""
    names = sorted({folder.name for folder, _ in _folders_by_split(root)})
    parse = Labels(classes)
    if not 2 <= len(names) <= 6 or all(_folder_label(name, parse) is not None for name in names):
        return None
    if any(len(find_exams(folder)) < 2 for folder, _ in _folders_by_split(root)):
        return None  # exams, not classes
    return sorted(names, key=lambda name: not is_healthy(name))
