import json
import shutil

import nibabel
import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score, roc_auc_score

from mskmri import Predictor, read_exam
from mskmri.datasets.phantoms import write_phantoms
from mskmri.model.trained import Model
from tests.helpers import (
    KNEE,
    evaluate,
    infer,
    make_series,
    probabilities,
    read_rows,
    refusal,
    save_series,
    stack,
    train,
    write_arrays,
    write_rows,
    write_series,
)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_metrics_follow_from_the_predictions(shoulder, graded_data, tmp_path):
    rows, classes = evaluate(shoulder, graded_data, tmp_path), ["normal", "partial", "full"]
    labels, called = ([classes.index(row[key]) for row in rows] for key in ("label", "prediction"))
    summary = metrics(tmp_path)
    assert [row["exam"] for row in rows] == [f"{i:04d}.npy" for i in range(27, 36)]
    assert summary["auc"] == pytest.approx(roc_auc_score(labels, probabilities(rows), multi_class="ovr"))
    assert summary["f1_weighted"] == pytest.approx(f1_score(labels, called, average="weighted"))
    assert summary["confusion_matrix"] == confusion_matrix(labels, called).tolist()


def test_one_exam_in_every_format_has_one_answer(knee, tmp_path):
    datasets, affine = make_series(stack(), spacing=(0.5, 0.5, -4))
    save_series(tmp_path / "exams/dicom", datasets)
    np.save(tmp_path / "exams/array.npy", stack())
    np.save(tmp_path / "exams/rescaled.npy", stack() * 16.0)
    nibabel.save(
        nibabel.Nifti1Image(stack(), affine).as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "exams/a.nii"
    )
    for _ in range(2):  # results among the exams are not taken for exams
        found = probabilities(infer(knee, tmp_path / "exams", tmp_path / "exams/out", explain=True))
        assert len(found) == 4 and np.ptp(found, axis=0).max() < 1e-5


def test_broken_exams_do_not_stop_a_batch(knee, tmp_path):
    exams = write_series(tmp_path / "exams/ct", Modality="CT").parent
    np.save(exams / "=SUM(A1).npy", stack())
    np.save(exams / "long.npy", stack(0, (40, 24, 20)))
    (exams / "empty.nii.gz").touch()
    assert "2 refused" in refusal(infer, knee, exams, tmp_path / "out")
    rows = {row["exam"]: row for row in read_rows(tmp_path / "out/predictions.csv")}
    assert {name: row["status"] for name, row in rows.items()} == {
        "'=SUM(A1).npy": "ok",
        "ct": "refused",
        "empty.nii.gz": "refused",
        "long.npy": "ok",
    }
    assert "CT" in rows["ct"]["message"] and rows["ct"]["p_torn"] == rows["ct"]["prediction"] == ""
    assert "slice count, 40, is far outside" in rows["long.npy"]["message"]


def test_earlier_results_survive_inference_and_a_refused_option(knee, binary_data, tmp_path):
    rows = evaluate(knee, binary_data, tmp_path)
    assert refusal(evaluate, knee, binary_data, tmp_path, explain=True, explain_method="rollout")
    assert read_rows(tmp_path / "predictions.csv") == rows
    infer(knee, binary_data / "0000.npy", tmp_path)
    assert metrics(tmp_path)["n_exams"] == len(rows)


def test_an_interrupted_batch_keeps_its_rows(knee, binary_data, tmp_path, monkeypatch):
    def call(self, exam, original=Predictor.__call__, **options):
        if exam.record.exam == "0003.npy":
            raise KeyboardInterrupt
        return original(self, exam, **options)

    monkeypatch.setattr(Predictor, "__call__", call)
    with pytest.raises(KeyboardInterrupt):
        infer(knee, binary_data, tmp_path)
    assert len(read_rows(tmp_path / "predictions.csv")) == 3


def test_a_table_needs_no_labels_and_can_name_the_series(knee, tmp_path):
    for number in (3, 7):
        write_series(tmp_path / "study", stack(number), SeriesNumber=number, SeriesDescription=f"SAG #{number}")
    write_rows(tmp_path / "list.csv", [{"image": "study", "series": 7}])
    assert infer(knee, tmp_path, tmp_path / "out", labels="list.csv")[0]["series"] == "7: SAG #7"
    assert infer(knee, tmp_path / "study", tmp_path / "out", series="sag #3")[0]["series"] == "3: SAG #3"


def test_the_saved_split_is_for_its_own_cohort_only(tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1] * 10)
    rows = [row | {"label": 2 - int(row["label"])} for row in read_rows(data / "labels.csv")]
    write_rows(data / "grades.csv", rows)
    bundle = train(KNEE, data, tmp_path / "bundle", labels="grades.csv", label_map="1=torn,2=intact")
    held_out = [(row["exam"], row["label"]) for row in Model.in_bundle(bundle).split if row["split"] == "test"]
    moved = shutil.move(data, tmp_path / "moved")
    assert [(row["exam"], row["label"]) for row in evaluate(bundle, moved, tmp_path / "own")] == held_out
    external = write_arrays(tmp_path / "external", [0, 1] * 10, seed=9)  # with the same file names
    assert [row["label"] for row in evaluate(bundle, external, tmp_path / "other")] == ["intact", "torn"] * 10


def test_seen_exams_and_patients_are_refused(knee, binary_data, tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1] * 3, seed=7, patients=["P0-3", *"bcdef"])
    np.save(data / "0001.npy", np.load(binary_data / "0017.npy")[::-1])
    message = refusal(evaluate, knee, data, tmp_path / "out")
    assert "trained on patient P0-3" in message and "tuned on this exam" in message
    assert (metrics(tmp_path / "out")["n_exams"], metrics(tmp_path / "out")["n_refused"]) == (4, 2)
    evaluate(knee, data, tmp_path / "out", allow_overlap=True)
    assert metrics(tmp_path / "out")["n_seen_in_training"] == 1


def test_results_by_group(knee, tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1, 0, 1, 0, 0], seed=8)
    write_rows(
        data / "labels.csv", [row | {"Site Name": "AB"[i > 3]} for i, row in enumerate(read_rows(data / "labels.csv"))]
    )
    evaluate(knee, data, tmp_path / "out", group_by="Site Name", report=True)
    groups = metrics(tmp_path / "out")["groups"]["Site Name"]
    assert (groups["A"]["n_exams"], groups["B"]["n_exams"], groups["B"]["auc"]) == (4, 2, None)
    assert "columns are" in refusal(evaluate, knee, data, tmp_path / "out", group_by="scanner")


def test_phantoms_are_studies_whose_masks_lie_on_the_lesion(tmp_path):
    data = write_phantoms(tmp_path, "shoulder", [3, 3, 3], size=64)
    for row in read_rows(data / "labels.csv"):
        exam, mask = read_exam(data / row["image"], "coronal"), nibabel.load(data / row["mask"])
        assert exam.meta["exam"].series == "4: COR T2" and len(list((data / row["image"]).iterdir())) == 3
        np.testing.assert_allclose(exam.affine, mask.affine, atol=1e-3)
        lesion = exam[0].numpy()[mask.get_fdata() > 0]
        assert lesion.size == 0 if row["label"] == "normal" else lesion.mean() > np.percentile(exam.numpy(), 85)
