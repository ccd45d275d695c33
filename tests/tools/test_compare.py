import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from mskmri import PackedStep
from mskmri.cli import main
from mskmri.config.workflows import find_bundle
from mskmri.datasets.phantoms import write_phantoms
from mskmri.model.trained import Model
from mskmri.tools.compare import experiment
from mskmri.tools.compare.rows import SETS, parse_rows
from tests.helpers import infer, probabilities, read_rows, write_arrays, write_rows

SMALL = ["--backbone", "test_resnet", "--pretrained", "false", "--image_size", "32", "--epochs", "1"]


def compare(data, output, *words):
    return main(["compare", str(data), "--bundle", "knee_acl_tslice", "-o", str(output), *words, *SMALL])


@pytest.mark.parametrize("name", SETS)
def test_every_set_names_real_overlays(name):
    assert len(parse_rows([name], find_bundle(SETS[name]["bundle"] or "knee_acl_tslice"))) == len(SETS[name]["rows"])


def test_a_failed_row_loses_nothing_and_finished_rows_are_not_repeated(binary_data, tmp_path, monkeypatch, capsys):
    rows = ["--rows", "default", "backbone=absent", "cross_entropy+no_attention"]
    assert compare(binary_data, tmp_path, *rows) == 1 and "Next:" not in capsys.readouterr().out
    table = read_rows(tmp_path / "comparison.csv")
    assert [row["status"] for row in table] == ["ok", "failed", "ok"] and "no backbone" in table[1]["message"]
    scored = read_rows(tmp_path / "runs/default/split/eval/predictions.csv")
    assert float(table[0]["auc"]) == pytest.approx(
        roc_auc_score([r["label"] for r in scored], probabilities(scored)[:, 1])
    )
    assert float(table[2]["auc_difference"]) == pytest.approx(float(table[2]["auc"]) - float(table[0]["auc"]))
    assert float(table[0]["gflops_per_exam"]) > 0 and "published" not in (tmp_path / "comparison.md").read_text()

    monkeypatch.setattr(experiment, "run_workflow", None)
    assert compare(binary_data, tmp_path, "--rows", "default", "cross_entropy+no_attention", "--num_workers", "0") == 0
    assert compare(binary_data, tmp_path, "--rows", "default", "--seed", "1") == 1  # another setting is another run


def test_folds_part_no_patient_spare_the_test_split_and_make_an_ensemble(tmp_path):
    splits = ["train"] * 28 + ["val"] * 8 + ["test"] * 4
    data = write_arrays(tmp_path / "data", [0, 0, 1, 1] * 10, splits, patients=[f"p{i // 2}" for i in range(40)])
    assert compare(data, tmp_path / "out", "--rows", "default", "--folds", "3", "--ensemble") == 0
    folds, scored = sorted(tmp_path.glob("out/runs/default/fold?")), []
    for fold in folds:
        test = json.loads((fold / "scored.json").read_text())["test"]
        assert not {item["patient_id"] for item in test} & {row["patient_id"] for row in Model.in_bundle(fold).split}
        scored += [item["image"][-8:] for item in test]
    assert sorted(scored) == [f"{i:04d}.npy" for i in range(36)]

    ensemble = tmp_path / "out/ensembles/default"
    each = [probabilities(infer(fold, data / "0038.npy", tmp_path / "one")) for fold in folds]
    assert main(["export", str(ensemble)]) == 0
    for options in ({"explain": True}, {"model": "model.onnx"}):
        found = probabilities(infer(ensemble, data / "0038.npy", tmp_path / "one", **options))
        np.testing.assert_allclose(found, np.mean(each, axis=0), atol=1e-4)
    assert len(infer(ensemble, data, tmp_path / "eval", "evaluate")) == 4
    assert len(read_rows(tmp_path / "out/out_of_fold/default/predictions.csv")) == 36


def test_cross_validation_pools_its_folds_finds_a_wrong_label_and_remembers_its_table(tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1] * 24)
    rows = [
        {"Scan": row["image"], "ACL": "NP"[(i % 2) ^ (i == 9)], "site": "AAABBC"[i // 8], "Reader": "NP"[i % 2]}
        for i, row in enumerate(read_rows(data / "labels.csv"))
    ]
    write_rows(data / "labels.csv", rows).rename(data / "sheet.csv")
    table = ["--labels", "sheet.csv", "--columns", "image=Scan,label=ACL", "--label_map", "N=intact,P=torn"]
    recipe = ["--overlays", "cached", "--backbone", "test_resnet", "--pretrained", "false", "--image_size", "64"]
    words = [
        "--bundle",
        "knee_acl_tslice",
        "--folds",
        "3",
        "--test_on",
        "site=C",
        "--readers",
        "Reader",
        *table,
        *recipe,
    ]
    out = tmp_path / "out"
    assert main(["crossvalidate", str(data), "-o", str(out), *words]) == 0

    pooled, folds = read_rows(out / "predictions.csv"), read_rows(out / "folds.csv")
    assert [(row["exam"], row["site"]) for row in pooled] == [(row["Scan"], row["site"]) for row in rows[:40]]
    for fold in folds:
        own = [row for row in pooled if row["fold"] == fold["fold"]]
        assert float(fold["auc"]) == pytest.approx(roc_auc_score([r["label"] for r in own], probabilities(own)[:, 1]))
    assert len(folds) == 3 and read_rows(out / "doubtful_labels.csv")[0]["exam"] == "0009.npy"
    assert "Labels most likely wrong" in (out / "report.html").read_text() and (out / "tables/readers.csv").exists()
    assert [row["site"] for row in infer(out / "ensemble", data, tmp_path / "eval", "evaluate")] == ["C"] * 8


def test_published_figures_stand_beside_ours_on_mrnet(tmp_path):
    for split, count in (("train", 20), ("valid", 4)):
        write_arrays(tmp_path / "data" / split / "sagittal", [0, 1] * (count // 2), seed=count)
        (tmp_path / f"data/{split}-acl.csv").write_text("".join(f"{i:04d},{i % 2}\n" for i in range(count)))
    assert compare(tmp_path / "data", tmp_path / "out", "--rows", "default") == 0
    assert "| default (published) | 0.9299 | 0.8583 |" in (tmp_path / "out/comparison.md").read_text()


def test_a_rows_series_is_its_own_in_training_scoring_and_later_use(tmp_path):
    data = write_phantoms(tmp_path / "data", "knee", [4, 4], size=32)
    assert compare(data, tmp_path / "out", "--rows", "series=2", "default") == 0
    for row, series in (("series=2", "2: SAG T1"), ("default", "3: SAG T2")):
        bundle = tmp_path / "out/runs" / row / "split"
        rows = read_rows(bundle / "eval/predictions.csv") + infer(bundle, data / "exams/0000", tmp_path / "later")
        assert {line["series"] for line in rows} == {series} and not any("contrast" in line["message"] for line in rows)
    assert compare(data, tmp_path / "out", "--rows", "default", "labels=other.csv") == 1


def test_an_interrupted_row_goes_on_from_its_last_epoch(binary_data, tmp_path, monkeypatch, capsys):
    def step(self, engine, batch, original=PackedStep.__call__):
        if engine.state.epoch == 2:
            raise KeyboardInterrupt
        return original(self, engine, batch)

    with monkeypatch.context() as patch:
        patch.setattr(PackedStep, "__call__", step)
        assert compare(binary_data, tmp_path, "--rows", "epochs=2") == 130
    assert compare(binary_data, tmp_path, "--rows", "epochs=2") == 0
    assert capsys.readouterr().out.count("Epoch 1/2") == 1


def test_no_fold_scores_what_its_starting_model_has_learned(knee, binary_data, tmp_path, capsys):
    words = ["--bundle", "knee_acl_tslice", "--folds", "2", "--start_from", str(knee), "-o", str(tmp_path)]
    assert main(["crossvalidate", str(binary_data), *words]) == 1
    assert "has already seen" in "".join(capsys.readouterr())
