"""What a trained bundle remembers of its dataset: `split.csv` and `dataset.json`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mskmri.datasets.records import LEFT_OUT, Record
from mskmri.files import file_sha256
from mskmri.spelling import canonical
from mskmri.training.job import TrainingJob


def split_rows(job: TrainingJob) -> list[dict[str, Any]]:
    rows = [_split_row(job, entry.record, entry.facts.fingerprints) for entry in job.audit.entries]
    return rows + [
        _split_row(job, record, []) | {"split": LEFT_OUT, "reason": why} for record, why in job.audit.left_out
    ]


def _split_row(job: TrainingJob, record: Record, fingerprints: Sequence[str]) -> dict[str, Any]:
    names = {"exam": record.exam, "series": record.series, "patient_id": record.patient, "split": record.split}
    labels = [str(finding.written(label)) for finding, label in zip(job.findings, record.labels, strict=True)]
    return names | {"label": "|".join(labels), "fingerprint": " ".join(fingerprints)}


def dataset_facts(job: TrainingJob) -> dict[str, Any]:
    source, patients = Path(job.listing.source or "").resolve(), {}
    for split in ("train", "val"):
        earlier = job.earlier.dataset.get("patients", {}).get(split, []) if job.earlier else []
        patients[split] = sorted(
            {canonical(e.record.patient) for e in job.audit.part(split) if e.record.patient} | {*earlier}
        )
    folder = job.settings.dataset_dir and str(Path(job.settings.dataset_dir).resolve())
    sha256 = file_sha256(source) if source.is_file() else None
    return {"source": str(source), "sha256": sha256, "folder": folder, **job.settings.table, "patients": patients}
