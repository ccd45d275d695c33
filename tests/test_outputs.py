"""Nothing replaces, moves or deletes a file that it did not write."""

import shutil

import numpy as np
import pytest

from mskmri.cli import main
from mskmri.io.discovery import find_exams
from tests.helpers import KNEE, evaluate, infer, read_rows, refusal, stack, train, write_arrays, write_rows


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return lambda: all((folder / name).read_text() == "mine" for name in names)


def test_the_cache_keeps_to_a_folder_of_its_own(tmp_path):
    data = write_arrays(tmp_path / "exams", [0, 1] * 6)
    before = {path: path.stat().st_mode for path in (data, *data.iterdir())}
    train(KNEE, data, tmp_path / "bundle", cache_dir=tmp_path)
    assert {path: path.stat().st_mode for path in (data, *data.iterdir())} == before
    assert len(find_exams(tmp_path)) == 12
    is_intact = plant(tmp_path / "other", "mskmri-cache/scan.npy")
    assert "not written by mskmri" in refusal(train, KNEE, data, tmp_path / "b", cache_dir=tmp_path / "other")
    assert is_intact()


def test_training_and_export_leave_a_projects_own_files(binary_data, tmp_path):
    data = shutil.copytree(binary_data, tmp_path / "export")
    is_intact = plant(tmp_path, "export/deploy/notes.txt", "models/other.pt", "docs/paper.md", "runs/zz/last.pt")
    for _ in range(2):
        assert main(["export", str(train(KNEE, data, tmp_path, resume=True))]) == 0
        plant(tmp_path, "export/deploy/app/extra.py")
    assert main(["threshold", str(tmp_path), "--operating_point", "sensitivity", "--target_sensitivity", "0.2"]) == 0
    assert is_intact() and len(list(data.glob("*.npy"))) == 40 and (data / "deploy/app/extra.py").exists()
    assert not (data / "model_card.md").exists()


@pytest.mark.parametrize("name", ["LICENSE", "docs/README.md", "configs/train.json", "models/model.pt"])
def test_training_does_not_make_a_bundle_of_another_project(binary_data, tmp_path, name):
    is_intact = plant(tmp_path, name)
    assert "not written by mskmri" in refusal(train, KNEE, binary_data, tmp_path) and is_intact()


@pytest.mark.parametrize("name", ["models/model.onnx", "export/model_card.md", "export/deploy/app.yaml"])
def test_export_replaces_no_file_that_was_changed(own_knee, name):
    is_intact = plant(own_knee, name)
    assert main(["export", str(own_knee)]) == 1 and is_intact()


@pytest.mark.parametrize("name", ["predictions.csv", "metrics.json", "report.html", "figures/roc.png"])
def test_evaluation_replaces_no_file_of_the_users(knee, binary_data, tmp_path, name):
    is_intact = plant(tmp_path, name)
    assert name in refusal(evaluate, knee, binary_data, tmp_path, report=True) and is_intact()


def test_evaluation_deletes_only_its_own_outdated_files(knee, binary_data, tmp_path):
    evaluate(knee, binary_data, tmp_path, report=True)
    is_intact = plant(tmp_path, "report.html", "figures/roc.pdf")
    evaluate(knee, binary_data, tmp_path)
    assert is_intact() and not (tmp_path / "figures/roc.png").exists()


def test_check_spares_a_table_called_exams(tmp_path):
    data = write_arrays(tmp_path, [0, 1] * 6)
    table, is_intact = (data / "labels.csv").rename(data / "exams.csv"), plant(data, "contact_sheet_old.png")
    words = ["check", str(data), "--bundle", str(KNEE), "--labels", "exams.csv", "-o"]
    assert main([*words, str(data)]) == 1 and len(read_rows(table)[0]) == 3
    table.rename(data / "labels.csv")
    assert main([*words[:4], "-o", str(data)]) == main([*words[:4], "-o", str(data)]) == 0 and is_intact()


@pytest.mark.parametrize("is_format_1", [False, True])
def test_exams_in_a_former_output_folder_are_found(knee, binary_data, tmp_path, is_format_1):
    infer(knee, binary_data / "0000.npy", out := tmp_path / "out", explain=True)
    if is_format_1:
        (out / ".mskmri-output").write_text("")
    for folder in (out, out / "heatmaps"):
        np.save(folder / "new.npy", stack())
    assert [row["exam"] for row in infer(knee, tmp_path, out, explain=True)] == ["out/heatmaps/new.npy", "out/new.npy"]


def test_no_result_names_a_folder_of_this_machine(knee, tmp_path):
    data = write_arrays(tmp_path / "Ward 7 scans", [0, 1] * 2, seed=3)
    (data / "folder.npy").mkdir()
    (data / "junk.zip").write_text("junk")
    (data / "junk.nii").write_text("junk")
    more = [{"image": name, "label": 0, "patient_id": name} for name in ("folder.npy", "junk.zip", "junk.nii", "gone")]
    write_rows(data / "labels.csv", read_rows(data / "labels.csv") + more)
    refusal(evaluate, knee, data, tmp_path / "out", report=True)
    for name in ("report.html", "predictions.csv", "metrics.json"):
        text = (tmp_path / "out" / name).read_text()
        assert tmp_path.name not in text and "Ward 7" not in text
