"""Bundles as earlier releases stored them. Never edit `format_*/`: add a migration, and a folder for the new format.

A file in `models/` holds a tiny model's `model.json`, the shapes of its weights, and what that release's code made of
the weights and exams in `stored.py`. The other folders hold that release's configs, which a trained bundle keeps.
"""

import json

import numpy as np
import pytest

from mskmri.model.trained import Model
from tests.formats.stored import HERE, POSES, restore, write_exams
from tests.helpers import evaluate, infer, probabilities, train, write_arrays, write_rows

PINS = sorted(HERE.glob("format_*/models/*.json"))


@pytest.fixture(scope="module")
def exams(tmp_path_factory):
    folder = write_exams(tmp_path_factory.mktemp("pinned"))
    write_rows(folder / "labels.csv", [{"image": name, "label": 0} for name in POSES])
    return folder


@pytest.mark.parametrize("pin", PINS, ids=lambda path: path.stem)
def test_a_pin_would_show_an_image_turned_upside_down(pin):
    pinned = json.loads(pin.read_text())["predictions"]
    upright, turned = (np.array(pinned[pose]["probabilities"]) for pose in ("upright", "upside_down"))
    assert np.abs(upright - turned).max() > 0.05 and upright.min() > 0.1


@pytest.mark.parametrize("workflow", [infer, evaluate])
@pytest.mark.parametrize("pin", PINS, ids=lambda path: path.stem)
def test_a_stored_bundle_predicts_as_it_did(pin, workflow, exams, tmp_path):
    pinned = restore(pin, tmp_path / "bundle")["predictions"]
    rows = workflow(tmp_path / "bundle", exams, tmp_path / "out")
    assert {row["exam"]: row["prediction"] for row in rows} == {pose: pinned[pose]["prediction"] for pose in POSES}
    np.testing.assert_allclose(probabilities(rows), [pinned[row["exam"]]["probabilities"] for row in rows], atol=1e-4)


@pytest.mark.parametrize(("name", "labels"), [("knee", [0, 1] * 10), ("shoulder", [0, 1, 2] * 7)])
def test_a_stored_train_json_gives_the_same_split_and_loss(name, labels, tmp_path):
    pinned = restore(HERE / f"format_1/models/{name}.json", bundle := tmp_path / "bundle")["tuning"]
    data = write_arrays(tmp_path / "data", labels)
    tuned = Model.in_bundle(train(bundle, data, tmp_path / "tuned", start_from=bundle, learning_rate=1e-12))
    assert [row["split"] for row in tuned.split] == pinned["split"]
    assert tuned.description.training.history[0]["val_loss"] == pytest.approx(pinned["val_loss"], abs=1e-4)
