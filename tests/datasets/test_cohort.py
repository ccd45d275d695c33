import os
import shutil

import numpy as np
import pytest

from mskmri.cli import main
from mskmri.config.workflows import open_workflow
from tests.helpers import KNEE, read_rows, stack, write_arrays, write_rows, write_series

SPLITS = ["train"] * 4 + ["val"] * 2 + ["test"] * 2


def audit(data, **overrides):
    workflow = open_workflow(KNEE, "train", dataset_dir=data, **{"image_size": 32} | overrides)
    return workflow.parser.get_parsed_content("job").audit


def test_a_patient_in_two_splits_is_named(tmp_path):
    (problem,) = audit(write_arrays(tmp_path, [0, 1] * 4, SPLITS, patients=[*"abcdefg", "A"])).problems
    assert all(part in problem for part in ("patient a", "0000.npy", "0007.npy"))


def test_the_same_pixels_in_two_splits_are_named_in_any_slice_order(tmp_path):
    write_arrays(tmp_path, [0, 1] * 4, SPLITS)
    np.save(tmp_path / "0006.npy", np.load(tmp_path / "0000.npy")[::-1].astype(float))
    (problem,) = audit(tmp_path).problems
    assert all(part in problem for part in ("same pixels", "0000.npy", "0006.npy"))


def test_a_made_split_keeps_copies_together(tmp_path):
    write_arrays(tmp_path, [0, 1] * 10)
    for i in range(2, 12, 2):
        shutil.copy(tmp_path / "0000.npy", tmp_path / f"{i:04d}.npy")
    assert all(not audit(tmp_path, seed=seed).problems for seed in range(3))


def test_a_class_missing_from_validation(tmp_path):
    (problem,) = audit(write_arrays(tmp_path, [0, 1, 0, 1, 0, 0, 0, 1], SPLITS)).problems
    assert "torn is missing from val" in problem


def test_the_dicom_patient_id_groups_the_split(tmp_path):
    for i in range(16):
        write_series(tmp_path / f"{i}", stack(i), PatientID=f"id{i // 2}")
    write_rows(tmp_path / "labels.csv", [{"image": i, "label": i // 2 % 2} for i in range(16)])
    cohort = audit(tmp_path)
    assert len({(entry.record.patient, entry.record.split) for entry in cohort.entries}) == 8
    assert not cohort.warnings


def test_class_folders_bring_their_own_names(tmp_path):
    for name in ("cyst #2", "healthy"):
        (tmp_path / name).mkdir()
        for i in range(4):
            np.save(tmp_path / name / f"{i}.npy", stack(i + 10 * ord(name[0])))
    cohort = audit(tmp_path)
    assert cohort.classes == ["healthy", "cyst #2"] and not cohort.problems
    assert "each exam is taken as its own patient" in cohort.warnings[0]


def test_the_cache_notices_files_and_settings_and_is_private(tmp_path):
    data, options = write_arrays(tmp_path / "data", [0, 1] * 4, SPLITS), {"cache_dir": tmp_path / "cache"}

    def first(**overrides):
        cohort = audit(data, **options, **overrides)
        return cohort.cache.pixels(cohort.entries[0])

    before = first()
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")}
    assert first().equal(before) and all(
        path.stat().st_mtime_ns == time for path, time in written.items() if path.suffix == ".npz"
    )
    assert all(not path.stat().st_mode & 0o077 for path in written if path.name != ".mskmri-output")
    assert first(image_size=48).shape[-1] == 48
    times = (data / "0000.npy").stat()
    np.save(data / "0000.npy", np.load(data / "0000.npy")[:, ::-1])
    os.utime(data / "0000.npy", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert first().equal(before.flip(2))
    for path in (tmp_path / "cache").rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:200])
    assert first().equal(before.flip(2))


def test_another_machines_cache_serves_no_stale_pixels(tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1] * 4, SPLITS)
    elsewhere = audit(data, cache_dir=tmp_path / "elsewhere").cache
    np.save(data / "0000.npy", stack())
    here = audit(data, cache_dir=tmp_path / "here")
    assert elsewhere.pixels(here.entries[0]).equal(here.cache.pixels(here.entries[0]))


@pytest.mark.parametrize("broken", [False, True])
def test_check_lists_every_exam_and_fails_on_problems(tmp_path, capsys, broken):
    data = write_arrays(tmp_path / "data", [0, 1] * 4, SPLITS)
    np.save(data / "stray.npy", stack())
    if broken:
        (data / "0001.npy").write_bytes(b"")
        (data / "0002.npy").unlink()
    assert main(["check", str(data), "--bundle", "knee_acl_tslice", "-o", str(tmp_path / "out")]) == broken
    status = {row["exam"]: row["status"] for row in read_rows(tmp_path / "out/exams.csv")}
    assert len(status) == 9 and status["stray.npy"] == "not in the table"
    assert (status["0001.npy"], status["0002.npy"]) == (("refused", "missing") if broken else ("ok", "ok"))
    assert (tmp_path / "out/contact_sheet.png").stat().st_size > 1000
    assert ("0001.npy" in capsys.readouterr().err) == broken


def test_check_marks_each_exam_that_has_a_problem(tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1] * 4, SPLITS, patients=[*"abcdefg", "a"])
    rows = read_rows(data / "labels.csv")
    rows[1]["label"], rows[2]["split"] = "maybe", "later"
    write_rows(data / "labels.csv", [*rows, rows[3] | {"label": "0"}])
    assert main(["check", str(data), "--bundle", "knee_acl_tslice", "-o", str(tmp_path / "out")]) == 1
    found = {row["exam"]: row["message"] for row in read_rows(tmp_path / "out/exams.csv") if row["status"] == "problem"}
    expected = {"0000.npy": "patient a", "0001.npy": "maybe", "0002.npy": "later", "0007.npy": "patient a"}
    expected["0003.npy"] = "two labels"
    assert found.keys() == expected.keys() and all(expected[name] in found[name] for name in found)


def test_an_empty_patient_cell_is_a_problem_and_an_unknown_patient_is_not(tmp_path):
    (problem,) = audit(write_arrays(tmp_path, [0, 1] * 4, SPLITS, patients=["a", "", *"bcde?f"])).problems
    assert "empty in row 3 (0001.npy)," in problem


def test_an_empty_patient_cell_is_filled_from_the_headers(tmp_path):
    for i in range(16):
        write_series(tmp_path / f"{i}", stack(i), PatientID=f"id{i // 2}")
    rows = [{"image": i, "label": i // 2 % 2, "patient": "" if i % 2 else f"P{i}"} for i in range(16)]
    write_rows(tmp_path / "labels.csv", rows)
    assert len({entry.record.patient for entry in audit(tmp_path).entries}) == 8
