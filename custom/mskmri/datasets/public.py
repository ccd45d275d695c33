"""Public datasets as they are downloaded: MRNet, KneeMRI and RSNA."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mskmri.datasets import sheets
from mskmri.datasets.findings import Labels
from mskmri.datasets.folders import holding
from mskmri.datasets.records import Listing, Record, blame
from mskmri.errors import UserError

MRNET_TASKS = ("acl", "meniscus", "abnormal")
_MRNET_VALIDATION_SHARE = 120 / 1130
_RSNA_COLUMNS = ("studyinstanceuid", "report")  # the others are its findings


def mrnet_in(root: Path) -> Path | None:
    return holding(root, *(f"{split}-{task}.csv" for split in ("train", "valid") for task in MRNET_TASKS))


def kneemri_in(root: Path) -> Path | None:
    folder = holding(root, "metadata.csv")
    return folder if folder and any(folder.glob("**/*.pck")) else None


def rsna_table(root: Path) -> Path | None:
    folder = holding(root, "train_series.csv")
    return folder / "train.csv" if folder else None


def rsna_findings(table: Path, chosen: Path) -> list[str]:
    """Those of RSNA's `table` that the `chosen` one has too."""
    names = [name for name in sheets.read_rows(table, [_RSNA_COLUMNS[:1]])[0] if name]
    own = sheets.read_rows(chosen, [[*names, "label", "image"]])[0]
    return [name for name in names if name in own and sheets.column_key(name) not in _RSNA_COLUMNS]


def _add(listing: Listing, record: Record, findings: Sequence[Labels], cells: Sequence[str]) -> None:
    try:
        record.labels = [finding(cell) for finding, cell in zip(findings, cells, strict=True)]
    except UserError as error:
        blame(listing.problems, [record], f"{record.where}: {error}")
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


def list_mrnet(root: Path, findings: Sequence[Labels], plane: str, task: str) -> Listing:
    """The knee paper tests on MRNet's `valid`, and takes 120 exams of `train` for validation."""
    listing = Listing(root, "MRNet", validation_share=_MRNET_VALIDATION_SHARE)
    for folder, split in (("train", "train"), ("valid", "test")):
        labels = [_mrnet_labels(root / f"{folder}-{(finding.column or task).lower()}.csv") for finding in findings]
        for name, (number, _) in labels[0].items():
            exam = f"{folder}/{plane}/{name}.npy"
            cells = [own.get(name, (0, ""))[1] for own in labels]
            _add(listing, Record(exam, root / exam, split=split, row=number), findings, cells)
    return listing


def list_kneemri(root: Path, parse: Labels) -> Listing:
    listing = Listing(root / "metadata.csv", "KneeMRI")
    files = {path.name: path for path in sorted(root.glob("**/*.pck"))}
    for number, cells in sheets.read_rows(root / "metadata.csv", [["volumeFilename"], ["aclDiagnosis"], ["examId"]])[1]:
        image = files.get(cells["volumefilename"], root / cells["volumefilename"])
        record = Record(image.relative_to(root).as_posix(), image, patient=cells["examid"], columns=cells, row=number)
        _add(listing, record, [parse], [cells["acldiagnosis"]])
    return listing
