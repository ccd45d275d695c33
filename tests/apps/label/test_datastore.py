import json
import os

import nibabel
import numpy as np

from mskmri import read_exam
from mskmri.datasets.findings import Labels
from mskmri.datasets.layouts import list_dataset
from mskmri.files import write_json
from mskmri.model.trained import Model
from tests.apps.label.client import needs_label
from tests.helpers import (
    make_series,
    read_rows,
    refusal,
    save_series,
    stack,
    write_arrays,
    write_rows,
)

pytestmark = needs_label


def datastore_of(studies, bundle, finding=None):
    from mskmri.apps.label.datastore import ExamDatastore
    from mskmri.apps.label.sources import FolderSource

    models = [Model.in_bundle(bundle)]
    models[0].finding.name = finding or models[0].finding.name
    return ExamDatastore(FolderSource(studies, models), studies / "labels", models)


def add_study(folder, uid, name="{uid}.dcm", **tags):
    return save_series(folder, make_series(stack(int(uid[-1])), StudyInstanceUID=uid, **tags)[0], name)


def test_a_label_stays_with_its_exam(knee, tmp_path):
    studies, long_name = tmp_path / "studies", "右膝の検査" * 14
    for uid in ("1.5", "1.7"):
        add_study(studies / "flat", uid, uid + "-{i}.dcm")
    add_study(studies / "ann/2024", "1.8")
    add_study(studies / "bob", "1.9", Laterality="L")
    for seed, name in enumerate(("a", long_name)):
        np.save(studies / f"{name}.npy", stack(seed))
    datastore = datastore_of(studies, knee)
    (label := tmp_path / "label.json").write_text('"torn"')
    for id in ("flat (1.5)", "ann", "bob", "a", long_name):
        datastore.save_label(id, label, "final", {})

    add_study(studies / "flat", "1.1", "0-{i}.dcm")
    add_study(studies / "ann/2025", "1.2")
    add_study(studies / "bob", "1.9", Laterality="R", SeriesNumber=2)
    nibabel.save(nibabel.Nifti1Image(stack(9), np.diag([4, 1, 1, 1])), studies / "a.nii")
    (studies / f"{long_name}.npy").rename(studies / "renamed.npy")
    np.save(studies / f"{long_name}.npy", stack(7))
    datastore.refresh()
    assert datastore.get_labeled_images() == ["a.npy", "ann/2024", "bob (left)", "flat (1.5)", "renamed"]
    write_json(table := tmp_path / "datalist.json", datastore.datalist())
    exams = [
        read_exam(r.image, files=r.files, side=r.side).meta["exam"].identity
        for r in list_dataset(table, [Labels(["intact", "torn"])]).checked().records
    ]
    assert [(exam.study_uid, exam.side) for exam in exams[1:4]] == [("1.8", ""), ("1.9", "left"), ("1.5", "")]


def test_labels_of_format_1_reach_the_exams_that_they_were_given_to(knee, tmp_path):
    for uid in ("1.5", "1.7"):
        add_study(tmp_path / "flat", uid, uid + "-{i}.dcm")
    add_study(tmp_path / "ann/2024", "1.8")
    np.save(tmp_path / "a.npy", stack())
    for path in tmp_path.rglob("*"):
        os.utime(path, (1000, 1000))
    for kind in ("final", "final.info", "info"):
        (tmp_path / "labels" / kind).mkdir(parents=True)
    (tmp_path / "labels/.mskmri-output").touch()
    for name in ("flat%20%28study%201%29", "ann", "a", "gone"):
        (tmp_path / f"labels/final/{name}.json").write_text('{"label": "Torn"}')
        write_json(
            tmp_path / f"labels/final.info/{name}.json",
            {"ts": 2000, "suffix": ".json", "class": "torn", "patient_id": name},
        )
    write_json(tmp_path / "labels/info/a.json", {"note": "kept"})
    add_study(tmp_path / "flat", "1.1", "0-{i}.dcm")
    add_study(tmp_path / "ann/2025", "1.2")
    for datastore in (datastore_of(tmp_path, knee), datastore_of(tmp_path, knee)):
        assert datastore.get_labeled_images() == ["a", "ann/2024", "flat (1.5)"]
        assert json.load(datastore.get_label("a", "final")) == {"label": "Torn"}
        assert datastore.get_image_info("a")["note"] == "kept" and datastore.record("ann/2024").patient == "ann"
    assert (tmp_path / "labels/final/gone.json").exists()


def test_a_tables_labels_are_imported_but_never_over_a_readers(knee, tmp_path):
    from mskmri.apps.label.tables import for_training

    studies = write_arrays(tmp_path / "studies", [0, 1] * 3, ["train"] * 5 + ["test"])
    datastore = datastore_of(studies, knee)
    for id, label in (("0000", "torn"), ("0002", "unsure")):
        write_json(tmp_path / "label.json", {"label": label, "reader": "AB"})
        datastore.save_label(id, tmp_path / "label.json", "final", {})
    rows = read_rows(studies / "labels.csv")
    write_rows(studies / "labels.csv", [row | {"label": 0} if i == 1 else row for i, row in enumerate(rows)])

    labelled = datastore_of(studies, knee).labelled()
    table = for_training(labelled, Model.in_bundle(knee))
    assert [(row["image"][-5], row["label"], row["reader"], row.get("split")) for row in table] == [
        ("0", "torn", "AB", None),
        ("1", "intact", "imported from labels.csv", None),
        ("3", "torn", "imported from labels.csv", None),
        ("4", "intact", "imported from labels.csv", None),
        ("5", "torn", "imported from labels.csv", "test"),
    ]
    datastore.remove_label("0002", "final")
    assert [row["label"] for row in datastore.history() if row["exam"] == "0002"] == ["intact", "unsure"]
    datastore.refresh()
    assert [row["label"] for row in datastore.history() if row["exam"] == "0002"] == ["intact", "unsure", "intact"]


def test_one_findings_label_is_never_anothers(knee, tmp_path):
    studies = write_arrays(tmp_path / "studies", [1])
    assert datastore_of(studies, knee).labelled()[0].given == {"ACL tear": "torn"}
    (studies / "labels.csv").unlink()
    meniscus = datastore_of(studies, knee, finding="Meniscal tear")
    assert meniscus.labelled()[0].given == {"ACL tear": "torn"} and meniscus.unserved_findings() == ["ACL tear"]


def test_the_patient_of_a_test_exam_without_a_label_is_not_trained_on(knee, tmp_path):
    for number, patient in enumerate("aab"):
        add_study(tmp_path / f"{number}", f"1.{number}", PatientID=patient)
    (tmp_path / "labels.csv").write_text("image,label,split\n0,,test\n1,torn,train\n2,torn,train\n")
    assert [own.record.exam for own in datastore_of(tmp_path, knee).without_test_patients()] == ["2"]


def test_a_folder_for_each_class_is_imported(knee, tmp_path):
    for seed, name in enumerate(("intact", "torn")):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", stack(seed))
    assert [row["label"] for row in datastore_of(tmp_path, knee).datalist()] == ["intact", "torn"]


def test_no_header_is_read_twice(knee, tmp_path, monkeypatch):
    from mskmri.io.dicom import files

    for uid in ("1.5", "1.7"):
        add_study(tmp_path / "flat", uid, uid + "-{i}.dcm")
    datastore = datastore_of(tmp_path, knee)
    monkeypatch.setattr(files, "_parse", None)
    monkeypatch.setattr(files, "sort_out", None)
    assert "no exam called" in refusal(datastore.get_image_info, "absent")
    assert datastore_of(tmp_path, knee).list_images() == ["flat (1.5)", "flat (1.7)"]
