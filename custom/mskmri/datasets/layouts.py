"""From `--dataset_dir` to records: a table, RSNA, MRNet, KneeMRI, or a folder per class, as Kim's shoulders are."""

from __future__ import annotations

import glob
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mskmri.datasets import sheets, tables
from mskmri.datasets.findings import Labels, is_healthy, with_map
from mskmri.datasets.records import Listing, Record, parse_split
from mskmri.datasets.splits import hold_out
from mskmri.errors import UserError
from mskmri.io.discovery import find_exams
from mskmri.io.walk import is_clutter
from mskmri.outputs import MARKER, written_in
from mskmri.spelling import canonical

MRNET_TASKS = ("acl", "meniscus", "abnormal")
_MRNET_VALIDATION_SHARE = 120 / 1130
_RSNA_COLUMNS = ("studyinstanceuid", "report")  # the others are its findings


def list_dataset(
    dataset_dir: Path | str | None,
    findings: Sequence[Labels],
    *,
    labels: Path | str | None = None,
    label_map: Mapping[Any, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    plane: str = "sagittal",
    task: str = "acl",
    series: str | None = None,
    test_on: Mapping[str, str] | None = None,
    cache_dir: str | None = None,
) -> Listing:
    """The labelled exams of a dataset. With neither `dataset_dir` nor `labels` it is empty.

    Args:
        task: which of MRNet's labels to use, unless the findings are named after them.
        series: the series of each DICOM study for which the table names none.
        test_on: the test split is the rows with these values in these columns.
    """
    if dataset_dir is None and labels is None:
        return Listing()
    root, findings = Path(dataset_dir or "."), with_map(findings, label_map)
    if table := find_table(root, labels) or _rsna_table(root):
        studies = root if dataset_dir and root.is_dir() and (labels or table.parent == root) else None
        listing = tables.read_table(table, findings, columns, strict=True, root=studies, cache_dir=cache_dir)
    elif mrnet := _holding(root, "train-acl.csv", f"train-{task}.csv", f"valid-{task}.csv"):
        listing = _mrnet(mrnet, findings, plane, task)
    elif len(findings) > 1:
        raise UserError(f"{root} has no labels.csv. Several findings need a table, with a column for each: --labels.")
    elif (kneemri := _holding(root, "metadata.csv")) and any(kneemri.glob("**/*.pck")):
        binary = {2: 1} if len(findings[0].classes) == 2 else {}  # partial and complete ruptures are both tears
        listing = _kneemri(kneemri, with_map(findings, label_map or binary)[0])
    else:
        listing = _class_folders(root, findings[0], plane)
    _name_series(listing.records, series)
    _drop_repeats(listing, findings)
    if test_on:
        hold_out(listing, test_on)
    return listing


def holds_labels(root: Path, classes: Sequence[str]) -> bool:
    """Whether a folder with no table is MRNet or KneeMRI, or has a folder for each of these classes."""
    return bool(_holding(root, "train-acl.csv", "metadata.csv")) or all(
        any([*root.glob(f"{name}/"), *root.glob(f"*/{name}/")]) for name in map(glob.escape, classes)
    )


def _rsna_table(root: Path) -> Path | None:
    return folder / "train.csv" if (folder := _holding(root, "train_series.csv")) else None


def own_findings(root: Path, labels: str | None, whole_study: bool) -> list[str]:
    """RSNA's findings and, for a model of whole studies, MRNet's."""
    if not root.is_dir() or (labels is None and find_table(root, None)):
        return []
    if table := _rsna_table(root):
        names = [name for name in sheets.read_rows(table, [_RSNA_COLUMNS[:1]])[0] if name]
        own = sheets.read_rows(find_table(root, labels) or table, [[*names, "label", "image"]])[0]
        return [name for name in names if name in own and sheets.column_key(name) not in _RSNA_COLUMNS]
    return list(MRNET_TASKS) if whole_study and labels is None and _holding(root, "train-acl.csv") else []


def label_values(dataset_dir: str | None, labels: str | None, names: Sequence[str]) -> list[set[str]]:
    """The cells of each of these columns. Empty where the dataset is no table."""
    root = Path(dataset_dir or ".")
    table = (find_table(root, labels) or _rsna_table(root)) if dataset_dir or labels else None
    rows = sheets.read_rows(table, [[*names, "label"]], names if len(names) > 1 else ())[1] if table else []
    return [{cells.get(sheets.column_key(name), cells.get("label", "")) for _, cells in rows} for name in names]


def _name_series(records: list[Record], series: str | None) -> list[Record]:
    for record in records:
        record.series = record.series or series
    return records


def list_unlabelled(
    dataset_dir: Path | str | None,
    findings: Sequence[Labels] = (),
    *,
    labels: Path | str | None = None,
    label_map: Mapping[Any, Any] | None = None,
    columns: Mapping[str, str] | None = None,
    plane: str | None = None,
    series: str | None = None,
    cache_dir: str | None = None,
    whole_study: bool = False,
) -> Listing:
    """The exams to predict: the rows of a table, or everything at or under `dataset_dir`."""
    root = Path(dataset_dir or ".")
    if (labels is not None or root.suffix.lower() in sheets.TABLE_SUFFIXES) and (table := find_table(root, labels)):
        findings, studies = (
            with_map(findings or [Labels(())], label_map),
            root if dataset_dir and root.is_dir() else None,
        )
        listing = tables.read_table(table, findings, columns, strict=False, root=studies, cache_dir=cache_dir)
        _name_sides(listing.records)
    else:
        listing = Listing(root, "exams", exams_in(root, plane, whole_study)) if dataset_dir else Listing()
    _name_series(listing.records, series)
    return listing


def exams_in(folder: Path, plane: str | None, whole_study: bool = False) -> list[Record]:
    return [Record.of(found) for found in find_exams(folder, plane, whole_study=whole_study)]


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


def _add(listing: Listing, record: Record, findings: Sequence[Labels], cells: Sequence[str]) -> None:
    try:
        record.labels = [finding(cell) for finding, cell in zip(findings, cells, strict=True)]
    except UserError as error:
        listing.problems.append(f"{record.where}: {error}")
    if not record.image.exists():
        record.fault = f"no such file: {record.image}; download or unpack it again"
    listing.records.append(record)


def _mrnet_labels(table: Path) -> dict[str, tuple[int, str]]:
    """Each exam's row number and label."""
    if not table.is_file():
        raise UserError(
            f"{table.parent} looks like MRNet but has no {table.name}. Its labels: {', '.join(MRNET_TASKS)}."
        )
    rows = enumerate(max(sheets.grids(table), key=lambda rows: sum(map(len, rows))), 1)
    return {row[0].zfill(4): (i, "".join(row[1:2])) for i, row in rows if any(row) and (i > 1 or row[0].isdigit())}


def _mrnet(root: Path, findings: Sequence[Labels], plane: str, task: str) -> Listing:
    """The knee paper tests on MRNet's `valid`, and takes 120 exams of `train` for validation."""
    listing = Listing(root, "MRNet", validation_share=_MRNET_VALIDATION_SHARE)
    for folder, split in (("train", "train"), ("valid", "test")):
        labels = [_mrnet_labels(root / f"{folder}-{(finding.column or task).lower()}.csv") for finding in findings]
        for name, (number, _) in labels[0].items():
            exam = f"{folder}/{plane}/{name}.npy"
            cells = [own.get(name, (0, ""))[1] for own in labels]
            _add(listing, Record(exam, root / exam, split=split, row=number), findings, cells)
    return listing


def _kneemri(root: Path, parse: Labels) -> Listing:
    listing = Listing(root / "metadata.csv", "KneeMRI")
    files = {path.name: path for path in sorted(root.glob("**/*.pck"))}
    for number, cells in sheets.read_rows(root / "metadata.csv", [["volumeFilename"], ["aclDiagnosis"], ["examId"]])[1]:
        image = files.get(cells["volumefilename"], root / cells["volumefilename"])
        record = Record(image.relative_to(root).as_posix(), image, patient=cells["examid"], columns=cells, row=number)
        _add(listing, record, [parse], [cells["acldiagnosis"]])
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
            record.labels, record.split = [label], split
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


def _drop_repeats(listing: Listing, findings: Sequence[Labels]) -> None:
    """Keep one of several rows that name one exam and agree. Where they disagree, that is a problem."""
    kept: dict[tuple, Record] = {}
    for record in listing.records:
        first = kept.setdefault((record.image.resolve(), record.series, record.side, tuple(record.files or ())), record)
        pairs = list(zip(first.labels, record.labels, strict=False))
        for what, values in (
            *(("labels", map(finding.written, pair)) for finding, pair in zip(findings, pairs, strict=False)),
            ("splits", [first.split, record.split]),
            ("patients", [canonical(own.patient) for own in (first, record) if own.patient]),
        ):
            if len(given := list(dict.fromkeys(map(str, filter(None, values))))) > 1:
                listing.problems.append(
                    f"{first.where} and {record.where} are one exam with two {what} ({', '.join(given)}); keep one"
                )
        first.labels = [later if own is None else own for own, later in pairs]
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
    if not root.is_dir() or find_table(root, None) or _holding(root, "metadata.csv", "train_series.csv"):
        return None
    if _holding(root, f"train-{task}.csv"):
        return ["normal", "abnormal"] if task == "abnormal" else None
    names = sorted({folder.name for folder, _ in _folders_by_split(root)})
    parse = Labels(classes)
    if not 2 <= len(names) <= 6 or all(_folder_label(name, parse) is not None for name in names):
        return None
    if any(len(find_exams(folder)) < 2 for folder, _ in _folders_by_split(root)):
        return None  # exams, not classes
    return sorted(names, key=lambda name: not is_healthy(name))
