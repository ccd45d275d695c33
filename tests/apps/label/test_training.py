import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from mskmri import read_exam
from mskmri.cli import main
from mskmri.datasets.records import Record
from mskmri.model.trained import Model
from tests.apps.label.client import needs_label, ours
from tests.helpers import (
    KNEE,
    infer,
    oblique_study,
    probabilities,
    read_rows,
    stack,
    train,
    write_arrays,
    write_rows,
)

pytestmark = needs_label


def test_the_whole_loop_from_a_bundle_with_no_weights(shoulder, tmp_path):
    studies = write_arrays(tmp_path / "studies", [0, 1] * 9, seed=6, patients=[f"p{i // 2}" for i in range(18)])
    write_rows(studies / "labels.csv", [row | {"label": ""} for row in read_rows(studies / "labels.csv")])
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
        assert heat.shape == image.shape and np.allclose(heat.affine, image.affine)
        ohif = {"params": json.dumps({"result_extension": ".nrrd", "result_dtype": "uint8", "result_compress": False})}
        content = client("POST", f"/infer/{shoulder.name}_heatmap?image=dicom&output=image", data=ohif)
        assert b"encoding: raw" in content and content.endswith(np.asarray(heat.dataobj).tobytes("F"))
        (tmp_path / "heat.nrrd").write_bytes(content)
        assert heat.get_fdata().any() and np.allclose(read_exam(tmp_path / "heat.nrrd").affine, image.affine, atol=1e-4)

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
        progress = next(iter(client("GET", "/info/")["train_stats"].values()))  # as 3D Slicer reads it
        assert progress["epoch"] >= 1 and progress["total_epochs"] == 10_000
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
    (studies / "labels.csv").unlink()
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
    assert not uploads.exists()  # after SIGTERM


def test_a_proven_model_that_is_worse_does_not_serve(knee, tmp_path):
    from mskmri.apps.label.succession import judge

    data = write_arrays(tmp_path / "data", [0, 1] * 4, seed=8)
    records = [Record(f"{i}", data / f"{i:04d}.npy", [i % 2]) for i in range(8)]
    swapped = [replace(record, labels=[1 - record.label]) for record in records]
    other = write_arrays(tmp_path / "other", [0, 1] * 16, ["train"] * 16 + ["val"] * 16, seed=9)
    inverse = Model.in_bundle(train(KNEE, other, tmp_path / "bundle", epochs=10, label_map="0=torn,1=intact"))
    assert inverse.finding.is_proven and not judge(inverse, Model.in_bundle(knee), records)[0]
    assert judge(inverse, Model.in_bundle(knee), swapped)[0]
    known = [Record(f"{i}", other / f"{i:04d}.npy", [i % 2]) for i in range(8)]
    assert "cannot be compared" in judge(Model.in_bundle(knee), inverse, known)[1]


def test_several_findings_on_whole_studies(reader, studies, tmp_path):
    bundle, exams = shutil.copytree(reader, tmp_path / "reader"), shutil.copytree(studies / "exams", tmp_path / "exams")
    write_rows(exams / "labels.csv", [{"image": "0001", "Cyst": "yes", "site": "A"}])
    (expected,) = infer(bundle, exams / "0000", tmp_path / "out")
    with ours(tmp_path, exams, bundle, "--accept", "all") as client:
        answer = client("POST", "/infer/reader?image=0000")
        found = [row["score"] for own in answer["findings"].values() for row in own["prediction"]]
        np.testing.assert_allclose(found, probabilities([expected])[0], atol=1e-4)
        params = {"params": json.dumps({"finding": "Cyst", "heatmap_series": 5})}
        assert client("POST", "/infer/reader_heatmap?image=0000&output=image", data=params)[:2] == b"\x1f\x8b"
        assert client("GET", "/datastore/label/info?label=0001&tag=final")["findings"] == {"Cyst": "yes"}
        assert "Medial meniscus" in client.label("0000", {"label": "torn"}, 400)["detail"]
        splits = {row["exam"][-4:]: row["split"] for row in Model.in_bundle(bundle).split}
        unused = [name for name, split in splits.items() if split != "test"]
        client.label(tested := max(set(splits) - set(unused)), {"findings": {"ACL": 1}})
        client("DELETE", "/datastore/label?id=0001&tag=final")
        for i, name in enumerate(unused[:12]):
            client.label(name, {"findings": {"ACL": i % 2, "Cyst": "?" if i == 0 else i // 2 % 2}})
            client.label(name, {"findings": {"Medial meniscus": "yes" if i < 6 else "no"}})
        assert "new one is in" in client("POST", "/train/reader?run_sync=true", json={"val_split": 0.5})["message"]
    candidate = Model.in_bundle(next(bundle.glob("runs/candidate-*")))
    assert [row["exam"][-4:] for row in candidate.split if row["split"] == "test"] == [tested]
    counts = candidate.description.training.exams
    assert np.add(counts["train"], counts["val"]).tolist() == [6, 6, 6, 6, 5, 6]
