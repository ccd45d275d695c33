"""A hospital's own sheet beside a flat export."""

import shutil

import numpy as np
import openpyxl
import pytest

from mskmri.cli import main
from mskmri.config.workflows import open_workflow
from mskmri.datasets.findings import findings_of
from mskmri.datasets.layouts import list_dataset
from mskmri.io.dicom import files
from tests.datasets.test_cohort import audit
from tests.helpers import KNEE, OVERLAYS, evaluate, infer, read_rows, refusal, stack, train, write_rows, write_series

ACL = findings_of((), ["ACL=no|yes"])


def write_study(folder, number, accession, **tags):
    tags = {"StudyInstanceUID": f"1.2.{number}", "PatientID": f"P{number}", "AccessionNumber": accession} | tags
    tags["origin"] = (-90, 0, 0) if "Laterality" not in tags else (0, 0, 0)
    return write_series(folder, stack(number), **tags)


def joined(folder, text, **options):
    (folder / "labels.csv").write_text(text)
    return list_dataset(folder, ACL, **options)


def test_rows_find_their_studies_wherever_they_lie(tmp_path):
    write_study(tmp_path / "data", 1, "000123")
    write_study(tmp_path / "data", 2, "ab-7")
    write_study(tmp_path / "data/2024/x", 3, "77")
    shutil.make_archive(tmp_path / "data/packed", "zip", write_study(tmp_path / "loose", 4, "0456"))
    write_study(tmp_path / "data", 5, "extra")
    listing = joined(tmp_path / "data", "Accession Number,ACL\n123,1\nAB-7,0\n77.0,1\n456,0\n999,1")
    assert [record.study_uid for record in listing.records] == ["1.2.1", "1.2.2", "1.2.3", "1.2.4", None]
    assert len(listing.records[0].files) == 5 and "accession number 999" in listing.records[4].fault
    assert listing.unlisted == ["data (1.2.5)"]
    assert joined(tmp_path / "data", "StudyInstanceUID,ACL\n1.2.3,1").records[0].image == tmp_path / "data/2024"


def test_an_ambiguous_row_is_never_guessed(tmp_path):
    for number, accession, side in ((1, "07", "L"), (2, "007", "L"), (3, "both", "L"), (4, "both", "R")):
        write_study(tmp_path, number, accession, Laterality=side)
    records = joined(tmp_path, "Acc No,Side,ACL\n7,,1\n07,,1\nboth,,0\nboth,R,1").records
    assert [record.study_uid for record in records] == [None, "1.2.1", None, "1.2.4"]
    assert "ambiguous" in records[0].fault and "ambiguous" in records[2].fault


def test_headers_are_read_once_and_again_when_they_change(tmp_path, monkeypatch):
    write_study(tmp_path, 1, "1")
    joined(tmp_path, "accession,ACL\n1,1")
    read, sort_out = [], files.sort_out
    monkeypatch.setattr(files, "sort_out", lambda path: read.append(path) or sort_out(path))
    list_dataset(tmp_path, ACL)
    assert not read
    (changed := min(tmp_path.glob("*.dcm"))).write_bytes(changed.read_bytes())
    list_dataset(tmp_path, ACL)
    assert read == [changed]


def test_from_a_workbook_to_predictions_with_its_own_columns(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Acc No", "ACL", "Effusion", "Scanner", "status"])
    for i in range(24):
        write_study(tmp_path / "export", i, f"{i + 1:06d}")
        book.active.append([i + 1, i % 2, ["no", "yes", "?", "yes", "no", None][i % 6], "=AB"[i % 3], "done"])
    book.active.append([999, 1, "no", "A", "lost"])
    book.active.append([None, 1, "no", "A", "lost"])
    book.save(sheet := tmp_path / "sheet.xlsx")
    options = {"labels": sheet, "findings": "ACL,Effusion"}
    assert "accession number 999" in refusal(train, KNEE, tmp_path / "export", tmp_path / "bundle", **options)
    bundle = train(KNEE, tmp_path / "export", tmp_path / "bundle", skip_unusable=True, **options)
    split = read_rows(bundle / "models/split.csv")
    assert [(row["exam"], "999" in row["reason"]) for row in split if row["split"] == "left out"] == [
        ("999", True),
        ("row 27", False),
    ]

    rows = evaluate(bundle, tmp_path / "export", tmp_path / "eval")
    assert [row["exam"] for row in rows] == [row["exam"] for row in split if row["split"] == "test"]
    assert all(row["accession"] == row["exam"].zfill(6) and row["table_status"] == "done" for row in rows)
    assert {row["Scanner"] for row in rows} <= {"A", "B", "'="}
    assert "999" in refusal(infer, bundle, tmp_path / "export", tmp_path / "out", labels=sheet)
    assert len(read_rows(tmp_path / "out/predictions.csv")) == 26


def test_check_lists_what_did_not_meet(tmp_path):
    for i in range(3):
        write_study(tmp_path / "data", i, f"A{i}")
    (tmp_path / "data/labels.csv").write_text("accession,ACL\nA0,1\nA1,\nA9,0")
    assert main(["check", str(tmp_path / "data"), "--bundle", str(KNEE), "--findings", "ACL", "-o", str(tmp_path)]) == 1
    found = {row["exam"]: row["status"] for row in read_rows(tmp_path / "exams.csv")}
    assert found == {"A0": "ok", "A1": "unlabelled", "A9": "missing", "data (1.2.2)": "not in the table"}


def test_rsna_needs_only_its_folder(tmp_path):
    rows = []
    for i in range(8):
        write_study(tmp_path / f"train_series/1.2.{i}/1.2.{i}.1", i, "")
        labels = {"ACL": i % 2, "Baker's": i // 2 % 2} if i < 6 else {"ACL": "", "Baker's": ""}
        rows.append({"StudyInstanceUID": f"1.2.{i}", "Report": 'Line one,\nline "two"', **labels})
    write_rows(tmp_path / "train.csv", rows)
    (tmp_path / "train_series.csv").write_text("StudyInstanceUID,SeriesInstanceUID")
    cohort = audit(tmp_path)
    assert cohort.classes == ["ACL: no", "ACL: yes", "Baker's: no", "Baker's: yes"]
    assert [entry.record.labels for entry in cohort.entries] == [[i % 2, i // 2 % 2] for i in range(6)]
    write_rows(tmp_path / "mine.csv", [{"StudyInstanceUID": "1.2.7", "ACL": 0.8, "Baker's": "0,25"}])
    assert audit(tmp_path, labels="mine.csv").entries[0].record.labels == [0.8, 0.25]


@pytest.mark.parametrize(("overlays", "labels", "lengths"), [([], [1], [3]), (["whole_study"], [1, 0, 1], [3, 4, 5])])
def test_mrnet_has_three_labels_and_planes_for_a_whole_study(tmp_path, overlays, labels, lengths):
    for part in ("train", "valid"):
        for task, label in (("acl", 1), ("meniscus", 0), ("abnormal", 1)):
            (tmp_path / f"{part}-{task}.csv").write_text(f"0000,{label}")
        for count, plane in enumerate(("sagittal", "coronal", "axial"), 3):
            (tmp_path / part / plane).mkdir(parents=True)
            np.save(tmp_path / part / plane / "0000.npy", stack(len(part), (count, 24, 24)))
    paths = [OVERLAYS / f"{name}.json" for name in overlays]
    job = open_workflow(KNEE, "train", paths, dataset_dir=tmp_path, image_size=32).parser.get_parsed_content("job")
    assert (job.audit.entries[0].record.labels, job.audit.entries[0].facts.lengths) == (labels, lengths)
