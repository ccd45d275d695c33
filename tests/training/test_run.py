import json
import os
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mskmri import PackedStep, SliceEncoder
from mskmri.model.trained import Model
from tests.helpers import (
    KNEE,
    OVERLAYS,
    SHOULDER,
    evaluate,
    probabilities,
    read_rows,
    refusal,
    shell,
    train,
    write_arrays,
)


def weights(bundle):
    return torch.load(bundle / "models/model.pt", weights_only=True)


def last(bundle):
    return torch.load(max(bundle.glob("runs/*/last.pt")), weights_only=True)


@pytest.fixture
def fail_at(monkeypatch):
    def arrange(iteration, sabotage):
        step, pending = PackedStep.__call__, [sabotage]

        def call(self, engine, batch):
            if engine.state.iteration == iteration and pending:
                pending.pop()(engine)
            return step(self, engine, batch)

        monkeypatch.setattr(PackedStep, "__call__", call)

    return arrange


def test_both_bundles_learn_and_keep_their_best_epoch(bundle, binary_data, graded_data, tmp_path):
    description = Model.in_bundle(bundle).description
    history, best = description.training.history, description.training.best_epoch
    assert history[best - 1]["val_auc"] == max(row["val_auc"] for row in history) > 0.8
    evaluate(bundle, binary_data if "knee" in bundle.name else graded_data, tmp_path, split="val")
    assert json.loads((tmp_path / "metrics.json").read_text())["auc"] == pytest.approx(
        description.findings[0].validation.auc, abs=0.02
    )
    board = EventAccumulator(str(max(bundle.glob("runs/*")))).Reload()
    assert [event.value for event in board.Scalars("val_auc")] == pytest.approx([row["val_auc"] for row in history])


def test_the_default_knee_finds_positives_at_18_percent(tmp_path):
    labels = [int(i % 11 < 2) for i in range(88)]
    data = write_arrays(tmp_path / "data", labels, ["train"] * 44 + ["val"] * 22 + ["test"] * 22)
    rows = evaluate(train(KNEE, data, tmp_path / "bundle", epochs=6), data, tmp_path / "out")
    assert roc_auc_score(labels[66:], probabilities(rows)[:, 1]) > 0.9
    assert np.mean([row["prediction"] == "torn" for row in rows if row["label"] == "torn"]) >= 0.75


@pytest.mark.parametrize(("source", "options"), [(KNEE, {}), (SHOULDER, {}), (SHOULDER, {"freeze_backbone": True})])
def test_a_resumed_run_ends_like_an_unbroken_one(source, options, binary_data, tmp_path, fail_at):
    def interrupt(_):
        raise KeyboardInterrupt

    options = options | {"epochs": 3, "classes": "a,b", "batch_size": 4}
    whole = train(source, binary_data, tmp_path / "whole", **options)
    fail_at(7, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(source, binary_data, tmp_path / "broken", **options)
    assert "learning_rate" in refusal(
        train, source, binary_data, tmp_path / "broken", resume=True, learning_rate=0.5, **options
    )
    resumed = train(source, binary_data, tmp_path / "broken", resume=True, **options)
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    torch.testing.assert_close(last(resumed)["weights"], last(whole)["weights"], rtol=0, atol=0)
    other = train(source, binary_data, tmp_path / "other", seed=1, **options)
    assert Model.in_bundle(other).identity != Model.in_bundle(whole).identity


def test_a_finished_run_can_be_extended(knee, binary_data, tmp_path):
    train(KNEE, binary_data, tmp_path, epochs=2)
    torch.testing.assert_close(
        weights(train(KNEE, binary_data, tmp_path, epochs=6, resume=True)), weights(knee), rtol=0, atol=0
    )
    assert len(last(train(KNEE, binary_data, tmp_path, epochs=6, resume=True))["history"]) == 6


@pytest.mark.parametrize("has_model", [False, True])
def test_nan_stops_the_run_and_keeps_the_last_good_model(knee, binary_data, tmp_path, fail_at, has_model):
    target = shutil.copytree(knee, tmp_path / "out") if has_model else tmp_path / "out"
    fail_at(20, lambda engine: engine.network.network.head.linear.weight.data.fill_(torch.nan))
    assert "ran away in epoch 2" in refusal(train, KNEE, binary_data, target, epochs=3)
    assert all(tensor.isfinite().all() for tensor in weights(target).values())
    assert len(Model.in_bundle(target).description.training.history) == (6 if has_model else 1)


def test_a_runaway_that_the_penalty_loss_hides_stops_the_run(binary_data, tmp_path):
    assert "No model was saved" in refusal(train, KNEE, binary_data, tmp_path, learning_rate=1e30)


def test_a_frozen_backbone_embeds_each_exam_once_and_never_a_test_exam(graded_data, tmp_path, monkeypatch):
    calls, features = [], SliceEncoder.maps
    monkeypatch.setattr(
        SliceEncoder, "maps", lambda self, x: [calls.extend(filter(torch.any, x)), features(self, x)][1]
    )
    training, validation = (sum(3 + i % 3 for i in own) for own in (range(18), [*range(18, 27), *range(36, 45)]))
    for runs, name in enumerate(("first", "second"), 1):
        train(SHOULDER, graded_data, tmp_path / name, freeze_backbone=True, epochs=3, cache_dir=tmp_path / "cache")
        assert len(calls) == training + validation + runs * validation  # which is scored exactly at the end


def test_the_loss_bound_and_the_validation_interval(binary_data, tmp_path):
    history = last(train(KNEE, binary_data, tmp_path / "a", epochs=5, stop_below=100, val_interval=3))["history"]
    assert len(history) == 1 and "val_auc" in history[0]


def test_training_can_start_from_a_trained_bundle(knee, tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1] * 6, seed=5)
    tuned = train(KNEE, data, tmp_path / "out", start_from=knee, backbone=None, image_size=None, learning_rate=1e-9)
    key = "encoder.backbone.fc.weight"
    torch.testing.assert_close(weights(tuned)[key], weights(knee)[key])
    assert Model.in_bundle(tuned).seen("train") > Model.in_bundle(knee).seen("train")


def test_fine_tuning_leaves_known_exams_in_their_split(tmp_path):
    first = train(KNEE, write_arrays(tmp_path / "data", [0, 1] * 10), tmp_path / "first")
    second = train(KNEE, write_arrays(tmp_path / "data", [0, 1] * 15), tmp_path / "second", start_from=first, seed=3)
    assert Model.in_bundle(second).split[:20] == Model.in_bundle(first).split


def test_resuming_on_another_frozen_backbone_is_refused(knee, binary_data, tmp_path):
    train(KNEE, binary_data, tmp_path, freeze_backbone=True, start_from=knee)
    assert "pretrained, start_from" in refusal(train, KNEE, binary_data, tmp_path, freeze_backbone=True, resume=True)


def test_two_processes_do_what_one_does(tmp_path):
    """Odd counts, so that one process has a filler in the last batch of training, validation and evaluation."""
    data = write_arrays(
        tmp_path / "data", [0, 1] * 16, ["train"] * 13 + ["val"] * 9 + ["test"] * 7 + ["val"] * 3, seed=3
    )
    (tmp_path / "sgd.json").write_text(json.dumps({"optimizer": "$torch.optim.SGD(@network.parameters(), 0.01, 0.9)"}))
    options = {
        "backbone": "test_resnet",
        "pretrained": False,
        "image_size": 32,
        "batch_size": 4,
        "dataset_dir": str(data),
    }
    options |= {"cache_dir": str(tmp_path / "cache"), "device": "cpu", "accept": "unproven"}
    options["precision"] = "float32"
    two, multi = tmp_path / "two", str(OVERLAYS / "multi_gpu.json")
    training = options | {
        "config_file": [str(KNEE / "configs/train.json"), str(tmp_path / "sgd.json"), multi],
        "output_dir": str(two),
    }
    scoring = {
        "config_file": [str(two / "configs/evaluate.json"), multi],
        "dataset_dir": str(data),
        "output_dir": str(tmp_path / "eval"),
    }
    unused = {"config_file": [training["config_file"][0], str(OVERLAYS / "convnext.json"), multi], "epochs": 1}
    unused |= {"backbone": "test_convnext", "output_dir": str(tmp_path / "unused")}  # its head.norm gets no gradient
    jobs = [
        training | {"epochs": 1},
        training | unused,
        training | {"epochs": 2, "resume": True},
        scoring | {"device": "cpu", "report": False, "explain": True, "accept": "all"},
    ]
    script = f"import monai.bundle\nfor job in {jobs!r}: monai.bundle.run(**job, final_id='none')"
    (tmp_path / "jobs.py").write_text(script)
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node",
        "2",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        "29613",
    ]
    done = shell(*launch, tmp_path / "jobs.py", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Epoch 2/2") == 1 and len(list(two.glob("runs/*"))) == 1

    one = tmp_path / "one"
    train(
        KNEE,
        data,
        one,
        epochs=2,
        batch_size=4,
        precision="float32",
        device="cpu",
        optimizer="$torch.optim.SGD(@network.parameters(), 0.01, 0.9)",
    )
    torch.testing.assert_close(last(two)["weights"], last(one)["weights"], atol=1e-5, rtol=1e-4)
    for ours, theirs in zip(last(two)["history"], last(one)["history"], strict=True):
        assert [ours[key] for key in ("train_loss", "val_loss")] == pytest.approx(
            [theirs[key] for key in ("train_loss", "val_loss")], rel=1e-4
        )
    rows, expected = read_rows(tmp_path / "eval/predictions.csv"), evaluate(two, data, tmp_path / "alone", device="cpu")
    assert [row["exam"] for row in rows] == [row["exam"] for row in expected] and len(rows) == 7
    np.testing.assert_allclose(probabilities(rows), probabilities(expected), atol=1e-4)


def test_resuming_takes_the_newest_run_though_it_finished_no_epoch(binary_data, tmp_path, fail_at):
    def interrupt(_):
        raise KeyboardInterrupt

    train(KNEE, binary_data, tmp_path, epochs=3, seed=1)
    fail_at(2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(KNEE, binary_data, tmp_path)
    assert len(Model.in_bundle(train(KNEE, binary_data, tmp_path, resume=True)).description.training.history) == 1
