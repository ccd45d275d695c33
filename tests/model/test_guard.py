import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from mskmri.cli import main
from mskmri.datasets.prepared import prepare
from mskmri.datasets.records import Record
from mskmri.model.trained import Model
from tests.helpers import (
    KNEE,
    evaluate,
    infer,
    make_series,
    read_rows,
    refusal,
    save_series,
    shared_data,
    stack,
    train,
    write_arrays,
    write_rows,
)

PD = {"RepetitionTime": 2800, "EchoTime": 32}
T1 = {"RepetitionTime": 500, "EchoTime": 11}


def as_dicom(folder, pixels, **tags):
    tags = {"StudyInstanceUID": f"1.2.{sum(folder.name.encode())}"} | tags
    return save_series(folder, make_series(pixels.astype(np.uint16), spacing=(0.5, 0.5, -4), **tags)[0])


@pytest.fixture(scope="module")
def exams(binary_data, tmp_path_factory):
    """One exam for each cause, and one that is fine."""
    folder, familiar = tmp_path_factory.mktemp("causes"), np.load(binary_data / "0026.npy")
    as_dicom(folder / "fine", familiar, AccessionNumber="007", Laterality="L", **PD)
    as_dicom(folder / "contrast", familiar, **T1)
    as_dicom(folder / "body_part", familiar, BodyPartExamined="BRAIN", **PD)
    as_dicom(folder / "incomplete", familiar, ImagesInAcquisition=20, **PD)
    as_dicom(folder / "unfamiliar", stack(), **PD)
    return folder


def statuses(bundle, exams, output, **options):
    refusal(infer, bundle, exams, output, **{"accept": ""} | options)
    return {row["exam"]: row for row in read_rows(output / "predictions.csv")}


@pytest.mark.parametrize(
    "options", [{}, {"model": "model.ts"}, {"model": "model.onnx"}, {"explain": True}, {"series": "1"}]
)
def test_each_cause_is_refused_on_each_route_and_names_its_way_through(knee, exams, tmp_path, options):
    rows = statuses(knee, exams, tmp_path, **options)
    fine = rows.pop("fine")
    assert (fine["status"], fine["message"], fine["accession"], fine["side"]) == ("ok", "", "007", "left")
    for cause, row in rows.items():
        assert (row["status"], row["p_torn"]) == ("refused", "") and row["message"].endswith(f"--accept {cause}.")
        assert row["study_uid"].startswith("1.2.") and not row.get("heatmap")


def test_accepting_one_cause_lifts_that_alone_and_leaves_a_note(knee, exams, tmp_path):
    rows = statuses(knee, exams, tmp_path, accept="contrast,unfamiliar")
    assert {name for name, row in rows.items() if row["status"] == "ok"} == {"fine", "contrast", "unfamiliar"}
    assert "its contrast is t1" in rows["contrast"]["message"]
    assert "--accept needs all, or some of" in refusal(infer, knee, exams, tmp_path, accept="everything")


def test_the_files_carry_the_guard_without_mskmri(knee, exams):
    steps = Model.in_bundle(knee).preprocessing()
    for name in ("fine", "unfamiliar"):
        (image,) = prepare(steps, Record(name, exams / name)).inputs
        session = onnxruntime.InferenceSession(knee / "models/model.onnx")
        (far,) = session.run(["unfamiliarity"], {"image": image.numpy()})
        assert (far > 1) == (torch.jit.load(knee / "models/model.ts").assess(image)[1] > 1).item() == (name != "fine")


def test_metrics_count_the_refused_by_cause(knee, exams, tmp_path):
    rows = [{"image": path, "label": 0} for path in (*sorted(exams.iterdir()), tmp_path / "absent.npy")]
    write_rows(tmp_path / "labels.csv", rows)
    refusal(evaluate, knee, tmp_path, tmp_path / "out", accept="")
    summary = json.loads((tmp_path / "out/metrics.json").read_text())
    causes = ("contrast", "body_part", "incomplete", "unfamiliar", "unreadable")
    assert (summary["n_exams"], summary["n_refused"], summary["refused"]) == (1, 5, dict.fromkeys(causes, 1))


def test_a_model_keeps_to_the_contrast_that_it_learned(binary_data, tmp_path):
    rows = read_rows(binary_data / "labels.csv")[:24]
    for i, row in enumerate(rows):
        as_dicom(tmp_path / f"data/{i}", np.load(binary_data / row["image"]), StudyInstanceUID=f"1.3.{i}", **T1)
    write_rows(tmp_path / "data/labels.csv", [row | {"image": i} for i, row in enumerate(rows)])
    bundle, pixels = train(KNEE, tmp_path / "data", tmp_path / "bundle"), np.load(binary_data / "0026.npy")
    as_dicom(tmp_path / "exams/both", pixels, SeriesNumber=2, **T1)
    for name in ("both", "pd"):
        as_dicom(tmp_path / "exams" / name, pixels, **PD)
    rows = statuses(bundle, tmp_path / "exams", tmp_path / "out", accept="unproven")
    assert (rows["both"]["status"], rows["both"]["series"]) == ("ok", "2") and "contrast is pd" in rows["pd"]["message"]


def test_training_refuses_what_headers_object_to(exams, tmp_path, capsys):
    data = write_arrays(tmp_path / "data", [0, 1] * 6)
    write_rows(
        data / "labels.csv",
        [*read_rows(data / "labels.csv"), {"image": exams / "body_part", "label": 0, "patient_id": "x"}],
    )
    assert "--accept body_part" in refusal(train, KNEE, data, tmp_path / "bundle")
    assert (
        main(["check", str(data), "--bundle", str(KNEE), "-o", str(tmp_path / "check"), "--accept", "body_part"]) == 0
    )


def test_a_study_of_both_knees_gets_two_rows_and_takes_one_label_for_each(knee, binary_data, tmp_path):
    for number, side in ((24, "L"), (25, "R")):
        as_dicom(
            tmp_path / "both", np.load(binary_data / f"00{number}.npy"), Laterality=side, SeriesNumber=number, **PD
        )
    rows = infer(knee, tmp_path / "both", tmp_path / "out", accept="")
    expected = [("both (left)", "left", "intact"), ("both (right)", "right", "torn")]
    assert [(row["exam"], row["side"], row["prediction"]) for row in rows] == expected
    write_rows(tmp_path / "labels.csv", [{"image": "both", "label": 1}])
    assert "side column" in refusal(evaluate, knee, tmp_path, tmp_path / "out")
    write_rows(tmp_path / "labels.csv", [{"image": "both", "label": i, "Side": side} for i, side in enumerate("LR")])
    assert [(row["exam"], row["side"], row["label"]) for row in evaluate(knee, tmp_path, tmp_path / "out")] == expected


def test_the_reported_cases_are_all_right(tmp_path):
    cases, out = shared_data("..") / "cases", tmp_path / "cases"
    subprocess.run([sys.executable, "-B", cases / "make_cases.py", out], check=True)
    bundle = train(KNEE, shared_data("brain-slabs"), tmp_path / "bundle", image_size=64)
    statuses(bundle, out / "exams", tmp_path / "out", accept="unproven")
    words = [sys.executable, "-B", cases / "score_cases.py", out, tmp_path / "out/predictions.csv"]
    assert subprocess.run(words, capture_output=True, text=True).stdout == "38 of 38 right\n"
    shutil.rmtree(out)
