"""What the first release really writes, by running its code from the repository's history."""

import io
import json
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import torch

from mskmri.cli import main
from mskmri.model.trained import Model
from tests.formats.stored import write_exams
from tests.helpers import ROOT, evaluate, infer, probabilities, read_rows, refusal, shell, train, write_series

COMMIT = "eab7fef"
SCRIPT = """
import json, sys, nibabel, numpy, mskmri
from pathlib import Path
from mskmri.cli import main
from tests.helpers import *
assert mskmri.__version__ == "0.1.0"
out, data, exams = map(Path, sys.argv[1:])
nibabel.save(nibabel.Nifti1Image(stack(0, (5, 40, 30)), numpy.eye(4)), out / "identity.nii")
for name in ("knee", "copy"):
    main(["init", "knee_acl_tslice", str(out / name)])
options = {"backbone": "test_resnet", "learning_rate": 2e-4}
train(out / "knee", data, None, epochs=2, **options)
train(KNEE, data, out / "unbroken", epochs=3)
main(["export", str(out / "knee")])
infer(out / "knee", exams, out / "predictions", explain=True)
infer(out / "knee", out / "identity.nii", out / "identity")
evaluate(out / "knee", data, out / "eval", report=True)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory, binary_data):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True) if shutil.which("git") else None
    if archive is None or archive.returncode:
        pytest.skip("the first release is not in this checkout's history")
    source, out = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(source, filter="data")
    environment = os.environ | {"PYTHONPATH": str(source / "custom")}
    done = shell("-c", SCRIPT, out, binary_data, write_exams(out / "exams"), cwd=source, env=environment)
    assert done.returncode == 0, done.stderr
    return out


@pytest.fixture
def own(released, tmp_path):
    return shutil.copytree(released, tmp_path / "own")


def assert_as_released(rows, path):
    np.testing.assert_allclose(probabilities(rows), probabilities(read_rows(path / "predictions.csv")), atol=1e-4)


@pytest.mark.parametrize("model", [None, "model.ts", "model.onnx"])
def test_its_bundle_and_exports_predict_as_they_did(released, model, tmp_path):
    options = {"model": released / "knee/models" / model} if model else {}
    for bundle in ("knee", "copy")[: 1 + bool(model)]:
        rows = infer(released / bundle, released / "exams", tmp_path, accept="", **options)
        assert_as_released(rows, released / "predictions")


def test_it_gains_the_header_rules(released, tmp_path):
    brain = write_series(tmp_path / "brain", BodyPartExamined="BRAIN")
    assert "--accept body_part" in refusal(infer, released / "knee", brain, tmp_path / "out", accept="", series=1)
    assert "--accept no_orientation" in refusal(
        infer, released / "knee", released / "identity.nii", tmp_path, accept=""
    )
    rows = infer(released / "knee", released / "identity.nii", tmp_path, accept="no_orientation")
    assert_as_released(rows, released / "identity")


def test_its_results_and_exports_are_still_ours_to_replace(own, binary_data):
    infer(own / "knee", own / "exams", own / "predictions", explain=True)
    evaluate(own / "knee", binary_data, own / "eval", report=True)
    assert main(["export", str(own / "knee")]) == 0
    assert main(["threshold", str(own / "knee"), "--operating_point", "youden"]) == 0
    assert not (own / "knee/export").exists()


def test_its_checkpoint_resumes(own, binary_data):
    resumed = train(own / "knee", binary_data, None, epochs=3, resume=True, backbone="test_resnet", learning_rate=2e-4)
    ours, theirs = (torch.load(max(bundle.glob("runs/*/last.pt"))) for bundle in (resumed, own / "unbroken"))
    assert [row["epoch"] for row in ours["history"]] == [1, 2, 3]
    assert ours["history"][:2] == [
        row | {"seconds": mine["seconds"]} for row, mine in zip(theirs["history"][:2], ours["history"], strict=False)
    ]
    assert ours["history"][2]["val_loss"] == pytest.approx(theirs["history"][2]["val_loss"], rel=0.2)


def test_its_init_copy_trains_with_its_users_changes_and_overlays(own, binary_data):
    config = json.loads((path := own / "copy/configs/train.json").read_text())
    config |= {"backbone": "test_resnet", "plane": "axial"}
    config["preprocessing"]["transforms"][2]["upper"] = 98
    config["train"]["handlers"].append(
        {
            "_target_": "CheckpointSaver",
            "save_dir": str(own / "mine"),
            "save_dict": {"net": "@network"},
            "save_final": True,
        }
    )
    path.write_text(json.dumps(config))
    for overlay in ("cached", "classical", "mrnet"):
        options = {"backbone": "test_resnet"} if overlay != "mrnet" else {"image_size": 64}
        model = Model.in_bundle(
            train(own / "copy", binary_data, own / overlay, own / f"copy/configs/{overlay}", **options)
        )
        assert (model.plane, model.description.preprocessing["transforms"][2]["upper"]) == ("axial", 98)
        assert model.decision.rule == "Youden's index" and len(evaluate(model.bundle, binary_data, own / "out")) == 8
    assert list((own / "mine").glob("*.pt")) and json.loads(path.read_text()) == config
