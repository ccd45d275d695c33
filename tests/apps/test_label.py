import importlib.util
import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np
import pytest
import requests

from mskmri import Model
from mskmri.apps.label.server import is_foreign
from mskmri.cli import main
from tests.apps.conftest import free_port, running, send
from tests.helpers import infer, oblique_study, probabilities, stack, write_arrays, write_series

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
def server(folder, *words):
    port = free_port()
    client = Client(f"http://127.0.0.1:{port}")
    with running([sys.executable, *words, "--port", port], f"{client.url}/info/", folder / f"{port}.log", cwd=folder):
        yield client


def ours(folder, studies, *words):
    return server(folder, "-m", "mskmri", "label", *words, "--studies", studies)


def test_the_whole_loop_from_a_bundle_with_no_weights(shoulder, tmp_path):
    studies = write_arrays(tmp_path / "studies", [0, 1] * 9, seed=6, patients=[f"p{i // 2}" for i in range(18)])
    oblique_study(studies / "dicom", "coronal")
    knee = tmp_path / "knee"
    assert main(["init", "knee_acl_tslice", str(knee)]) == 0
    small = ["--backbone", "test_resnet", "--pretrained", "false", "--image_size", "32"]
    with ours(tmp_path, studies, knee, shoulder, *small) as client:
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
        assert "cannot be read" in client("POST", "/infer/knee", 400, files={"file": ("a.nii.gz", b"junk")})["detail"]

        client("POST", "/train/knee?run_sync=true", 400, json={"learning_rate": 1e30})
        client("POST", "/train/knee?run_sync=true", 400, json={"backbone": "$print(1)"})
        client("POST", "/train/knee", json={"max_epochs": 10_000})
        client.training_reaches(lambda task: any("Epoch" in line for line in task.get("details", [])))
        assert client("DELETE", "/train/")["status"] == "STOPPED"
        np.testing.assert_allclose(client.scores("knee", "0013"), expected[13], atol=1e-4)
        client("GET", "/info/", 403, headers={"Origin": "http://elsewhere.invalid"})

    with ours(tmp_path, studies, knee) as client:
        assert client("GET", "/datastore/")["completed"] == 12
        assert client("GET", "/datastore/label?label=0001&tag=final") == {"label": "Torn"}
        scores = client("POST", "/scoring/uncertainty?run_sync=true", json={})
        entropies = -(expected * np.log2(expected)).sum(axis=1)
        assert scores == pytest.approx({f"{i:04d}": entropies[i] for i in range(12, 18)}, abs=1e-4)
        assert len(client("POST", "/batch/infer/knee?run_sync=true&images=labeled", json={})) == 12
        handed_out = [client("POST", "/activelearning/uncertainty", json={})["id"] for _ in range(2)]
        assert handed_out == sorted(scores, key=scores.get, reverse=True)[:2]
        version = client("POST", "/train/knee?run_sync=true", json={"max_epochs": 1})["version"]
        assert client("POST", "/infer/knee?image=0013")["version"] == version
        assert Model.in_bundle(knee).description["training"]["started_from"]


def test_studies_on_a_dicomweb_server(own_knee, orthanc, tmp_path):
    study = oblique_study(tmp_path / "study", "sagittal", StudyInstanceUID="1.2.99")
    for i in range(8):
        write_series(tmp_path / "more", stack(i), StudyInstanceUID=f"1.2.{i}", PatientID=f"id{i // 2}")
    write_series(tmp_path / "more", StudyInstanceUID="1.2.50", Modality="CT")
    send(orthanc, [*study.iterdir(), *(tmp_path / "more").iterdir()])
    with ours(tmp_path, f"{orthanc}/dicom-web", own_knee / "models/model.onnx") as client:
        assert client("GET", "/datastore/")["total"] == 9
        expected = probabilities(infer(own_knee, study, tmp_path / "out"))[0]
        np.testing.assert_allclose(client.scores(own_knee.name, "1.2.99"), expected, atol=1e-4)
        for i in range(8):
            client.label(f"1.2.{i}", {"label": i % 2})
        client("POST", f"/train/{own_knee.name}?run_sync=true", json={"max_epochs": 1})
        assert len({(row["patient_id"], row["split"]) for row in Model.in_bundle(own_knee).split}) == 4
        retrained = probabilities(infer(own_knee, study, tmp_path / "out"))[0]
        np.testing.assert_allclose(client.scores(own_knee.name, "1.2.99"), retrained, atol=1e-4)
        assert client("POST", "/activelearning/uncertainty", json={})["id"] == "1.2.99"


def test_both_bundles_load_in_the_stock_app(knee, shoulder, tmp_path):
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
        for bundle, name in names.items():
            study = oblique_study(tmp_path / name, Model.in_bundle(bundle).plane)
            upload = {"file": ("study.zip", Path(shutil.make_archive(study, "zip", study)).read_bytes())}
            np.testing.assert_allclose(
                client.scores(name, files=upload), probabilities(infer(bundle, study, tmp_path / "out"))[0], atol=1e-4
            )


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
