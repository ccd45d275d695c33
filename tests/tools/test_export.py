import io
import json
import os
import re
import shutil
import sys
import zipfile
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from monai.data import load_net_with_metadata

from mskmri.cli import main
from mskmri.model.trained import Model
from mskmri.tools import wheels
from mskmri.tools.export import graphs, int8
from tests.helpers import (
    KNEE,
    OVERLAYS,
    ROOT,
    SHOULDER,
    infer,
    oblique_study,
    probabilities,
    read_rows,
    refusal,
    shell,
    train,
)


def test_every_file_gives_the_bundles_probabilities(bundle, tmp_path):
    study = oblique_study(tmp_path / "study", Model.in_bundle(bundle).plane)
    expected = infer(bundle, study, tmp_path / "out")
    untrained = KNEE if "knee" in bundle.name else SHOULDER
    for source, name in ((bundle, "model.ts"), (bundle, "model.onnx"), (untrained, "model.onnx")):
        rows = infer(source, study, tmp_path / "out", model=bundle / "models" / name)
        np.testing.assert_allclose(probabilities(rows), probabilities(expected), atol=1e-4)
        assert rows[0]["prediction"] == expected[0]["prediction"]


def test_the_files_run_without_mskmri_at_any_slice_count(bundle):
    script, metadata, extra = load_net_with_metadata(
        str(bundle / "models/model.ts"), more_extra_files=["inference.json", "model.json"]
    )
    session, model = onnxruntime.InferenceSession(bundle / "models/model.onnx"), Model.in_bundle(bundle)
    for count in (1, 17, 61):
        expected = model.network()(image := torch.rand(1, 1, count, 32, 32)).softmax(1).detach()
        np.testing.assert_allclose(script(image).softmax(1).detach(), expected, atol=1e-4)
        np.testing.assert_allclose(
            torch.tensor(session.run(None, {"image": image.numpy()})[0]).softmax(1), expected, atol=1e-4
        )
    assert metadata["network_data_format"]["inputs"]["image"]["spatial_shape"] == ["*", 32, 32]
    assert json.loads(extra["inference.json"])["preprocessing"]["transforms"][-1]["size"] == 32
    assert json.loads(extra["model.json"])["threshold"] == model.decision.threshold


def contents(source):
    with zipfile.ZipFile(source) as archive:
        for name in archive.namelist():
            content = archive.read(name)
            yield from contents(io.BytesIO(content)) if content[:2] == b"PK" else [(name, content)]


def test_the_archive_holds_no_patient_exam_or_path(own_knee, binary_data):
    config = own_knee / "configs/train.json"
    config.write_text(
        config.read_text().replace('"dataset_dir": null', f'"dataset_dir": "{binary_data}", "mine": ["{binary_data}"]')
    )
    assert main(["export", str(own_knee)]) == 0
    private = [str(binary_data.parent), str(ROOT), sys.prefix, r"p0-\d", r"00\d\d\.npy"]
    for name, content in contents(own_knee / "export/knee_acl_tslice.zip"):
        assert name.startswith("mskmri") or not re.search("|".join(private).encode(), content), name
    card = (own_knee / "export/model_card.md").read_text()
    assert "| train | 8 | 8 | 16 |" in card and "test_resnet" in card and "Research only" in card


def test_the_archive_works_from_its_own_wheel(knee, binary_data, tmp_path):
    shutil.unpack_archive(knee / "export/knee_acl_tslice.zip", tmp_path)
    (wheel,) = tmp_path.glob("knee_acl_tslice/wheels/*.whl")
    assert (
        shell("-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel).returncode == 0
    )
    script = f"""
import monai.bundle, mskmri.cli
assert mskmri.__file__.startswith({str(tmp_path)!r})
assert mskmri.cli.main(["init", "shoulder_rct_pavit", "fresh"]) == 0
config = "knee_acl_tslice/configs/inference.json"
monai.bundle.run(config_file=config, dataset_dir={str(binary_data)!r}, explain=True, accept="all")
"""
    done = shell("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.returncode == 0, done.stderr
    found = probabilities(read_rows(tmp_path / "predictions/predictions.csv"))
    np.testing.assert_allclose(found, probabilities(infer(knee, binary_data, tmp_path / "out")), atol=1e-5)
    assert {"train.json", "recommended.json"} <= {path.name for path in (tmp_path / "fresh/configs").iterdir()}


def altered(model, change):
    change((network := model.network()).calibration)
    (model := replace(model)).network = lambda: network
    return model


def test_a_file_that_disagrees_is_not_written(own_knee, monkeypatch, capsys):
    def write_onnx(path, model, original=graphs.write_onnx):
        original(path, altered(model, lambda calibration: calibration.bias[:1].add_(0.5)))

    monkeypatch.setattr(graphs, "write_onnx", write_onnx)
    (own_knee / "models/model.onnx").unlink()
    assert main(["export", str(own_knee)]) == 1 and "model.onnx differs" in capsys.readouterr().err
    assert not (own_knee / "models/model.onnx").exists()


def test_int8_is_measured_and_written_into_the_card(bundle, binary_data, graded_data, tmp_path):
    data, copy = binary_data if "knee" in bundle.name else graded_data, shutil.copytree(bundle, tmp_path / "bundle")
    if "knee" in bundle.name:  # the longer this tiny network sees noise, the narrower is what it finds familiar
        train(KNEE, data, copy, learning_rate=2e-4)
    assert main(["export", str(copy), "--int8"]) == 1
    assert main(["export", str(copy), "--int8", "--dataset_dir", str(data), "--max_auc_loss", "0.2"]) == 0
    options = {"workflow": "evaluate", "split": "val", "report": False}
    exact = probabilities(infer(copy, data, tmp_path / "a", **options))
    change = np.abs(probabilities(infer(copy, data, tmp_path / "b", model="model.int8.onnx", **options)) - exact).max()
    stated = re.search(r"probability is ([\d.]+);", (copy / "export/model_card.md").read_text())[1]
    assert 0 < change < 0.3 and float(stated) == pytest.approx(change, abs=1e-4)
    assert (copy / "models/model.int8.onnx").stat().st_size < 0.7 * (copy / "models/model.onnx").stat().st_size


def test_int8_that_loses_too_much_is_refused(own_knee, binary_data, monkeypatch, capsys):
    def quantise(source, target, *_, **__):
        graphs.write_onnx(target, altered(Model.in_bundle(own_knee), lambda calibration: calibration.scale.neg_()))

    monkeypatch.setattr(int8, "quantise", quantise)
    assert main(["export", str(own_knee), "--int8", "--dataset_dir", str(binary_data)]) == 1
    assert "--max_auc_loss" in capsys.readouterr().err and not (own_knee / "models/model.int8.onnx").exists()


def test_another_models_file_is_refused(knee, shoulder, binary_data, tmp_path):
    assert "stale" in refusal(infer, knee, binary_data, tmp_path, model=shoulder / "models/model.onnx")


def test_the_wheel_of_a_checkout_holds_none_of_its_users_files_or_paths(tmp_path, monkeypatch):
    for name in ("configs", "bundles"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("models", "runs", "export"))
    for name in ("configs/mine.json", "configs/fast.json", "bundles/knee_acl_tslice/configs/mine.json"):
        (tmp_path / name).write_text('{"dataset_dir": "ward7/scans", "extra": ["/data/ward7"]}')
    monkeypatch.setattr(wheels, "shipped", tmp_path.joinpath)
    packed = dict(contents(wheels.own_wheel(tmp_path)))
    assert not [name for name, content in packed.items() if "mine" in name or b"ward7" in content]
    assert {name for name in packed if "/configs/" in name[:15]} == {
        f"mskmri/configs/{p.name}" for p in OVERLAYS.iterdir()
    }
    own = [path for path in (ROOT / "custom").rglob("*.*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.relative_to(ROOT / "custom").as_posix() for path in own} <= packed.keys()


def test_an_onnx_files_backbone_runs_apart_and_the_whole_file_runs_alone(bundle):
    import onnxruntime

    from mskmri.inference.runtime import runnable

    network, image = runnable(Model.in_bundle(bundle), "model.onnx"), torch.rand(1, 1, 5, 32, 32)
    logits, _ = onnxruntime.InferenceSession(bundle / "models/model.onnx").run(None, {"image": image.numpy()})
    np.testing.assert_allclose(network(image), logits, atol=1e-5)
    network.backbone = lambda slices, own=network.backbone: own(slices) * np.nan
    assert network(image).isnan().all()
