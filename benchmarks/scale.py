"""The commands on large inputs.

Usage: python -m benchmarks.scale [read] [check] [label] [cache] [drift]
"""

import datetime
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from monai.data import PydicomReader
from pydicom.uid import generate_uid

import mskmri
from benchmarks.common import BUNDLES, command, fastest, header, row, silence, texture, verdict, write_study
from benchmarks.speed import train
from mskmri.apps.watch.audit import Audit, Kind
from mskmri.config.workflows import open_workflow, run_workflow
from mskmri.datasets.upkeep import size_of
from mskmri.files import write_csv
from mskmri.inference.predict import Answer, Prediction
from mskmri.inference.selection import list_for_evaluation
from mskmri.io.dicom.writer import write_series
from mskmri.io.geometry import DISPLAY
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder
from mskmri.reports.analysis import Analysis
from mskmri.reports.results import EvaluationWriter
from tests.apps.label.client import ours

EXAMS = 2500


def reading(folder):
    study = generate_uid()
    series = [
        ("sagittal", 3000, 70),
        ("sagittal", 500, 10),
        ("coronal", 3000, 70),
        ("coronal", 500, 10),
        ("axial", 3000, 70),
    ]
    for number, (plane, repetition, echo) in enumerate(series, 1):
        affine = np.eye(4)
        affine[:3, :3] = DISPLAY[plane][::-1].T * [0.3, 0.3, 3.5]
        tags = {"StudyInstanceUID": study, "SeriesNumber": number, "RepetitionTime": repetition, "EchoTime": echo}
        write_series(folder / str(number), texture((30, 512, 512), number).T.astype(np.uint16), affine, **tags)
    reader = PydicomReader()
    theirs, ours = fastest(
        lambda: [reader.get_data(reader.read(str(path))) for path in folder.iterdir()],
        lambda: mskmri.read_exam(folder, "sagittal"),
        repeats=5,
    )
    header("Five series of 30 x 512 x 512", "PydicomReader (s)", "read_exam (s)", "Ratio")
    row("the sagittal T2", f"{theirs:.3f}", f"{ours:.3f}", verdict(theirs / ours, 2, 1, "x"))


def checking(folder):
    folder.mkdir()
    for i in range(EXAMS):
        np.save(folder / f"{i}.npy", texture((12, 96, 96), i))
    header("mskmri check, 12 x 96 x 96 at 128 pixels", "Seconds", "Peak memory (GB)")
    for count in (10, EXAMS // 10, EXAMS):
        write_csv(
            folder / f"{count}.csv", ["image", "label"], ({"image": f"{i}.npy", "label": i % 2} for i in range(count))
        )
        options = [
            "--labels",
            f"{count}.csv",
            "--cache_dir",
            folder / f"cache{count}",
            "--image_size",
            128,
            "-o",
            folder / "out",
        ]
        seconds, memory = command("-m", "mskmri", "check", folder, "--bundle", BUNDLES["knee"], *options)
        row(f"{count} exams", f"{seconds:.1f}", f"{memory:.2f}")
    reporting(folder)


def reporting(folder):
    """Random scores, and the errors shown at the knee paper's size with 61 slices."""
    options = {"dataset_dir": folder, "labels": "10.csv", "cache_dir": folder / "cache", "pretrained": False}
    run_workflow(BUNDLES["knee"], "train", output_dir=folder / "bundle", epochs=1, freeze_backbone=True, **options)
    model, random = Model.in_bundle(folder / "bundle"), np.random.default_rng(0)
    exams = list_for_evaluation(model, folder, labels=f"{EXAMS}.csv")
    np.save(folder / "long.npy", texture((61, 256, 256), 0))
    predictor = open_workflow(folder / "bundle", "evaluate", accept="all").parser.get_parsed_content("predictor")
    writer = EvaluationWriter(
        OutputFolder(folder / "out"), model, Analysis(exams, model.label_columns), lambda _: predictor
    )
    for record in exams.records:
        record.image, p = folder / "long.npy", 0.7 * random.random() + 0.3 * record.label
        answer = Answer(model.finding, np.array([1 - p, p]), record.label)
        writer.predictions.append(Prediction(record, {model.finding.name: answer}))
    began = time.perf_counter()
    writer.finish()
    header("Report", "Seconds (limit 30)", "MB (limit 20)")
    row(
        f"{EXAMS} exams",
        f"{time.perf_counter() - began:.1f}",
        f"{(folder / 'out/report.html').stat().st_size / 1e6:.1f}",
    )


def labelling(folder):
    """A folder of MRNet's size in studies, with 30 files each."""
    for i in range(1370):
        write_study(folder / f"studies/{i}", (10, 16, 16), seed=i, series=3)
    write_csv(folder / "studies/labels.csv", ["image", "label"], ({"image": i, "label": i % 2} for i in range(1000)))
    header(
        "mskmri label, 1,370 studies", "Start (s)", "Worklist", "Next exam", "Its series", "An unknown name", "Export"
    )
    for run in ("first", "second"):
        began = time.perf_counter()
        with ours(folder, folder / "studies", BUNDLES["knee"]) as client:
            start = time.perf_counter() - began
            seconds = fastest(
                lambda: client("GET", "/datastore/?output=all"),
                lambda: client("POST", "/activelearning/uncertainty", json={"path": False}),
                lambda: client("GET", "/datastore/image/info?image=7|"),
                lambda: client("GET", "/datastore/image/info?image=absent", 400),
                lambda: client("GET", "/labels.csv"),
                repeats=1,
            )
        row(f"{run} run", f"{start:.0f}", *(f"{own:.2f}" for own in seconds))


def caching(folder):
    """`recommended` on three planes of MRNet's size."""
    for i in range(20):
        write_study(folder / f"data/{i}", (30, 256, 256), seed=i, series=3)
    write_csv(folder / "data/labels.csv", ["image", "label"], ({"image": i, "label": i % 2} for i in range(20)))
    sizes = []
    for _ in range(2):
        train("knee", ["recommended", "whole_study"], folder / "data", folder, epochs=1, accept="unproven")
        sizes.append(size_of(folder / "mskmri-cache") / 20e6)
        for file in (folder / "data").rglob("*.dcm"):
            file.chmod(0o640)
    header("Cache for a study of 90 slices (MB)", "After a chmod", "For 1,370 studies (GB)", "mskmri cache (s)")
    seconds, _ = command("-m", "mskmri", "cache", "--cache_dir", folder)
    row(*(f"{value:.1f}" for value in (*sizes, sizes[0] * 1.37, seconds)))


def drifting(folder):
    """Five years of 55 results a day."""
    folder.mkdir()
    audit, detail = (
        Audit(folder),
        json.dumps({"causes": [], "unfamiliarity": 0.4, "findings": {"tear": {"called": True}}}),
    )
    audit.add(Kind.MODEL, model="m", findings={"tear": {"exams": 99, "auc": 0.9, "called": 0.2}}, unfamiliarity=0.4)
    days = [(datetime.date(2020, 1, 1) + datetime.timedelta(i // 55)).isoformat() for i in range(100_000)]
    with audit.database:
        audit.database.executemany(
            "insert into events (time, kind, model, study, side, scanner, detail) "
            "values (?, 'scored', 'm', ?, '', ?, ?)",
            [(day, i, "ABC"[i % 3], detail) for i, day in enumerate(days)],
        )
    header("mskmri drift", "Seconds", "Peak memory (GB)")
    row(
        "100,000 results", *(f"{value:.1f}" for value in command("-m", "mskmri", "drift", folder, "-o", folder / "out"))
    )


def main():
    silence()
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {"read": reading, "check": checking, "label": labelling, "cache": caching, "drift": drifting}
        for name in sys.argv[1:] or jobs:
            jobs[name](Path(scratch, name))


if __name__ == "__main__":
    main()
