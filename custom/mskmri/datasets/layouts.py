"""From `--dataset_dir` to records: a table, MRNet, KneeMRI, or a folder per class (which covers Kim's shoulder set)."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mskmri.datasets import sheets, tables
from mskmri.datasets.records import Labels, Record, parse_split
from mskmri.errors import UserError
from mskmri.io.discovery import find_exams
from mskmri.io.walk import is_clutter
from mskmri.outputs import MARKER, written_in
from mskmri.spelling import canonical

MRNET_TASKS = ("acl", "meniscus", "abnormal")
_MRNET_VALIDATION_SHARE = 120 / 1130
_HEALTHY_NAMES = {"normal", "healthy", "intact", "negative", "control", "none", "no"}


@dataclass
class Listing:
    """A dataset as its table or layout describes it, before any exam is read."""

    source: Path | None = None
    layout: str = "table"
    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # the problems that are only an exam not being there
    validation_share: float | None = None  # where a paper fixes it
    split: str = "all"  # the one that `records` has been narrowed to

    def checked(self) -> Listing:
        if self.source is None:
            raise UserError("no dataset was given. Add --dataset_dir with the folder of your exams.")
        tables.raise_problems(self.source, self.problems + self.missing)
        return self


def list_dataset(
    dataset_dir: Path | str | None,
    classes: Sequence[str],
    *,
    labels: Path | str | None = None,
    label_map: Mapping[Any, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    plane: str = "sagittal",
    task: str = "acl",
    series: str | None = None,
) -> Listing:
    """The labelled exams of a dataset. With neither `dataset_dir` nor `labels` it is empty.

    Args:
        task: which of MRNet's labels to use.
        series: the series of each DICOM study for which the table names none.
    """
    if dataset_dir is None and labels is None:
        return Listing()
    root = Path(dataset_dir or ".")
    parse = Labels(classes, label_map)
    if table := find_table(root, labels):
        listing = Listing(table, "table", *tables.read_table(table, parse, columns, strict=True))
    elif mrnet := _holding(root, "train-acl.csv", f"train-{task}.csv", f"valid-{task}.csv"):
        listing = _mrnet(mrnet, parse, plane, task)
    elif (kneemri := _holding(root, "metadata.csv")) and any(kneemri.glob("**/*.pck")):
        binary = {2: 1} if len(classes) == 2 else {}  # partial and complete ruptures are both tears
        listing = _kneemri(kneemri, Labels(classes, label_map or binary))
    else:
        listing = _class_folders(root, parse, plane)
    _name_series(listing.records, series)
    _drop_repeats(listing, parse)
    return listing


def _name_series(records: list[Record], series: str | None) -> list[Record]:
    for record in records:
        record.series = record.series or series
    return records


def list_unlabelled(
    dataset_dir: Path | str | None,
    classes: Sequence[str],
    *,
    labels: Path | str | None = None,
    label_map: Mapping[Any, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    plane: str | None = None,
    series: str | None = None,
) -> Listing:
    """The exams to predict: the rows of a table, or everything at or under `dataset_dir`."""
    root = Path(dataset_dir or ".")
    if (labels is not None or root.suffix.lower() in sheets.TABLE_SUFFIXES) and (table := find_table(root, labels)):
        records, problems, _ = tables.read_table(table, Labels(classes, label_map), columns, strict=False)
        _name_sides(records)
        return Listing(table, "table", _name_series(records, series), problems)
    return Listing() if dataset_dir is None else Listing(root, "exams", _name_series(exams_in(root, plane), series))


def exams_in(folder: Path, plane: str | None) -> list[Record]:
    return [Record.of(found) for found in find_exams(folder, plane)]


def find_table(root: Path, labels: Path | str | None) -> Path | None:
    if not root.exists():
        raise UserError(f"{root}: no such file or folder. Check --dataset_dir.")
    if labels is not None:
        for path in (root / labels, Path(labels)):
            if path.is_file():
                return path
        raise UserError(f"{labels}: no such table, in {root} or in the working directory. Check --labels.")
    if root.is_file():
        return root
    names = [f"labels{suffix}" for suffix in sheets.TABLE_SUFFIXES] + ["datalist.json", "dataset.json"]
    found = sorted(
        (path for path in root.iterdir() if path.name.lower() in names), key=lambda p: names.index(p.name.lower())
    )
    if len(found) > 1 and found[0].name.lower() != "labels.csv":
        raise UserError(f"{root} has {' and '.join(path.name for path in found)}. Choose one with --labels.")
    return found[0] if found else None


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


def _holding(root: Path, *names: str) -> Path | None:
    """`root` or the folder in it (an unpacked download) that has one of these files."""
    return next((path for path in (root, *_subfolders(root)) if any((path / name).is_file() for name in names)), None)


def _add(listing: Listing, record: Record, parse: Labels, label: str) -> None:
    try:
        record.label = parse(label)
    except UserError as error:
        listing.problems.append(f"{record.where}: {error}")
    if not record.image.exists():
        listing.missing.append(f"{record.where}: no such file: {record.image}; download or unpack it again")
    listing.records.append(record)


def _mrnet(root: Path, parse: Labels, plane: str, task: str) -> Listing:
    """The knee paper tests on MRNet's `valid`, and takes 120 exams of `train` for validation."""
    listing = Listing(root, "MRNet", validation_share=_MRNET_VALIDATION_SHARE)
    for folder, split in (("train", "train"), ("valid", "test")):
        if not (table := root / f"{folder}-{task}.csv").is_file():
            raise UserError(
                f"{root} looks like MRNet but has no {table.name}. --task is one of {', '.join(MRNET_TASKS)}."
            )
        grid = max(sheets.grids(table), key=lambda rows: sum(map(len, rows)))
        for number, row in enumerate(grid, 1):
            if any(row) and (number > 1 or row[0].isdigit()):
                exam = f"{folder}/{plane}/{row[0].zfill(4)}.npy"
                _add(listing, Record(exam, root / exam, split=split, row=number), parse, "".join(row[1:2]))
    return listing


def _kneemri(root: Path, parse: Labels) -> Listing:
    listing = Listing(root / "metadata.csv", "KneeMRI")
    files = {path.name: path for path in sorted(root.glob("**/*.pck"))}
    for number, cells in sheets.read_rows(root / "metadata.csv", [["volumeFilename"], ["aclDiagnosis"], ["examId"]]):
        image = files.get(cells["volumefilename"], root / cells["volumefilename"])
        record = Record(image.relative_to(root).as_posix(), image, patient=cells["examid"], columns=cells, row=number)
        _add(listing, record, parse, cells["acldiagnosis"])
    return listing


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


def _class_folders(root: Path, parse: Labels, plane: str) -> Listing:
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
        records = exams_in(folder, plane) if any(folder.iterdir()) else []
        owners = Counter(
            record.image.parent for record in records if record.image.is_file() and record.image.parent != folder
        )
        for record in records:
            if len(owners) > 1 and owners[record.image.parent] > 1:  # several volumes in one of several folders
                record.patient = record.image.parent.relative_to(folder).as_posix()
            prefix = folder.parent if record.image == folder else folder
            record.exam = (prefix.relative_to(root) / record.exam).as_posix()
            record.label, record.split = label, split
            listing.records.append(record)
    parent = folders[0][0].parent
    if test_list := next(
        (p / "mri_testset.txt" for p in (root, parent, parent.parent) if (p / "mri_testset.txt").is_file()), None
    ):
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


def _drop_repeats(listing: Listing, parse: Labels) -> None:
    """Keep one of several identical rows. Rows that name one exam and disagree are a problem."""
    kept: dict[tuple, Record] = {}
    for record in listing.records:
        first = kept.setdefault((record.image.resolve(), record.series, record.side, tuple(record.files or ())), record)
        for what, values in (
            ("labels", [parse.classes[r.label] for r in (first, record) if r.label is not None]),
            ("splits", [r.split for r in (first, record) if r.split]),
            ("patients", [canonical(r.patient) for r in (first, record) if r.patient]),
        ):
            if len(set(values)) > 1:
                listing.problems.append(
                    f"{first.where} and {record.where} are one exam with two {what} ({', '.join(values)}); keep one"
                )
        first.label = record.label if first.label is None else first.label
    listing.records = list(kept.values())
    _name_sides(listing.records)


def _name_sides(records: Sequence[Record]) -> None:
    """The two exams of a study of both sides need two names."""
    sides = Counter(exam for exam, _ in {(record.exam, record.side) for record in records})
    for record in records:
        if record.side and sides[record.exam] > 1:
            record.exam += f" ({record.side})"


def own_classes(root: Path, classes: Sequence[str], task: str) -> list[str] | None:
    """The classes of a dataset for which the bundle's `classes` would be the wrong names."""
    if not root.is_dir() or find_table(root, None) or _holding(root, "metadata.csv"):
        return None
    if _holding(root, f"train-{task}.csv"):
        return ["normal", "abnormal"] if task == "abnormal" else None
    names = sorted({folder.name for folder, _ in _folders_by_split(root)})
    parse = Labels(classes)
    if not 2 <= len(names) <= 6 or all(_folder_label(name, parse) is not None for name in names):
        return None
    if any(len(find_exams(folder)) < 2 for folder, _ in _folders_by_split(root)):
        return None  # exams, not classes
    return sorted(names, key=lambda name: re.split(r"[\W_]", name.lower())[0] not in _HEALTHY_NAMES)
