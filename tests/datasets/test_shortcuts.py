import json
import shutil

import numpy as np
import pytest

from mskmri.cli import main
from mskmri.model.trained import Model
from tests.helpers import (
    KNEE,
    evaluate,
    read_rows,
    refusal,
    shared_data,
    stack,
    train,
    write_arrays,
    write_rows,
    write_series,
)


def check(data, output, *words):
    return main(["check", str(data), "--bundle", "knee_acl_tslice", "-o", str(output), "--image_size", "64", *words])


def scanners(folder, follows_label):
    rows = []
    for i in range(40):
        is_new = i % 2 if follows_label else i // 2 % 2
        tags = {
            "Manufacturer": "Acme",
            "ManufacturerModelName": ["Old", "New"][is_new],
            "SeriesDescription": "SAG PD FS",
        }
        pixels = stack(i, (4, 24, 20))[:, :: -1 if i == 7 else 1]
        write_series(folder / str(i), pixels, StudyInstanceUID=f"1.2.{i}", PatientID=f"p{i}", **tags)
        rows.append({"image": i, "label": i % 2})
    return write_rows(folder / "labels.csv", rows).parent


def test_labels_that_follow_the_scanner_fail_the_check_and_are_named_in_the_report(knee, tmp_path, capsys):
    data = scanners(tmp_path / "data", follows_label=True)
    assert check(data, tmp_path / "check") == 1
    said = capsys.readouterr()
    assert "scanner (AUC 1.00: torn in 20 of 20 with Acme New, and in 0 of 20 with Acme Old)" in said.err
    assert "Nothing would" not in said.out
    evaluate(knee, data, tmp_path / "eval", report=True)
    found = json.loads((tmp_path / "eval/metrics.json").read_text())["no_anatomy"]
    assert (found["auc"], found["gives_away"]) == (1, ["scanner"])
    assert "given away by scanner" in (tmp_path / "eval/report.html").read_text()


def test_mixed_scanners_pass_and_the_upside_down_exam_is_the_outlier(tmp_path):
    assert check(scanners(tmp_path / "data", follows_label=False), tmp_path / "check") == 0
    assert [row["exam"] for row in read_rows(tmp_path / "check/exams.csv") if row["outlier"]] == ["7"]
    cohort = {row["trait"]: row for row in read_rows(tmp_path / "check/cohort.csv")}
    assert cohort["exams"]["train"] == "28" and cohort["label: torn"]["train"] == "14 (50%)"


@pytest.mark.parametrize(("name", "least", "most"), [("brain-slabs", 0.6, 0.85), ("brain-halves", 0.4, 0.58)])
def test_the_known_shortcut_of_real_data_is_found(name, least, most, tmp_path):
    assert check(shared_data(name), tmp_path) == 0
    cues = {row["cue"]: float(row["auc"]) for row in read_rows(tmp_path / "no_anatomy.csv")}
    assert least < cues["gross size"] and max(cues.values()) < most


def test_a_trait_of_the_patient_alone_is_no_shortcut(tmp_path):
    labels = np.repeat(np.arange(16) % 2, 4).tolist()
    data = write_arrays(tmp_path / "data", labels, patients=[f"p{i // 4}" for i in range(64)])
    write_rows(data / "labels.csv", [row | {"site": row["patient_id"]} for row in read_rows(data / "labels.csv")])
    assert check(data, tmp_path / "check") == 0


def test_the_auc_of_a_site_is_that_of_its_counts(tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1] * 50)
    write_rows(
        data / "labels.csv",
        [r | {"site": "AB"[(i % 2) ^ (i < 12)]} for i, r in enumerate(read_rows(data / "labels.csv"))],
    )
    assert check(data, tmp_path / "check") == 0
    cues = {row["cue"]: float(row["auc"]) for row in read_rows(tmp_path / "check/no_anatomy.csv")}
    assert cues["site"] == pytest.approx(0.88)  # 44 of 50 on both sides


def splits_of(bundle):
    return {row["exam"]: row["split"] for row in Model.in_bundle(bundle).split}


def test_a_site_is_held_out_with_its_patients_and_evaluation_remembers(tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1] * 15, ["test"] * 2 + ["train"] * 28)
    rows = [row | {"Site": "C" if i >= 24 else "A"} for i, row in enumerate(read_rows(data / "labels.csv"))]
    rows[5]["patient_id"] = rows[25]["patient_id"]
    write_rows(data / "labels.csv", rows)
    splits = splits_of(bundle := train(KNEE, data, tmp_path / "model", test_on="site=c"))
    held_out = [row["image"] for row in rows[24:]]
    assert [exam for exam, split in splits.items() if split == "test"] == held_out
    assert {exam for exam, split in splits.items() if split == "left out"} == {"0000.npy", "0001.npy", "0005.npy"}
    assert [row["exam"] for row in evaluate(bundle, data, tmp_path / "eval")] == held_out
    assert len(evaluate(bundle, data, tmp_path / "eval", test_on="split=test")) == 2
    assert len(evaluate(bundle, data, tmp_path / "eval", split="val")) == list(splits.values()).count("val")
    moved = shutil.copytree(data, tmp_path / "moved")
    assert splits_of(train(bundle, moved, tmp_path / "again")) == splits  # without being told again
    assert not Model.in_bundle(train(bundle, data, tmp_path / "all", test_on="null")).dataset["test_on"]
    assert "holds A, C" in refusal(train, KNEE, data, tmp_path / "other", test_on="site=D")


@pytest.mark.parametrize(
    ("column", "mark", "rest"), [("split", "test", ""), ("is_test", "1", "0"), ("Holdout", "x", "")]
)
def test_marking_only_the_test_rows_is_enough(tmp_path, column, mark, rest):
    data = write_arrays(tmp_path / "data", [0, 1] * 10)
    write_rows(
        data / "labels.csv",
        [r | {column: mark if i < 4 else rest} for i, r in enumerate(read_rows(data / "labels.csv"))],
    )
    assert check(data, tmp_path / "check") == 0
    splits = [row["split"] for row in read_rows(tmp_path / "check/exams.csv")]
    assert splits[:4] == ["test"] * 4 and set(splits[4:]) == {"train", "val"}
