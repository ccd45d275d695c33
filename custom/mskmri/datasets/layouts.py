"""From `--dataset_dir` to records: a table, a public dataset, or a folder for each class."""

from __future__ import annotations

import glob
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mskmri.datasets import public, sheets, tables
from mskmri.datasets.findings import Labels, with_map
from mskmri.datasets.folders import class_names, exams_in, list_class_folders
from mskmri.datasets.records import Listing, Record, blame
from mskmri.datasets.splits import hold_out
from mskmri.errors import UserError
from mskmri.spelling import canonical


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
    whole_study: bool = False,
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
    if table := find_table(root, labels) or public.rsna_table(root):
        studies = root if dataset_dir and root.is_dir() and (labels or table.parent == root) else None
        listing = tables.read_table(table, findings, columns, strict=True, root=studies, cache_dir=cache_dir)
    elif mrnet := public.mrnet_in(root):
        listing = public.list_mrnet(mrnet, findings, plane, task)
    elif len(findings) > 1:
        raise UserError(f"{root} has no labels.csv. Several findings need a table, with a column for each: --labels.")
    elif kneemri := public.kneemri_in(root):
        binary = {2: 1} if len(findings[0].classes) == 2 else {}  # partial and complete ruptures are both tears
        listing = public.list_kneemri(kneemri, with_map(findings, label_map or binary)[0])
    else:
        listing = list_class_folders(root, findings[0], plane, whole_study)
    _name_series(listing.records, series)
    _drop_repeats(listing, findings)
    if test_on:
        hold_out(listing, test_on)
    return listing


def holds_labels(root: Path, classes: Sequence[str]) -> bool:
    """Whether a folder with no table is MRNet or KneeMRI, or has a folder for each of these classes."""
    if public.mrnet_in(root) or public.kneemri_in(root):
        return True
    return all(any([*root.glob(f"{name}/"), *root.glob(f"*/{name}/")]) for name in map(glob.escape, classes))


def own_findings(root: Path, labels: str | None, whole_study: bool) -> list[str]:
    """RSNA's findings and, for a model of whole studies, MRNet's."""
    if not root.is_dir() or (labels is None and find_table(root, None)):
        return []
    if table := public.rsna_table(root):
        return public.rsna_findings(table, find_table(root, labels) or table)
    return list(public.MRNET_TASKS) if whole_study and labels is None and public.mrnet_in(root) else []


def label_values(dataset_dir: str | None, labels: str | None, names: Sequence[str]) -> list[set[str]]:
    """The cells of each of these columns. Empty where the dataset is no table."""
    root = Path(dataset_dir or ".")
    table = (find_table(root, labels) or public.rsna_table(root)) if dataset_dir or labels else None
    rows = sheets.read_rows(table, [[*names, "label"]], names if len(names) > 1 else ())[1] if table else []
    return [{cells.get(sheets.column_key(name), cells.get("label", "")) for _, cells in rows} for name in names]


def _name_series(records: list[Record], series: str | None) -> None:
    for record in records:
        record.series = record.series or series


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
        findings = with_map(findings or [Labels(())], label_map)
        studies = root if dataset_dir and root.is_dir() else None
        listing = tables.read_table(table, findings, columns, strict=False, root=studies, cache_dir=cache_dir)
        _name_sides(listing.records)
    else:
        listing = Listing(root, "exams", exams_in(root, plane, whole_study)) if dataset_dir else Listing()
    _name_series(listing.records, series)
    return listing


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
                problem = f"{first.where} and {record.where} are one exam with two {what} ({', '.join(given)})"
                blame(listing.problems, [first], f"{problem}; keep one")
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
    if not root.is_dir() or find_table(root, None) or public.kneemri_in(root) or public.rsna_table(root):
        return None
    if public.mrnet_in(root):
        return ["normal", "abnormal"] if task == "abnormal" else None
    return class_names(root, classes)
