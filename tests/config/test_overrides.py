import shutil

import fire
import monai.bundle
import pytest
import torch

from mskmri.config.workflows import open_workflow
from mskmri.model.trained import Model
from tests.helpers import KNEE, infer, refusal, shell, train


def settings(*words):
    """Through python-fire, as on the command line."""
    found = {}

    def create(**overrides):
        found["parser"] = monai.bundle.create_workflow(config_file=str(KNEE / "configs/train.json"), **overrides).parser

    fire.Fire(create, list(words))
    return found["parser"]


@pytest.mark.parametrize(
    ("flag", "typed", "meant"),
    [
        ("resume", "false", False),
        ("resume", "true", True),
        ("classes", "a,b", ("a", "b")),
        ("classes", "a,b c", ("a", "b c")),
        ("classes", "['0','1']", ("0", "1")),
        ("label_map", "1=torn,2=torn", {"1": "torn", "2": "torn"}),
        ("label_map", "{1: torn, 2: 1}", {"1": "torn", "2": "1"}),
        ("label_map", '{"no tear": "intact"}', {"no tear": "intact"}),
        ("learning_rate", "3e-5", 3e-5),
        ("pretrained", "false", False),
        ("plane", "Axial", "axial"),
        ("precision", "float16", torch.float16),
    ],
)
def test_values_get_their_type(flag, typed, meant):
    assert settings(f"--{flag}", typed).get_parsed_content(flag) == meant


@pytest.mark.parametrize("name", ["2024", "2024_01", "1e3", "scans#2", "a,b", "my scans", "True"])
def test_paths_stay_as_typed(name):
    assert str(settings("--dataset_dir", name).get_parsed_content("dataset_dir")) == name


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"epoch": 3}, "Did you mean --epochs"),
        ({"epochs": 0}, "--epochs needs a whole number"),
        ({"epochs": "many"}, "--epochs needs a whole number"),
        ({"epochs": "1.2.3"}, "--epochs needs a whole number"),
        ({"learning_rate": -1}, "--learning_rate needs"),
        ({"resume": "maybe"}, "true or false"),
        ({"plane": "oblique"}, "sagittal, coronal, axial"),
        ({"classes": "torn"}, "two or more"),
        ({"classes": "a,$import os"}, "do not start with"),
        ({"label_map": "torn"}, "pairs"),
        ({"columns": "label=A,label=B"}, "label twice"),
    ],
)
def test_a_wrong_override_is_refused(overrides, said):
    assert said in refusal(open_workflow, KNEE, "train", **overrides)


@pytest.mark.parametrize("words", [["label=A", "--columns", "label=B"], ["{label: A, label: B}"]])
def test_no_column_is_named_twice(words):
    assert "twice" in refusal(settings, "--columns", *words)


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ([], "ACL tear"),
        (["--columns", "label=Diagnosis"], "ACL tear"),
        (["--columns", "label=Medial meniscus"], "Medial meniscus"),
        (["--task", "meniscus"], "Meniscal tear"),
        (["--classes", "no,yes"], "Unnamed finding (no or yes)"),
        (["--findings", "Effusion=no|yes"], "Effusion"),
        (["--finding", "Baker's cyst", "--classes", "no,yes"], "Baker's cyst"),
    ],
)
def test_a_model_is_named_after_what_it_assesses(words, name):
    assert settings(*words).get_parsed_content("finding") == name


def test_a_typo_in_an_overlay_is_refused(tmp_path):
    (tmp_path / "mine.json").write_text('{"learning_rat": 0.1}')
    assert "learning_rate" in refusal(open_workflow, KNEE, "train", [tmp_path / "mine.json"])


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"backbone": "resnet81"}, "Did you mean resnet18"),
        ({"pretrained": "absent.pth"}, "no such file"),
        ({"operating_point": "best"}, "youden, accuracy, sensitivity"),
        ({"labels": "absent.csv"}, "no such table"),
    ],
)
def test_training_fails_before_it_reads_any_exam(binary_data, tmp_path, overrides, said):
    assert said in refusal(train, KNEE, binary_data, tmp_path / "out", cache_dir=tmp_path / "cache", **overrides)
    assert not (tmp_path / "cache").exists()


def test_no_dataset(tmp_path):
    assert "--dataset_dir" in refusal(train, KNEE, None, tmp_path)


def test_inference_takes_its_settings_from_the_model(knee, binary_data, tmp_path):
    assert len(infer(knee, binary_data / "0000.npy", tmp_path, image_size=32, cache_dir=tmp_path / "cache")) == 1
    assert not (tmp_path / "cache").exists()
    assert "trained with image_size 32" in refusal(infer, knee, binary_data, tmp_path, image_size=64)


def test_the_real_command_gives_one_message_from_any_folder(binary_data, tmp_path):
    shutil.copytree(binary_data, tmp_path / "scans#2")
    words = [
        "run",
        "training",
        "--config_file",
        KNEE / "configs/train.json",
        "--dataset_dir",
        "scans#2",
        "--output_dir",
        "out",
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "HF_HUB_CACHE": str(tmp_path / "empty")}
    done = shell("-m", "monai.bundle", *words, cwd=tmp_path, env=offline)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "cannot be downloaded" in done.stderr and "--pretrained FILE" in done.stderr
    assert not Model.in_bundle(KNEE).is_trained


@pytest.mark.parametrize("text", ["{'train':0.8,'val':0.2,'test':0}", "train=0.8,val=0.2,test=0"])
def test_shares_are_read_the_same_by_both_commands(text):
    meant = {"train": 0.8, "val": 0.2, "test": 0}
    assert settings("--split_shares", text).get_parsed_content("settings").split_shares == meant
    assert open_workflow(KNEE, "train", split_shares=text).parser.get_parsed_content("settings").split_shares == meant


def test_a_class_may_be_called_none():
    assert settings("--classes", "none,partial,full", "--operating_class", "none")["operating_class"] == "none"


def test_a_findings_classes_come_from_the_named_column(tmp_path):
    (tmp_path / "labels.csv").write_text("image,Diagnosis\na,yes\nb,no\n")
    parser = settings("--dataset_dir", str(tmp_path), "--columns", "label=Diagnosis", "--findings", "Cyst")
    assert list(parser["classes"]) == ["no", "yes"]


@pytest.mark.parametrize(
    "setting", [{"allow_overlap": True}, {"device": "gpu"}, {"device": "cuda:99"}, {"device": "hpu"}]
)
def test_inference_names_a_setting_that_cannot_be_meant(knee, binary_data, tmp_path, setting):
    assert f"--{min(setting)} " in refusal(infer, knee, binary_data, tmp_path, **setting)
