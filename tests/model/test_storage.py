import itertools
import json
import pathlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mskmri.cli import main
from mskmri.model import store
from mskmri.model.decision import OperatingPoint
from mskmri.model.saving import promote, set_threshold
from mskmri.model.trained import Model
from tests.helpers import KNEE, ROOT, SHOULDER, infer, probabilities, refusal, train


def test_an_untrained_bundle_scores_nothing(binary_data, tmp_path):
    assert "no trained weights" in refusal(infer, SHOULDER, binary_data, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_weights_must_be_the_models_own(own_knee, shoulder, binary_data, tmp_path):
    path = own_knee / "models/model.pt"
    state = torch.load(path)
    torch.save(state | {"head.linear.bias": torch.ones(2)}, path)
    assert "does not hold the weights" in refusal(infer, own_knee, binary_data, tmp_path)
    shutil.copy(shoulder / "models/model.pt", path)
    assert "do not fit" in refusal(infer, own_knee, binary_data, tmp_path)
    path.write_bytes(b"junk")
    assert "damaged" in refusal(infer, own_knee, binary_data, tmp_path)


def test_a_later_format_is_refused(own_knee):
    path = own_knee / "models/model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "Upgrade" in refusal(Model.in_bundle, own_knee)


def test_retraining_keeps_the_earlier_model_and_retires_its_exports(own_knee, knee, binary_data, tmp_path):
    train(own_knee, binary_data, None, backbone="test_resnet")
    (previous,) = (own_knee / "models/previous").iterdir()
    assert (previous / "model.pt").read_bytes() == (knee / "models/model.pt").read_bytes()
    assert not list(own_knee.glob("models/*.onnx")) and not (own_knee / "export").exists()
    assert "stale" in refusal(infer, own_knee, binary_data, tmp_path, model=previous / "model.ts")


def test_a_crash_at_any_step_of_publishing_leaves_a_whole_model(knee, binary_data, tmp_path, monkeypatch):
    new = train(KNEE, binary_data, tmp_path / "new", seed=1)
    identities, seen = {Model.in_bundle(knee).identity, Model.in_bundle(new).identity}, set()
    for moves in itertools.count():
        target, left = shutil.copytree(knee, tmp_path / str(moves)), iter(range(moves))
        with monkeypatch.context() as patch:
            for name, move in (("rename", pathlib.Path.rename), ("replace", pathlib.Path.replace)):
                patch.setattr(pathlib.Path, name, lambda *paths, move=move, left=left: [next(left), move(*paths)])
            try:
                with store.publishing(target) as scratch:
                    shutil.copytree(new / "models", scratch / "models", dirs_exist_ok=True)
                break
            except (StopIteration, RuntimeError):
                pass
        Model.in_bundle(target).network()
        seen.add(Model.in_bundle(target).identity)
    assert seen == identities


@given(st.integers(0, 999), st.sampled_from(["accuracy", "youden", "sensitivity"]))
def test_no_threshold_does_better_on_validation(seed, rule):
    random = np.random.default_rng(seed)
    labels = np.arange(40) % 3 == 0
    scores = (random.random(40) * 0.7 + labels * 0.25 + 0.01).round(2)

    def merit(called):
        sensitivity, specificity = called[labels].mean(), (~called[~labels]).mean()
        return {
            "accuracy": (called == labels).mean(),
            "youden": sensitivity + specificity,
            "sensitivity": specificity - 9 * (sensitivity < 0.8),
        }[rule]

    table = np.column_stack([1 - scores, scores])
    decision = OperatingPoint(["a", "b"], rule, target_sensitivity=0.8).fit(table, labels.astype(int))
    assert merit(decision(table) == 1) == pytest.approx(max(merit(scores >= t) for t in [*scores, 1]))


def test_a_target_sensitivity_for_partial_tears_reaches_inference(shoulder, graded_data, tmp_path):
    bundle = shutil.copytree(shoulder, tmp_path / "bundle")
    assert main(["threshold", str(bundle), "--operating_point", "sensitivity"]) == 1
    assert (
        main(
            [
                "threshold",
                str(bundle),
                "--operating_point",
                "sensitivity",
                "--target_sensitivity",
                "1",
                "--operating_class",
                "partial",
            ]
        )
        == 0
    )
    rows = infer(bundle, graded_data, tmp_path / "out", "evaluate", split="val", report=False)
    assert all(row["prediction"] == "partial" for row in rows if row["label"] == "partial")
    called = probabilities(rows)[:, 1] >= Model.in_bundle(bundle).decision.threshold
    assert called.tolist() == [row["prediction"] == "partial" for row in rows]
    assert not (bundle / "models/model.onnx").exists()


def test_saving_loading_and_changing_the_threshold_at_once(own_knee, knee, binary_data, tmp_path):
    other = train(KNEE, binary_data, tmp_path / "other", seed=1)

    def save():
        for source in (other, knee) * 6:
            promote(source, own_knee)

    def change_threshold():
        for rule in ("accuracy", "sensitivity") * 10:
            set_threshold(own_knee, None, rule, None, 0.9)

    def load():
        for _ in range(20):
            Model.in_bundle(own_knee).network()

    with ThreadPoolExecutor(3) as pool:
        for job in [pool.submit(action) for action in (save, change_threshold, load)]:
            job.result()
    assert Model.in_bundle(own_knee).description.weights_sha256 == Model.in_bundle(knee).description.weights_sha256


def test_a_model_that_was_opened_before_a_save_loads_its_own_weights(own_knee, knee, binary_data):
    opened = Model.in_bundle(own_knee)
    train(KNEE, binary_data, own_knee, seed=1)
    torch.testing.assert_close(opened.network().state_dict(), Model.in_bundle(knee).network().state_dict())


def test_a_full_disk_gives_one_message_and_loses_nothing(knee, binary_data, tmp_path):
    """On a real file system that fills up at a different point of the run each time."""
    script = f"""
import pathlib, shutil, subprocess
from mskmri.model.trained import Model
from mskmri.errors import user_error_behind
from tests.helpers import KNEE, ROOT, train
disk, identity, failures = pathlib.Path("{tmp_path}"), Model.in_bundle("{knee}").identity, 0
size, weights = (sum(p.stat().st_size for p in pathlib.Path("{knee}").glob(g)) for g in ("**/*", "models/model.pt"))
for room in (0.3, 1.2, 2.5, 3.6, 4.4, 5.4):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={{size + int(room * weights)}}", "none", disk], check=True)
    bundle = shutil.copytree("{knee}", disk / "bundle")
    try:
        train(KNEE, "{binary_data}", bundle, seed=1)
    except Exception as error:
        assert "no room" in str(user_error_behind(error)), error
        assert Model.in_bundle(bundle).identity == identity and not list(bundle.glob("models/previous/*"))
        failures += 1
    Model.in_bundle(bundle).network()
assert failures > 2
"""
    isolate = [shutil.which("unshare") or "unshare", "--map-root-user", "--mount"]
    if subprocess.run([*isolate, "mount", "-t", "tmpfs", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    done = subprocess.run([*isolate, sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_later_training_keeps_a_changed_threshold_rule(own_knee):
    set_threshold(own_knee, None, "sensitivity", None, 0.1)
    config = json.loads((own_knee / "configs/train.json").read_text())
    assert (config["operating_point"], config["target_sensitivity"]) == ("sensitivity", 0.1)
