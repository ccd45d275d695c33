import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from mskmri.apps.label.access import is_foreign
from mskmri.model.trained import Model
from tests.apps.conftest import free_port, send
from tests.apps.label.client import needs_label, ours, server
from tests.helpers import (
    infer,
    oblique_study,
    probabilities,
    refusal,
    stack,
    write_series,
)

pytestmark = needs_label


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
        assert len(client("POST", "/scoring/uncertainty?run_sync=true", json={})) == 9  # and one turns out to be two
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


def test_a_login_reaches_no_proxy_and_no_message(orthanc, tmp_path, monkeypatch):
    from mskmri.apps.label.dicomweb import DicomWebSource
    from mskmri.apps.label.sources import Memory

    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    url, memory = orthanc.replace("//", "//me:secret@"), Memory(tmp_path / "memory.json")
    assert DicomWebSource(f"{url}/dicom-web").exams(memory) == {}
    assert "secret" not in refusal(DicomWebSource(f"{url}/absent").exams, memory)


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
