import importlib.util
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
import requests

from mskmri import read_exam
from mskmri.apps.label.server import is_foreign
from mskmri.cli import main
from mskmri.datasets.findings import Labels
from mskmri.datasets.layouts import list_dataset
from mskmri.datasets.records import Record
from mskmri.files import write_json
from mskmri.model.trained import Model
from tests.apps.conftest import free_port, running, send
from tests.helpers import (
    KNEE,
    infer,
    make_series,
    oblique_study,
    probabilities,
    refusal,
    save_series,
    stack,
    train,
    write_arrays,
    write_series,
)

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("monailabel"), reason="MONAI Label is not installed: run `make label-env`"
)


class Client:
    def __init__(self, url):
        self.url = url

    def __call__(self, method, path, status=200, **options):
        response = requests.request(method, self.url + path, timeout=300, **options)
        assert response.status_code == status, response.text
        return response.json() if "json" in response.headers["content-type"] else response.content

    def scores(self, model, image="", **options):
        return [
            row["score"] for row in self("POST", f"/infer/{model}", params={"image": image}, **options)["prediction"]
        ]

    def label(self, image, content, status=200):
        return self(
            "PUT", "/datastore/label", status, params={"image": image}, files={"label": ("a.json", json.dumps(content))}
        )

    def training_reaches(self, done):
        for _ in range(600):
            if done(task := self("GET", "/train/")):
                return task
            time.sleep(0.2)
        raise TimeoutError(task)


@contextmanager
def server(folder, *words, **options):
    port = free_port()
    client = Client(f"http://127.0.0.1:{port}")
    with running(
        [sys.executable, *words, "--port", port], f"{client.url}/info/", folder / f"{port}.log", cwd=folder, **options
    ):
        yield client


def ours(folder, studies, *words, **options):
    return server(folder, "-m", "mskmri", "label", *words, "--studies", studies, **options)


def test_the_whole_loop_from_a_bundle_with_no_weights(shoulder, tmp_path):
    studies = write_arrays(tmp_path / "studies", [0, 1] * 9, seed=6, patients=[f"p{i // 2}" for i in range(18)])
    oblique_study(studies / "dicom", "coronal")
    knee = tmp_path / "knee"
    assert main(["init", "knee_acl_tslice", str(knee)]) == 0
    small = ["--backbone", "test_resnet", "--pretrained", "false", "--image_size", "32"]
    with ours(tmp_path, studies, knee, shoulder, *small, "--accept", "all") as client:
        assert client("GET", "/info/")["models"][f"{shoulder.name}_heatmap"]["type"] == "segmentation"
        assert "no trained weights" in client("POST", "/infer/knee?image=0000", 400)["detail"]
        expected = probabilities(infer(shoulder, studies / "dicom", tmp_path / "out"))[0]
        np.testing.assert_allclose(client.scores(shoulder.name, "dicom"), expected, atol=1e-4)
        for name, path in (
            ("image", "/datastore/image?image=dicom"),
            ("heat", f"/infer/{shoulder.name}_heatmap?image=dicom&output=image"),
        ):
            (tmp_path / f"{name}.nii.gz").write_bytes(client("GET" if name == "image" else "POST", path))
        image, heat = (nibabel.load(tmp_path / f"{name}.nii.gz") for name in ("image", "heat"))
        assert heat.shape == image.shape and np.allclose(heat.affine, image.affine) and heat.get_fdata().max() == 3

        client.label("0000", {"label": "broken"}, 400)
        client.label("0000", {"label": 1}, 400)  # torn, or partial?
        for i in range(12):
            client.label(f"{i:04d}", {"label": ["intact", "Torn"][i % 2]})
        client.label("0000", {"label": "torn", "patient_id": "p0", "series": "1"})
        client.label("0000", {"label": "intact"})
        assert client("GET", "/datastore/label/info?label=0000&tag=final")["series"] == "1"
        client("POST", "/train/absent", 400)
        client("POST", "/train/knee", json={"max_epochs": 2})
        task = client.training_reaches(lambda task: task["status"] in ("DONE", "ERROR"))
        assert task["status"] == "DONE", task["details"]
        split = Model.in_bundle(knee).split
        assert len(split) == 12 and len({(row["patient_id"], row["split"]) for row in split}) == 6

        expected = probabilities(infer(knee, studies, tmp_path / "out", labels="labels.csv"))
        with ThreadPoolExecutor(4) as pool:
            uploads = [{"file": ("a.npy", (studies / f"{i:04d}.npy").read_bytes())} for i in range(4)]
            np.testing.assert_allclose(
                list(pool.map(lambda f: client.scores("knee", files=f), uploads)), expected[:4], atol=1e-4
            )
        assert "damaged" in client("POST", "/infer/knee", 400, files={"file": ("a.nii.gz", b"junk")})["detail"]

        client("POST", "/train/knee?run_sync=true", 400, json={"learning_rate": 1e30})
        client("POST", "/train/knee?run_sync=true", 400, json={"backbone": "$print(1)"})
        client("POST", "/train/knee", json={"max_epochs": 10_000})
        client.training_reaches(lambda task: any("Epoch" in line for line in task.get("details", [])))
        assert client("DELETE", "/train/")["status"] == "STOPPED"
        np.testing.assert_allclose(client.scores("knee", "0013"), expected[13], atol=1e-4)
        client("GET", "/info/", 403, headers={"Origin": "http://elsewhere.invalid"})

    with ours(tmp_path, studies, knee, "--accept", "all") as client:
        assert client("GET", "/datastore/")["completed"] == 12
        assert client("GET", "/datastore/label?label=0001&tag=final") == {"label": "Torn"}
        scores = client("POST", "/scoring/uncertainty?run_sync=true", json={})
        entropies = -(expected * np.log2(expected)).sum(axis=1)
        assert scores == pytest.approx({f"{i:04d}": entropies[i] for i in range(12, 18)}, abs=1e-4)
        assert len(client("POST", "/batch/infer/knee?run_sync=true&images=labeled", json={})) == 12
        handed_out = [client("POST", "/activelearning/uncertainty", json={})["id"] for _ in range(2)]
        assert handed_out == sorted(scores, key=scores.get, reverse=True)[:2]


def test_a_new_model_serves_only_if_it_is_proven_and_no_worse(binary_data, tmp_path):
    own_knee = train(KNEE, binary_data, tmp_path / "knee", epochs=20)
    studies, name = write_arrays(tmp_path / "studies", [0, 1] * 20, seed=6), own_knee.name
    (private := tmp_path / "tmp").mkdir()
    with ours(tmp_path, studies, own_knee, env=os.environ | {"TMPDIR": str(private)}) as client:

        def retrain(**request):
            return client("POST", f"/train/{name}?run_sync=true", json={"max_epochs": 1, "val_split": 0.5} | request)

        version = client("POST", f"/infer/{name}?image=0000")["version"]
        for i in range(40):
            client.label(f"{i:04d}", {"label": i % 2})
            if i == 4:
                assert "unproven" in (outcome := retrain())["message"] and outcome["version"] == version
        assert (outcome := retrain(lr=1e-9))["replaced"] and "on 20 exams that neither was trained on" in outcome[
            "message"
        ]
        assert client("POST", f"/infer/{name}?image=0000")["version"] == outcome["version"] != version
        assert Model.in_bundle(own_knee).description.training.started_from == version

        np.save(foreign := tmp_path / "foreign.npy", stack())
        assert (
            "--accept unfamiliar"
            in client("POST", f"/infer/{name}", 400, files={"file": ("a.npy", foreign.read_bytes())})["detail"]
        )
        client("PUT", "/datastore/label?image=0000", 400, files={"label": ("a.json", "{}")})
        for request in (
            {"params": {"image": studies / "0000.npy"}},
            {"params": {"image": "0000"}, "data": {"params": json.dumps({"image": str(foreign)})}},
        ):
            assert "no exam called" in client("POST", f"/infer/{name}", 400, **request)["detail"]
        client("PUT", f"/model/{name}", 405, files={"file": ("model.pt", b"junk")})
        (uploads,) = private.glob("mskmri-*")
        assert not uploads.stat().st_mode & 0o077 and not list(uploads.glob("tmp*"))


def test_a_proven_model_that_is_worse_does_not_serve(knee, tmp_path):
    from mskmri.apps.label.succession import judge

    data = write_arrays(tmp_path / "data", [0, 1] * 4, seed=8)
    records = [Record(f"{i}", data / f"{i:04d}.npy", [i % 2]) for i in range(8)]
    swapped = [replace(record, labels=[1 - record.label]) for record in records]
    other = write_arrays(tmp_path / "other", [0, 1] * 16, ["train"] * 16 + ["val"] * 16, seed=9)
    inverse = Model.in_bundle(train(KNEE, other, tmp_path / "bundle", epochs=3, label_map="0=torn,1=intact"))
    assert inverse.finding.is_proven and not judge(inverse, Model.in_bundle(knee), records)[0]
    assert judge(inverse, Model.in_bundle(knee), swapped)[0]
    known = [Record(f"{i}", other / f"{i:04d}.npy", [i % 2]) for i in range(8)]
    assert "cannot be compared" in judge(Model.in_bundle(knee), inverse, known)[1]


def datastore_of(studies, bundle):
    from mskmri.apps.label.datastore import ExamDatastore
    from mskmri.apps.label.sources import FolderSource

    return ExamDatastore(FolderSource(studies, "sagittal"), studies / "labels", [Model.in_bundle(bundle)])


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


def test_studies_on_a_dicomweb_server_that_caps_its_answers(own_knee, orthanc, tmp_path):
    study, name = oblique_study(tmp_path / "study", "sagittal", StudyInstanceUID="1.2.99"), own_knee.name
    for number in range(5, 10):
        tags = {
            "SeriesNumber": number,
            "SeriesInstanceUID": f"1.3.{number}",
            "SeriesDescription": "T1",
            "PatientID": "case-7",
        }
        write_series(study, stack(number), StudyInstanceUID="1.2.99", **tags)
    for i in range(8):
        write_series(tmp_path / "more", stack(i), StudyInstanceUID=f"1.2.{i}", PatientID=f"id{i // 2}")
    write_series(tmp_path / "more", StudyInstanceUID="1.2.50", Modality="CT")
    for side in "LR":
        write_series(tmp_path / "more", StudyInstanceUID="1.2.60", Laterality=side)
    send(orthanc, [*study.iterdir(), *(tmp_path / "more").iterdir()])
    with ours(tmp_path, f"{orthanc}/dicom-web", own_knee / "models/model.onnx", "--accept", "all") as client:
        assert client("GET", "/datastore/")["total"] == 10
        for image, series in (("1.2.99", {}), ("1.3.9", {"series": 9})):
            expected = probabilities(infer(own_knee, study, tmp_path / "out", **series))[0]
            np.testing.assert_allclose(client.scores(name, image), expected, atol=1e-4)
        assert client("POST", f"/infer/{name}?image=1.2.60")["sides"].keys() == {"left", "right"}
        assert "1.2.60 (left)" in client.label("1.2.60", {"label": 0}, 400)["detail"]
        for i in range(8):
            client.label(f"1.2.{i}", {"label": i % 2})
        assert not client("POST", f"/train/{name}?run_sync=true", json={"max_epochs": 1})["replaced"]
        (candidate,) = own_knee.glob("runs/candidate-*")
        assert len({(row["patient_id"], row["split"]) for row in Model.in_bundle(candidate).split}) == 4

        assert client("GET", "/proxy/dicom/qido/studies/1.2.99/series")
        for path in ("stow/studies", "studies", "wado/studies/1.2.99"):
            client("POST", f"/proxy/dicom/{path}", 405)
        client("GET", "/proxy/dicom/studies/%2E%2E/%2E%2E/patients", 404)


@pytest.mark.parametrize("same_day", [False, True])
def test_another_servers_cap_is_worked_around_or_named(orthanc, tmp_path, monkeypatch, same_day):
    from mskmri.apps.label.dicomweb import DicomWebSource
    from mskmri.apps.label.sources import Memory

    monkeypatch.setattr(DicomWebSource, "_orthancs_own_list", lambda _: None)
    for i in range(9):
        date = "20240101" if same_day and i else f"2024020{i + 1}"
        write_series(tmp_path / "all", stack(0, (2, 8, 8)), StudyInstanceUID=f"1.2.{i}", StudyDate=date)
    write_series(tmp_path / "all", stack(0, (2, 8, 8)), StudyInstanceUID="1.2.77", StudyDate="20250101")
    send(orthanc, (tmp_path / "all").iterdir())
    listing = partial(DicomWebSource(f"{orthanc}/dicom-web").exams, Memory(tmp_path / "memory.json"))
    assert "Raise its limit" in refusal(listing) if same_day else len(listing()) == 10


def test_both_bundles_load_in_the_stock_app(knee, shoulder, binary_data, graded_data, tmp_path):
    app = shutil.copytree(Path(sys.prefix, "monailabel/sample-apps/monaibundle"), tmp_path / "app")
    names = {bundle: f"{bundle.name}_classification" for bundle in (knee, shoulder)}
    (tmp_path / "studies").mkdir()
    for bundle, name in names.items():
        shutil.copytree(bundle, app / "model" / name)
    conf = [
        "--conf",
        "models",
        ",".join(names.values()),
        "--conf",
        "zoo_source",
        "ngc",
        "--conf",
        "sam2",
        "false",
        "--conf",
        "skip_trainers",
        "true",
    ]
    with server(
        tmp_path,
        "-m",
        "monailabel.main",
        "start_server",
        "--app",
        app,
        "--studies",
        "studies",
        "--host",
        "127.0.0.1",
        *conf,
    ) as client:
        for (bundle, name), data in zip(names.items(), (binary_data, graded_data), strict=True):
            upload = {"file": ("exam.npy", (data / "0029.npy").read_bytes())}
            expected = probabilities(infer(bundle, data / "0029.npy", tmp_path / "out"))[0]
            np.testing.assert_allclose(client.scores(name, files=upload), expected, atol=1e-4)
            pixels, plane = np.load(data / "0029.npy").astype(np.uint16), Model.in_bundle(bundle).plane
            brain = write_series(tmp_path / name, pixels, plane, BodyPartExamined="BRAIN")
            upload = {"file": ("study.zip", Path(shutil.make_archive(brain, "zip", brain)).read_bytes())}
            client("POST", f"/infer/{name}", 500, files=upload)
    assert "another body part" in "".join(path.read_text() for path in tmp_path.glob("*.log"))


@pytest.mark.parametrize(
    ("host", "origin", "foreign"),
    [
        ("127.0.0.1:8000", None, False),
        ("localhost:8000", "http://localhost:8000", False),
        ("127.0.0.1:8000", "http://site.invalid", True),
        ("127.0.0.1:8000", "null", True),
        ("127.0.0.1:8000", "", True),
        ("rebound.invalid:8000", "http://rebound.invalid:8000", True),
    ],
)
def test_pages_from_other_sites_are_told_apart(host, origin, foreign):
    assert is_foreign(host, origin, loopback=True) == foreign


def test_several_findings_on_whole_studies(reader, studies, tmp_path):
    bundle, exams = shutil.copytree(reader, tmp_path / "reader"), shutil.copytree(studies / "exams", tmp_path / "exams")
    (expected,) = infer(bundle, exams / "0000", tmp_path / "out")
    with ours(tmp_path, exams, bundle, "--accept", "all") as client:
        answer = client("POST", "/infer/reader?image=0000")
        found = [row["score"] for own in answer["findings"].values() for row in own["prediction"]]
        np.testing.assert_allclose(found, probabilities([expected])[0], atol=1e-4)
        params = {"params": json.dumps({"finding": "Cyst", "heatmap_series": 5})}
        assert client("POST", "/infer/reader_heatmap?image=0000&output=image", data=params)[:2] == b"\x1f\x8b"
        assert "Medial meniscus" in client.label("0000", {"label": "torn"}, 400)["detail"]
        for i in range(12):
            client.label(f"{i:04d}", {"findings": {"ACL": i % 2, "Cyst": "?" if i == 0 else i // 2 % 2}})
            client.label(f"{i:04d}", {"findings": {"Medial meniscus": "yes" if i < 6 else "no"}})
        assert "new one is in" in client("POST", "/train/reader?run_sync=true", json={"val_split": 0.5})["message"]
    counts = Model.in_bundle(next(bundle.glob("runs/candidate-*"))).description.training.exams
    assert np.add(counts["train"], counts["val"]).tolist() == [6, 6, 6, 6, 5, 6]
