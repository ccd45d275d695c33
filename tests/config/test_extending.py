"""What a MONAI user would put into a bundle."""

import json
import re
import shutil

import nibabel
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import mskmri
from mskmri.cli import main
from mskmri.config.workflows import open_workflow
from mskmri.model.trained import Model
from tests.helpers import (
    KNEE,
    OVERLAYS,
    ROOT,
    SHOULDER,
    evaluate,
    infer,
    make_series,
    probabilities,
    refusal,
    save_series,
    stack,
    train,
    write_series,
)
from tests.training.test_run import fail_at, weights  # noqa: F401

PAGE = (ROOT / "docs/extending.md").read_text()
EXAMPLES = {
    title: json.loads(text)
    for title, text in re.findall(r"^## ([^\n]*)\n(?:(?!\n## ).)*?```json\n(.*?)```", PAGE, re.S | re.M)
}
STEPS = json.loads((KNEE / "configs/train.json").read_text())["preprocessing"]["transforms"]


def trained_with(overlay, data, folder, **overrides):
    folder.mkdir(exist_ok=True)
    (folder / "mine.json").write_text(json.dumps(overlay))
    return train(KNEE, data, folder / "bundle", folder / "mine", **overrides)


def with_step(place, target, **arguments):
    step = {"_target_": target, "keys": "image", **arguments}
    return {"preprocessing#transforms": [*STEPS[:place], step, *STEPS[place:]]}


def preprocessed(path, overlay):
    return open_workflow(KNEE, "train", image_size=32, **overlay).parser.get_parsed_content("preprocessing")(
        {"image": path}
    )["image"]


@pytest.mark.parametrize("title", EXAMPLES)
def test_each_example_trains_predicts_and_exports(title, binary_data, tmp_path):
    bundle = trained_with(EXAMPLES[title], binary_data, tmp_path)
    stored = sorted(Model.in_bundle(bundle).finding.validation.probabilities)
    rows = evaluate(bundle, binary_data, tmp_path / "val", split="val")
    np.testing.assert_allclose(sorted(probabilities(rows).tolist()), stored, atol=0.02)
    assert main(["export", str(bundle)]) == 0
    for file in ("model.ts", "model.onnx"):
        result = mskmri.load(bundle / "models" / file, accept="all").predict(binary_data / rows[0]["exam"])
        assert result.probabilities["torn"] == pytest.approx(float(rows[0]["p_torn"]), abs=1e-4)


@pytest.mark.parametrize(
    "overlay", [EXAMPLES["Augmentation"], {"augmentation": {"_target_": "RandGaussianNoise", "prob": 1}}]
)
def test_stock_augmentation_counts_and_resumes_exactly(overlay, binary_data, tmp_path, fail_at):  # noqa: F811
    def interrupt(_):
        raise KeyboardInterrupt

    whole = trained_with(overlay, binary_data, tmp_path / "whole", epochs=2)
    plain = train(KNEE, binary_data, tmp_path / "plain", epochs=2, augmentation="null")
    assert Model.in_bundle(whole).identity != Model.in_bundle(plain).identity
    fail_at(20, interrupt)
    with pytest.raises(KeyboardInterrupt):
        trained_with(overlay, binary_data, tmp_path / "broken", epochs=2)
    resumed = trained_with(overlay, binary_data, tmp_path / "broken", epochs=2, resume=True)
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)


def test_stock_metrics_in_training(binary_data, tmp_path):
    as_pair = "$lambda o: (torch.stack([x['pred'] for x in o]), torch.stack([x['label'].argmax() for x in o]))"
    accuracy = {"_target_": "ignite.metrics.Accuracy", "output_transform": as_pair}
    overlay = EXAMPLES["Metrics and handlers"] | {"validate#additional_metrics#accuracy": accuracy}
    (epoch,) = Model.in_bundle(trained_with(overlay, binary_data, tmp_path)).description.training.history
    assert epoch["stock_auc"] == pytest.approx(epoch["val_auc"]) and epoch["accuracy"] * 16 in range(17)


def test_stock_handlers_and_metrics_in_evaluation(knee, binary_data, tmp_path):
    saver = {"_target_": "ClassificationSaver", "output_dir": str(tmp_path), "filename": "stock.csv"}
    saver["batch_transform"] = "$monai.handlers.from_engine('image_meta_dict')"
    saver["output_transform"] = "$monai.handlers.from_engine('pred')"
    second = "$lambda o: ([x['pred'][1:] for x in o], [x['label'][None] for x in o])"
    additions = {
        "handlers": [saver],
        "evaluator#key_val_metric": {"auc": {"_target_": "ROCAUC", "output_transform": second}},
    }
    workflow = open_workflow(knee, "evaluate", dataset_dir=binary_data, output_dir=tmp_path, report=False, **additions)
    workflow.run()
    saved = [line.split(",") for line in (tmp_path / "stock.csv").read_text().split()]
    labels, scores = [int(line[0][:4]) % 2 for line in saved], [float(line[2]) for line in saved]
    found = workflow.parser.get_parsed_content("evaluator").state.metrics["auc"]
    assert found == pytest.approx(roc_auc_score(labels, scores))
    assert found == pytest.approx(json.loads((tmp_path / "metrics.json").read_text())["auc"])


def test_what_needs_our_encoder_says_so(binary_data, tmp_path):
    overlay = EXAMPLES["Another network"]
    assert "SliceEncoder" in refusal(trained_with, overlay, binary_data, tmp_path, freeze_backbone=True)
    bundle = trained_with(overlay, binary_data, tmp_path)
    assert "SliceEncoder" in refusal(infer, bundle, binary_data / "0000.npy", tmp_path / "out", explain=True)
    wide = {"network_def": overlay["network_def"] | {"num_classes": 5}}
    assert "not (1, 2)" in refusal(trained_with, wide, binary_data, tmp_path / "wide")


def test_a_bundles_own_code_travels_with_it(binary_data, tmp_path):
    source = shutil.copytree(KNEE, tmp_path / "source")
    (source / "scripts").mkdir()
    (source / "scripts/own_loss.py").write_text("import torch\nclass Mine(torch.nn.CrossEntropyLoss): ...")
    options = {"backbone": "test_resnet", "loss": {"_target_": "scripts.own_loss.Mine"}}
    bundle = train(source, binary_data, tmp_path / "bundle", **options)
    assert (bundle / "scripts/own_loss.py").exists() and Model.in_bundle(bundle).settings["loss"] == "Mine"


@pytest.mark.parametrize("axes", ["RAS", "SLP"])
def test_orientation_after_the_loader_changes_nothing(tmp_path, axes):
    write_series(tmp_path, turn=(5, -8, 10))
    expected, found = preprocessed(tmp_path, {}), preprocessed(tmp_path, with_step(1, "Orientationd", axcodes=axes))
    assert torch.equal(found.as_tensor(), expected.as_tensor()) and torch.allclose(found.affine, expected.affine)


def test_orientation_after_our_own_is_refused(tmp_path):
    write_series(tmp_path / "data/a")
    (tmp_path / "data/labels.csv").write_text("image,label\na,0")
    overlay = with_step(2, "Orientationd", axcodes="SAR")
    assert "off the first axis" in refusal(trained_with, overlay, tmp_path / "data", tmp_path)


def test_another_scaler_is_not_clamped(tmp_path):
    write_series(tmp_path, stack(shape=(5, 24, 24)))
    image = preprocessed(tmp_path, {"preprocessing#transforms#2": {"_target_": "NormalizeIntensityd", "keys": "image"}})
    assert abs(image.mean()) < 0.02 and (image < 0).float().mean() > 0.4 and image.max() > 1.5


@pytest.mark.parametrize("count", [7, 8])
def test_the_heatmap_of_a_cropped_exam_lies_where_the_crop_was(knee, tmp_path, count):
    """The same as that of the middle slices alone, put in their place."""
    pixels, first = stack(shape=(count, 32, 32)), count // 2 - 2
    save_series(tmp_path / "whole", make_series(pixels)[0])
    save_series(tmp_path / "middle", make_series(pixels[first : first + 4])[0])
    steps = with_step(1, "CenterSpatialCropd", roi_size=[-1, -1, 4])["preprocessing#transforms"]
    cropping = json.loads(
        json.dumps(steps)
        .replace("@plane", "sagittal")
        .replace('"@series_rules"', "null")
        .replace('"@image_size"', "32")
    )
    preprocessing = {"_target_": "Compose", "transforms": cropping}
    (row,) = infer(knee, tmp_path / "whole", tmp_path / "out", explain=True, preprocessing=preprocessing)
    found = np.asarray(nibabel.load(tmp_path / "out" / row["heatmap"]).dataobj, dtype=float)
    expected = np.zeros_like(found)
    expected[..., first : first + 4] = (
        mskmri.load(knee, accept="all").predict(tmp_path / "middle", explain=True).heatmap
    )
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_random_preprocessing_is_refused(binary_data, tmp_path):
    assert "Move it to augmentation" in refusal(trained_with, with_step(4, "RandFlipd"), binary_data, tmp_path)


@pytest.mark.parametrize(
    ("setting", "advice"), [({"operating_point": "sensitivity"}, "mskmri threshold"), ({"flips": True}, "train again")]
)
def test_a_training_setting_at_inference_is_refused(knee, binary_data, tmp_path, setting, advice):
    assert advice in refusal(infer, knee, binary_data, tmp_path, **setting)


def test_a_trained_bundle_describes_the_model_that_it_holds(binary_data, tmp_path):
    bundle = train(KNEE, binary_data, tmp_path / "first", "recommended", backbone="test_vit")
    config, meta = (json.loads((bundle / f"configs/{name}.json").read_text()) for name in ("train", "metadata"))
    assert (config["backbone"], config["head"]["_target_"], config["attention"]) == (
        "test_vit",
        "mskmri.LogSumExpHead",
        None,
    )
    assert "test_vit" in meta["description"] and "resnet" not in json.dumps(config).lower()
    again = train(bundle, binary_data, tmp_path / "second", image_size=None, epochs=None)
    assert Model.in_bundle(again).identity == Model.in_bundle(bundle).identity


@pytest.mark.parametrize("names", [("fast", "gated_attention"), ("gated_attention", "fast")])
def test_overlays_combine_in_any_order(names):
    parser = open_workflow(KNEE, "train", [OVERLAYS / f"{name}.json" for name in names]).parser
    assert (parser["head#_target_"], parser["image_size"], parser["epochs"]) == ("mskmri.GatedAttentionHead", 168, 8)


def test_the_bundles_differ_only_in_their_methods():
    def configs(name):
        return [json.loads((bundle / f"configs/{name}.json").read_text()) for bundle in (KNEE, SHOULDER)]

    knee, shoulder = configs("train")
    assert {key for key in knee | shoulder if knee.get(key) != shoulder.get(key)} <= {
        "finding", "classes", "plane", "series_rules", "backbone", "image_size", "epochs", "learning_rate",
        "backbone_factor", "batch_size", "encoder_output", "attention", "head", "loss", "optimizer", "lr_scheduler",
        "average_weights", "start_rate",
    }  # fmt: skip
    assert all(first == second for first, second in map(configs, ("evaluate", "inference")))


@pytest.mark.parametrize(
    ("overlay", "said"),
    [
        ({"train#handlers": [{"_target_": "StatsHandler"}]}, "+train#handlers"),
        ({"train#random_transforms": []}, "augmentation"),
        ({"network": EXAMPLES["Another network"]["network_def"]}, "network_def"),
        ({"validate#key_metric#val_auc": {"_target_": "ROCAUC"}}, "additional_metrics"),
        (with_step(2, "Transposed", indices=[0, 3, 2, 1]), "without the affine"),
    ],
)
def test_what_would_be_ignored_or_lose_the_model_is_refused(overlay, said, binary_data, tmp_path):
    assert said in refusal(trained_with, overlay, binary_data, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"postprocessing": {"_target_": "Activationsd", "keys": "pred", "sigmoid": True}}, "softmax"),
        ({"network_def": {"_target_": "torch.nn.Identity"}}, "its own network"),
        ({"handlers": [{"_target_": "CheckpointLoader"}]}, "its own network"),
        ({"preprocessing": {"_target_": "mskmri.LoadImageExamd", "keys": "image"}}, "no mskmri.OrientSlicesd"),
    ],
)
def test_what_would_change_a_trained_models_meaning_is_refused(overrides, said, knee, tmp_path):
    assert said in refusal(infer, knee, write_series(tmp_path / "exam"), tmp_path / "out", **overrides)
