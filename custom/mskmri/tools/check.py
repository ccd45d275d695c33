"""`mskmri check`: training's own audit, with a table of every exam and contact sheets of what the network will see."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mskmri.config.workflows import open_workflow
from mskmri.console import aligned, log, some
from mskmri.datasets.cache import Entry
from mskmri.datasets.cohort import Cohort
from mskmri.datasets.folders import holds_only_results
from mskmri.datasets.prepared import MEASURES
from mskmri.datasets.records import LEFT_OUT, SPLITS, raise_problems
from mskmri.datasets.shortcuts import DECIDES, HELPS, sources_of
from mskmri.files import write_csv
from mskmri.io import formats
from mskmri.io.volume import Identity
from mskmri.io.walk import is_clutter
from mskmri.outputs import OutputFolder
from mskmri.reports.groups import cohort_table
from mskmri.tools.contact import draw_sheets, tiles_of

_COLUMNS = (
    "exam",
    "status",
    "label",
    "split",
    "patient_id",
    "series",
    "contrast",
    *MEASURES,
    "message",
    *Identity._fields,
    "site",
    "scanner",
    "outlier",
)
_LISTED = 30  # a larger dataset's exams are in the table only


def check_dataset(
    dataset_dir: Path, bundle: Path, output_dir: Path, overlays: Sequence[Path] = (), **overrides: Any
) -> None:
    """Raises `UserError` with every problem that would stop or spoil training, after writing the outputs."""
    folder = OutputFolder(output_dir)
    folder.require_free("exams.csv", "cohort.csv", "no_anatomy.csv", "contact_sheet.png")
    workflow = open_workflow(bundle, "train", overlays, dataset_dir=dataset_dir, **overrides)
    cohort: Cohort = workflow.parser.get_parsed_content("job").audit
    if strays := _unlisted(cohort):
        cohort.warnings.append(
            f"{len(strays)} exams lie among the others, unlabelled and not in the table: {some(strays)}"
        )
    entries = cohort.entries + cohort.unlabelled
    rows = [_row(entry, cohort) for entry in entries]
    tiles = tiles_of(entries, [row.get("label", "unlabelled") for row in rows], cohort.cache)
    oddities = {id(tile.entry): tile.oddity for tile in reversed(tiles) if tile.oddity}
    rows = [row | {"outlier": oddities.get(id(entry))} for row, entry in zip(rows, entries, strict=True)]
    refused = {id(refusal.record) for refusal in cohort.refusals}
    rows += [{"exam": r.exam, "status": LEFT_OUT, "message": why} for r, why in cohort.left_out if id(r) not in refused]
    for refusal in cohort.refusals:
        status = "missing" if refusal.record.fault else "refused"
        rows.append({"exam": refusal.record.exam, "status": status, "message": refusal.reason})
    rows += [{"exam": record.exam, "status": "unlabelled"} for record in cohort.listing.unlabelled]
    rows += [{"exam": name, "status": "not in the table"} for name in strays + cohort.listing.unlisted]
    with folder.writing("exams.csv") as path:
        write_csv(path, _COLUMNS, rows)
    draw_sheets(folder, tiles, cohort.cache)
    _write_tables(folder, cohort)

    if cohort.could_skip:
        cohort.warnings.append("--skip_unusable true leaves out the exams that are missing or cannot be used")
    log.info(cohort.summary())
    if entries:
        log.info(_describe(entries))
        for finding, own in zip(cohort.findings, cohort.shortcuts, strict=True):
            log.info(f"{finding.column or 'The label'}: {own or 'too few patients to look for shortcuts'}.")
        cohort.cache.report()
    log.info(f"Every exam: {output_dir / 'exams.csv'}\nWhat the network will see: {output_dir / 'contact_sheet*.png'}")
    advice = "a model would learn that in place of the finding, so add exams of every class from each source"
    spoiled = [f"{text}; {advice}" for text in cohort.shortcuts_that_reach(DECIDES)]
    raise_problems(cohort.listing.source or dataset_dir, cohort.problems + spoiled)
    if cohort.shortcuts_that_reach(HELPS):
        log.info("Nothing would stop training. Judge a model by how far it passes the AUC with no anatomy.")
    else:
        log.info("Nothing would stop or spoil training.")


def _write_tables(folder: OutputFolder, cohort: Cohort) -> None:
    folder.remove("cohort.csv", "no_anatomy.csv")
    parts = {split: [(e.record, e.facts) for e in cohort.part(split)] for split in SPLITS if cohort.part(split)}
    if parts:
        _, *rows = cohort_table(parts, labels={own.column or "label": own.classes for own in cohort.findings})
        folder.write_table("cohort.csv", [dict(zip(["trait", *parts], row, strict=True)) for row in rows])
    cues = [
        {"finding": finding.column or "label", "cue": cue.name, "auc": cue.auc, "evidence": cue.evidence}
        for finding, own in zip(cohort.findings, cohort.shortcuts, strict=True)
        for cue in (own.cues if own else ())
    ]
    if cues:
        folder.write_table("no_anatomy.csv", cues)


def _row(entry: Entry, cohort: Cohort) -> dict[str, Any]:
    record, facts = entry.record, entry.facts
    labels = [str(finding.written(own)) for finding, own in zip(cohort.findings, record.labels, strict=False)]
    label = {"status": "ok", "label": "|".join(labels)} if record.is_labelled else {"status": "unlabelled"}
    if record.problems:
        label["status"] = "problem"
    names = {
        "exam": record.exam,
        "split": record.split,
        "patient_id": record.patient,
        "message": "; ".join([*record.problems, *facts.notes, *(objection.text for objection in facts.objections)]),
        "contrast": ", ".join(facts.contrasts),
    }
    return (
        asdict(facts) | {"slices": facts.slices} | label | names | facts.identity._asdict() | sources_of(record, facts)
    )


def _unlisted(cohort: Cohort) -> list[str]:
    """What lies beside the table's exams and looks like them."""
    if cohort.listing.layout != "table" or any(record.study_uid for record in cohort.listing.records):
        return []
    listed = {record.image for record in cohort.listing.records + cohort.listing.unlabelled}
    taken = listed | {parent for path in listed for parent in path.parents}
    has_folders = {path.parent for path in listed if path.is_dir()}
    return sorted(
        path.name
        for folder in {path.parent for path in listed if path.parent.is_dir()}
        for path in folder.iterdir()
        if path not in taken and not is_clutter(path.name)
        if (formats.reader_for(path) or path.suffix == ".zip")
        or (folder in has_folders and path.is_dir() and not holds_only_results(path))
    )


def _describe(entries: Sequence[Entry]) -> str:
    rows: list[list] = [["", "least", "median", "most"]]
    for key, (name, unit) in MEASURES.items():
        if values := [
            value for e in entries for own in e.facts.each_series if (value := getattr(own, key)) is not None
        ]:
            rows.append(
                [name + (unit and f" ({unit.strip()})"), *(f"{v:.4g}" for v in np.percentile(values, [0, 50, 100]))]
            )
    lines = [aligned(rows)]
    if len(entries) <= _LISTED:
        lines += [f"  {entry.record.exam}: series {entry.facts.series}" for entry in entries if entry.facts.series]
    elif series := Counter(own.description or own.series for e in entries for own in e.facts.each_series if own.series):
        lines.append(f"Series chosen: {some([f'{name} ({count})' for name, count in series.most_common()], 10)}")
    notes = Counter(note for entry in entries for note in entry.facts.notes)
    return "\n".join(lines + [f"Note, on {count} exams: {note}." for note, count in notes.most_common(10)])
