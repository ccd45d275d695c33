import importlib.util
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from mskmri import SliceEncoder, for_findings
from mskmri.baselines import ELNet
from mskmri.baselines.classical import CLASSIFIERS
from mskmri.baselines.pyramid import Pyramid, PyramidClassifier
from mskmri.cli import main
from mskmri.config.workflows import open_workflow
from mskmri.io.geometry import PLANES
from mskmri.model.trained import Model
from tests.helpers import (
    KNEE,
    OVERLAYS,
    SHOULDER,
    evaluate,
    infer,
    probabilities,
    read_rows,
    refusal,
    stack,
    train,
    write_arrays,
    write_series,
)


def declared_network(bundle, *overlays):
    return open_workflow(bundle, "train", [OVERLAYS / f"{name}.json" for name in overlays]).network_def


@pytest.mark.parametrize(
    ("bundle", "overlays", "count"),
    [
        # The knee paper counts one logit, and the second adds 1,001.
        (KNEE, [], 11_690_513 + 1001),
        (KNEE, ["densenet"], 7_979_857 + 1001),
        (KNEE, ["vgg"], 132_869_841 + 1001),
        (KNEE, ["googlenet"], 23_835_569 + 1001),
        (KNEE, ["mobilenet"], 3_505_873 + 1001),
        (KNEE, ["efficientnet"], 5_289_549 + 1001),
        (KNEE, ["mrnet"], 2_469_953),
        (KNEE, ["resnet_space"], 11_953_169),
        (KNEE, ["elnet"], 211_314),
        (KNEE, ["mrpyrnet_mrnet"], 5_264_581),
        (KNEE, ["mrpyrnet_slice_weight"], 5_264_581),
        (KNEE, ["mrpyrnet_elnet"], 319_482),
        (SHOULDER, [], 86_326_019),
    ],
)
def test_parameter_counts(bundle, overlays, count):
    assert sum(parameter.numel() for parameter in declared_network(bundle, *overlays).parameters()) == count


def test_elnets_maps_have_the_published_sizes():
    x = torch.rand(1, 1, 256, 256)
    assert [(x := stage(x)).shape[-1] for stage in ELNet().stages] == [62, 29, 13, 5, 1]


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return write_arrays(tmp_path_factory.mktemp("few"), [0, 1] * 4, ["train"] * 4 + ["val"] * 2 + ["test"] * 2)


OWN_BACKBONE = {
    "densenet",
    "vgg",
    "googlenet",
    "mobilenet",
    "efficientnet",
    "mrnet",
    "resnet_space",
    "elnet",
    "vgg_weighted",
    "dinov2",
    "recommended",
}
OWN_BACKBONE |= {"mrpyrnet_mrnet", "mrpyrnet_elnet", "mrpyrnet_slice_weight"}
SEPARATELY = {"multi_gpu", "three_planes"}


@pytest.mark.parametrize("name", sorted({path.stem for path in OVERLAYS.glob("*.json")} - SEPARATELY))
def test_every_overlay_trains_saves_loads_and_predicts(name, few, tmp_path):
    source = SHOULDER if name in ("pavit_literal", "vgg_weighted", "classical", "fast") else KNEE
    options = {"backbone": None, "image_size": 84} if name in OWN_BACKBONE else {"image_size": 64}
    options |= {"freeze_backbone": True} if "vgg" in name else {}  # or its checkpoint takes 1.6 GB
    options |= {"classifier": "naive_bayes"} if name == "classical" else {}
    bundle = train(source, few, tmp_path / "bundle", name, classes="a,b", **options)
    rows = evaluate(bundle, few, tmp_path / "out", split="val", explain=name != "classical")
    stored = Model.in_bundle(bundle).finding.validation.probabilities
    np.testing.assert_allclose(probabilities(rows), stored, atol=0.02)
    if name in (
        "mrpyrnet_elnet",
        "mrpyrnet_slice_weight",
        "resnet_space",
        "recommended",
        "flips",
        "slice_transformer",
        "gated_attention",
    ):
        assert main(["export", str(bundle)]) == 0
    shutil.rmtree(bundle)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_every_classical_classifier(classifier, graded_data, tmp_path, capsys):
    if classifier == "xgboost" and not importlib.util.find_spec("xgboost"):
        pytest.skip("XGBoost is not installed")
    bundle = train(
        SHOULDER, graded_data, tmp_path / "bundle", "classical", classifier=classifier, backbone="test_resnet"
    )
    rows = evaluate(bundle, graded_data, tmp_path / "out", split="train")
    found = probabilities(rows)
    assert found[2::3, 2].mean() > found[0::3, 2].mean()
    assert main(["export", str(bundle)]) == 1 and "not exported" in capsys.readouterr().err


@pytest.fixture(scope="module")
def mrnet(tmp_path_factory):
    root = tmp_path_factory.mktemp("mrnet")
    for split, count in (("train", 20), ("valid", 4)):
        for seed, plane in enumerate(PLANES):
            folder = write_arrays(root / split / plane, [0, 1] * (count // 2), seed=count + seed)
            (folder / "labels.csv").unlink()
        (root / f"{split}-acl.csv").write_text("".join(f"{i:04d},{i % 2}\n" for i in range(count)))
    return root


@pytest.mark.parametrize(
    ("fusion", "options"), [("logistic", {}), ("slices", {"freeze_backbone": True}), ("features", {})]
)
def test_three_planes_from_folders_and_from_one_study(fusion, options, mrnet, tmp_path):
    bundle = train(KNEE, mrnet, tmp_path / "bundle", "three_planes", fusion=fusion, batch_size=3, **options)
    stored = Model.in_bundle(bundle).finding.validation.probabilities
    np.testing.assert_allclose(
        sorted(probabilities(evaluate(bundle, mrnet, tmp_path / "val", split="val")).tolist()),
        sorted(stored),
        atol=0.02,
    )
    for number, plane in enumerate(PLANES, 1):
        write_series(
            tmp_path / "study", stack(number, (3 + number, 24, 20)), plane, SeriesNumber=number, spacing=(0.5, 0.5, -4)
        )
        (tmp_path / "arrays" / plane).mkdir(parents=True)
        np.save(tmp_path / "arrays" / plane / "a.npy", stack(number, (3 + number, 24, 20)))
    assert main(["export", str(bundle)]) == 0
    rows = infer(bundle, tmp_path / "study", tmp_path / "out", explain=True, model="model.onnx")
    assert rows[0]["series"] == "1 | 2 | 3"
    np.testing.assert_allclose(
        probabilities(rows), probabilities(infer(bundle, tmp_path / "arrays", tmp_path / "out")), atol=1e-4
    )
    if importlib.util.find_spec("holoscan"):
        assert (
            main(
                [
                    "deploy",
                    "-m",
                    str(bundle),
                    "-i",
                    str(tmp_path / "study"),
                    "-o",
                    str(tmp_path / "deployed"),
                    "--accept",
                    "all",
                ]
            )
            == 0
        )
        np.testing.assert_allclose(
            probabilities(read_rows(tmp_path / "deployed/predictions.csv")), probabilities(rows), atol=1e-4
        )

    (tmp_path / "arrays/axial/a.npy").unlink()
    assert "axial plane is missing" in refusal(infer, bundle, tmp_path / "arrays", tmp_path / "out")
    assert "no coronal series" in refusal(infer, bundle, write_series(tmp_path / "one"), tmp_path / "out")
    np.save(tmp_path / "lone.npy", stack())
    assert "it is one stack" in refusal(infer, bundle, tmp_path / "lone.npy", tmp_path / "out")


def test_each_finding_takes_its_own_surest_level_of_the_pyramid():
    network = PyramidClassifier(SliceEncoder(partial(Pyramid, "elnet"), image_size=128, pretrained=False), 4)
    scores = torch.tensor([[[0.0, 3, 0, -3], [0, -1, 0, 4]]])
    found = for_findings(network, [2, 2]).combine(scores).exp()[0, 1::2]
    torch.testing.assert_close(found, torch.tensor([3.0, 4]).sigmoid())
