"""Which exams an evaluation covers, and which it must not count."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mskmri.config.settings import Kept, keys_kept
from mskmri.console import log
from mskmri.datasets.layouts import find_table, list_dataset
from mskmri.datasets.prepared import PreparedExam, prepare
from mskmri.datasets.records import LEFT_OUT, SPLITS, Listing, Record
from mskmri.errors import UserError
from mskmri.files import file_sha256
from mskmri.model.trained import Model
from mskmri.spelling import canonical

_SAMPLE = 3  # exams whose pixels are compared, to tell the training cohort from another with the same file names


def list_for_evaluation(
    model: Model,
    dataset_dir: str | Path | None,
    labels: str | Path | None = None,
    split: str = "test",
    cache_dir: str | None = None,
    **reading: Any,
) -> Listing:
    """The exams of one split, or every exam of a cohort that has no splits and is not the training cohort.

    The training table is found and read as it was in training, unless `reading` says otherwise.
    """
    if not model.is_trained or (dataset_dir is None and labels is None):
        return Listing()
    root, stored = Path(dataset_dir or "."), model.dataset
    if labels is None and stored.get("sha256"):
        source = Path(stored["source"])
        places = [root.absolute() / source.name]
        if stored.get("folder") == str(root.resolve()):
            places.insert(0, source)
        labels = next((place for place in places if place.is_file()), None)
    table = find_table(root, labels)
    if stored and _is_training_source(table or root, stored):
        reading = {key: reading.get(key) or stored.get(key) for key in keys_kept(Kept.TABLE)}
    reading |= {"labels": labels, "plane": model.plane, "task": model.settings["task"], "cache_dir": cache_dir}
    listing = list_dataset(dataset_dir, model.label_columns, whole_study=model.description.reads_whole_study, **reading)

    if all(record.split != "val" for record in listing.records) or any(r.yields_to_test for r in listing.records):
        _apply_saved_split(model, listing.records)
    if split != "all" and any(record.split for record in listing.records):
        present = [name for name in SPLITS if any(record.split == name for record in listing.records)]
        if split not in present:
            raise UserError(f"{listing.source} has no {split} exams. Give --split {' or '.join(present)}.")
        chosen = [record for record in listing.records if record.split == split]
        listing.records, listing.split, listing.elsewhere = chosen, split, len(listing.records) - len(chosen)
    elif split != "all":
        log.info(f"{listing.source} has no splits and is not the training cohort, so all of it is evaluated.")
    return listing


def _is_training_source(path: Path, stored: Mapping[str, Any]) -> bool:
    return Path(stored["source"]).is_relative_to(path.resolve()) or (
        path.is_file() and file_sha256(path) == stored["sha256"]
    )


def _apply_saved_split(model: Model, records: list[Record]) -> None:
    saved = {(row["exam"], row["series"]): row for row in model.split}
    if set(saved) != {(record.exam, record.series or "") for record in records}:
        return
    rows = [saved[record.exam, record.series or ""] for record in records]
    preprocessing = model.preprocessing()
    used = [(record, row) for record, row in zip(records, rows, strict=True) if row["fingerprint"]]
    sample = used[:: max(1, len(used) // _SAMPLE)]
    exams = ((prepare(preprocessing, record), row) for record, row in sample)
    if any(isinstance(exam, PreparedExam) and exam.facts.fingerprints[0] in row["fingerprint"] for exam, row in exams):
        for record, row in zip(records, rows, strict=True):
            is_shared = record.yields_to_test and row["split"] == LEFT_OUT
            if record.split is None or is_shared or (record.split, row["split"]) == ("train", "val"):
                record.split = row["split"]


class Overlap:
    """Catches an exam or patient that the model was trained or tuned on, unless `split` asks for just those.

    Exams are known by a hash of their pixels, which travels with the model. Patients are known by their ids, which
    stay in the trained bundle and reach no export.
    """

    def __init__(self, model: Model, split: str = "test") -> None:
        splits = {"train": [], "val": ["train"]}.get(split, ["train", "val"]) if model.is_trained else []
        self.exams = {name: model.seen(name) for name in splits}
        self.patients = {name: set(model.dataset.get("patients", {}).get(name, [])) for name in splits}

    def __call__(self, exam: PreparedExam) -> str | None:
        for split, fingerprints in self.exams.items():
            same_patient = bool(exam.record.patient) and canonical(exam.record.patient) in self.patients[split]
            if (same_exam := not fingerprints.isdisjoint(exam.facts.fingerprints)) or same_patient:
                what = "this exam" if same_exam else f"patient {exam.record.patient}"
                verb = "trained" if split == "train" else "tuned"
                return f"overlap: the model was {verb} on {what}. Remove the row, or give --allow_overlap true."
        return None
