"""Reading a study against MONAI's reader, and `mskmri check` and the report on 2,500 exams."""

import tempfile
import time
from pathlib import Path

import numpy as np
from monai.data import PydicomReader
from pydicom.uid import generate_uid

import mskmri
from benchmarks.common import BUNDLES, command, fastest, header, row, silence, texture, verdict
from mskmri.config.workflows import open_workflow, run_workflow
from mskmri.files import write_csv
from mskmri.inference.predict import Answer, Prediction
from mskmri.inference.selection import list_for_evaluation
from mskmri.io.dicom.writer import write_series
from mskmri.io.geometry import DISPLAY
from mskmri.model.trained import Model
from mskmri.reports.results import EvaluationWriter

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


def reporting(folder):
    """Random scores, and the errors shown at the knee paper's size with 61 slices."""
    options = {"dataset_dir": folder, "labels": "10.csv", "cache_dir": folder / "cache", "pretrained": False}
    run_workflow(BUNDLES["knee"], "train", output_dir=folder / "bundle", epochs=1, freeze_backbone=True, **options)
    model, random = Model.in_bundle(folder / "bundle"), np.random.default_rng(0)
    exams = list_for_evaluation(model, folder, labels=f"{EXAMS}.csv")
    np.save(folder / "long.npy", texture((61, 256, 256), 0))
    evaluation = open_workflow(folder / "bundle", "evaluate", output_dir=folder / "out")
    writer = EvaluationWriter(evaluation.parser.get_parsed_content("predictor"), exams)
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


def main():
    silence()
    with tempfile.TemporaryDirectory() as scratch:
        reading(Path(scratch, "study"))
        checking(Path(scratch, "exams"))
        reporting(Path(scratch, "exams"))


if __name__ == "__main__":
    main()
