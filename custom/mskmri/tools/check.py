"""`mskmri check`: training's own audit, with a table of every exam and contact sheets of what the network will see."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from mskmri.config.workflows import open_workflow
from mskmri.console import aligned, log, progress, some
from mskmri.datasets.cache import Entry
from mskmri.datasets.cohort import Cohort
from mskmri.datasets.layouts import holds_only_results
from mskmri.datasets.records import raise_problems
from mskmri.files import write_csv
from mskmri.io import formats
from mskmri.io.volume import Identity
from mskmri.io.walk import is_clutter
from mskmri.model.profile import MEASURES
from mskmri.outputs import OutputFolder
from mskmri.reports.pages import to_bytes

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
)
_LISTED = 30  # a larger dataset's exams are in the table only
_THUMBNAIL, _CAPTION, _PER_ROW, _PER_SHEET = 96, 26, 5, 100


def check_dataset(
    dataset_dir: Path, bundle: Path, output_dir: Path, overlays: Sequence[Path] = (), **overrides: Any
) -> None:
    """Raises `UserError` with every problem that would stop or spoil training, after writing the outputs."""
    folder = OutputFolder(output_dir)
    folder.require_free("exams.csv", "contact_sheet.png")
    workflow = open_workflow(bundle, "train", overlays, dataset_dir=dataset_dir, **overrides)
    cohort: Cohort = workflow.parser.get_parsed_content("job").audit
    if strays := _unlisted(cohort):
        cohort.warnings.append(
            f"{len(strays)} exams lie among the others, unlabelled and not in the table: {some(strays)}"
        )
    entries = cohort.entries + cohort.unlabelled
    rows = [_row(entry, cohort) for entry in entries]
    for refusal in cohort.refusals:
        status = "missing" if refusal.record.fault else "refused"
        rows.append({"exam": refusal.record.exam, "status": status, "message": refusal.reason})
    rows += [{"exam": record.exam, "status": "unlabelled"} for record in cohort.listing.unlabelled]
    rows += [{"exam": name, "status": "not in the table"} for name in strays + cohort.listing.unlisted]
    with folder.writing("exams.csv") as path:
        write_csv(path, _COLUMNS, rows)
    _draw_sheets(folder, cohort, entries)

    if cohort.refusals and not cohort.left_out:
        cohort.warnings.append("--skip_unusable true leaves out the exams that are missing or cannot be used")
    log.info(cohort.summary())
    if entries:
        log.info(_describe(entries))
        cohort.cache.report()
    log.info(f"Every exam: {output_dir / 'exams.csv'}\nWhat the network will see: {output_dir / 'contact_sheet.png'}")
    raise_problems(cohort.listing.source or dataset_dir, cohort.problems)
    log.info("Nothing would stop or spoil training.")


def _row(entry: Entry, cohort: Cohort) -> dict[str, Any]:
    record, facts = entry.record, entry.facts
    labels = [str(finding.written(own)) for finding, own in zip(cohort.findings, record.labels, strict=False)]
    label = {"status": "ok", "label": "|".join(labels)} if record.is_labelled else {"status": "unlabelled"}
    names = {
        "exam": record.exam,
        "split": record.split,
        "patient_id": record.patient,
        "message": "; ".join([*facts.notes, *(objection.text for objection in facts.objections)]),
        "contrast": ", ".join(facts.contrasts),
    }
    return asdict(facts) | {"slices": facts.slices} | label | names | facts.identity._asdict()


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
    elif series := Counter(own.series.split(": ")[-1] for e in entries for own in e.facts.each_series if own.series):
        lines.append(f"Series chosen: {some([f'{name} ({count})' for name, count in series.most_common()], 10)}")
    notes = Counter(note for entry in entries for note in entry.facts.notes)
    return "\n".join(lines + [f"Note, on {count} exams: {note}." for note, count in notes.most_common(10)])


def _draw_sheets(folder: OutputFolder, cohort: Cohort, entries: Sequence[Entry]) -> None:
    """Three slices of each exam, at a quarter, half and three quarters of the way through."""
    folder.remove("contact_sheet*.png")
    width, height = 3 * _THUMBNAIL + 8, _THUMBNAIL + _CAPTION + 4
    for page, start in enumerate(progress(range(0, len(entries), _PER_SHEET), "Drawing", unit="sheet"), 1):
        shown = entries[start : start + _PER_SHEET]
        sheet = Image.new("L", (width * min(_PER_ROW, len(shown)), height * -(-len(shown) // _PER_ROW)), 40)
        for place, entry in enumerate(shown):
            left, top, pixels = place % _PER_ROW * width, place // _PER_ROW * height, cohort.cache.pixels(entry)[0]
            for i in range(3):
                image = Image.fromarray(to_bytes(pixels[len(pixels) * (i + 1) // 4].numpy()))
                sheet.paste(image.resize((_THUMBNAIL, _THUMBNAIL)), (left + i * _THUMBNAIL, top + _CAPTION))
            row = _row(entry, cohort)
            caption = f"{row['exam'][-48:]}\n{row.get('label', 'unlabelled')}, {row['slices']} slices  {row['series']}"
            ImageDraw.Draw(sheet).text((left + 2, top + 1), caption[:100], fill=255, spacing=1)
        with folder.writing(f"contact_sheet{f'_{page}' if page > 1 else ''}.png") as path:
            sheet.save(path, compress_level=1)
