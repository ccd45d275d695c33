import json
import pickle
from collections import Counter

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mskmri.datasets.findings import Labels
from mskmri.datasets.layouts import list_dataset
from mskmri.datasets.splits import stratified_split
from tests.datasets.test_cohort import audit
from tests.helpers import refusal, stack

CLASSES = ["intact", "torn"]
CLEAN = "image,label,patient_id\nscans/0007.npy,1,Zoë\nscans/0010.npy,0,b\n"

FINDING = [Labels(CLASSES)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in ("0007", "0010"):
        np.save(tmp_path / f"scans/{name}.npy", stack())
    return tmp_path


def listed(folder, classes=CLASSES, **options):
    records = list_dataset(folder, [Labels(classes)], **options).checked().records
    return [(record.image.name, record.label, record.patient) for record in records]


EXPECTED = [("0007.npy", 1, "Zoë"), ("0010.npy", 0, "b")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        *(
            text.encode()
            for text in (
                CLEAN.replace(",", ";"),
                CLEAN.replace("\n", "\r\n"),
                CLEAN.replace("\n", "\r"),
                CLEAN.replace("image,label,patient_id", "Image,LABEL,Patient ID"),
                CLEAN.replace(",", " , "),
                CLEAN.replace("\n", "\n,,\n\n"),
                "Knee study, 2024\n\n" + CLEAN,
                "sep=;\n" + CLEAN.replace(",", ";"),
                CLEAN.replace(",1,", ",1.0,").replace(",0,", ",0.0,"),
                CLEAN.replace(",1,", ",Torn,").replace(",0,", ",INTACT,"),
                CLEAN.replace("/", "\\"),
                CLEAN.replace(".npy", ""),
                CLEAN.replace("0007.npy", "7"),
                CLEAN.replace("\n", ",\n"),
                CLEAN + "scans/0007.npy,1,Zoë",
            )
        ),
    ],
)
def test_tables_as_people_save_them(folder, content):
    (folder / "labels.csv").write_bytes(content)
    assert listed(folder) == EXPECTED


def test_xlsx_with_other_column_names(folder):
    book = openpyxl.Workbook()
    for row in (["Export"], [], ["File", "Diagnosis", "Who"], ["scans/0007", 2.0, "Zoë"], ["scans/0010.npy", 0, "b"]):
        book.active.append(row)
    book.save(folder / "study.xlsx")
    columns = {"image": "File", "label": "Diagnosis", "patient_id": "Who"}
    assert listed(folder, labels="study.xlsx", columns=columns, label_map={2: "torn"}) == EXPECTED
    assert "--columns" in refusal(listed, folder, labels="study.xlsx")


def test_an_unclosed_quote_loses_no_row(folder):
    (folder / "labels.csv").write_text('image,label,notes\nscans/0007,1,"big tear\nscans/0010,0,fine\n')
    assert "row 2: a quotation mark" in refusal(listed, folder)
    (folder / "labels.csv").write_text('image,label,notes\nscans/0007,1,"big\ntear"\nscans/0010,0,5" scar\n')
    assert len(listed(folder)) == 2


def test_ditto_marks_lose_no_row(folder):
    (folder / "labels.csv").write_text('image,notes,label,more\nscans/0007,",1,x\nscans/7,y,1,x\nscans/0010,",0,x\n')
    assert "row 2: a quotation mark" in refusal(listed, folder)


@pytest.mark.parametrize("cell", ['"Findings:\nTear, effusion, bruise."', '"old, partial;"'])
def test_a_well_quoted_report_is_one_cell(folder, cell):
    rows = f"image,label,report\nscans/0007,1,{cell}\n" + f"scans/0010,0,{'long ' * 9000}\n" * 4
    (folder / "labels.csv").write_text(rows)
    assert len(listed(folder)) == 2


def test_a_side_is_understood_or_named(folder):
    (folder / "labels.csv").write_text("image,label,Laterality\nscans/0007,1,L\nscans/0010,0,bilateral")
    assert [record.side for record in list_dataset(folder, FINDING).checked().records] == ["left", None]
    (folder / "labels.csv").write_text("image,label,side\nscans/0007,1,lef\nscans/0010,0,2")
    assert all(word in refusal(listed, folder) for word in ("'lef'", "'2'", "side=none"))
    assert len(listed(folder, columns={"side": "none"})) == 2


def test_class_folders_hold_studies_for_a_model_of_whole_studies(tmp_path):
    for study in ("intact/a", "intact/b", "torn/c"):
        (tmp_path / study).mkdir(parents=True)
        for series in ("sag_t1", "sag_t2"):
            np.save(tmp_path / study / series, stack())
    assert listed(tmp_path, whole_study=True) == [("a", 0, None), ("b", 0, None), ("c", 1, None)]


def test_usual_other_names_for_patient_and_split(folder):
    (folder / "labels.csv").write_text("image,label,participant_id,Set\nscans/0007,1,a,train\nscans/0010,0,b,test")
    assert [(r.patient, r.split) for r in list_dataset(folder, FINDING).records] == [("a", "train"), ("b", "test")]


def test_monai_datalist(folder):
    content = {
        "training": [{"image": "scans/0007.npy", "label": 1}],
        "validation": [{"image": "scans/0010.npy", "label": 0}],
    }
    (folder / "datalist.json").write_text(json.dumps(content))
    assert [(r.label, r.split) for r in list_dataset(folder, FINDING).checked().records] == [(1, "train"), (0, "val")]


def test_all_problems_are_listed_at_once_by_row(folder):
    rows = ["image,label", "scans/0007.npy,", "scans/0010.npy,maybe", "gone.npy,1", "scans/0010,0", "scans/10,1"]
    (folder / "labels.csv").write_text("\n".join(rows))
    message = " ".join(audit(folder).problems)
    assert all(part in message for part in ("row 2", "empty", "row 3", "'maybe'", "row 4", "gone.npy", "two labels"))


def test_mrnet_has_the_papers_split(tmp_path):
    for split, names in (("train", ["0000", "0007"]), ("valid", ["1130"])):
        for plane in ("sagittal", "axial"):
            (tmp_path / split / plane).mkdir(parents=True)
            for name in names:
                np.save(tmp_path / split / plane / f"{name}.npy", stack())
        for task, label in (("acl", 0), ("meniscus", 1)):
            (tmp_path / f"{split}-{task}.csv").write_text("".join(f"{name},{label}\n" for name in names))
    listing = list_dataset(tmp_path, FINDING, plane="axial", task="meniscus").checked()
    assert [(r.exam, r.label, r.split) for r in listing.records] == [
        ("train/axial/0000.npy", 1, "train"),
        ("train/axial/0007.npy", 1, "train"),
        ("valid/axial/1130.npy", 1, "test"),
    ]
    assert round(listing.validation_share * 1130) == 120


def test_kims_shoulder_set(tmp_path):
    for name, number in (("Normal", 3), ("Partial-thickness tear", 12), ("Full-thickness tear", 457)):
        (folder := tmp_path / "Total_RCT_dataset" / name / str(number)).mkdir(parents=True)
        for i in range(2):
            Image.fromarray(stack()[i]).save(folder / f"{i}.png")
    (tmp_path / "mri_testset.txt").write_text("../Total_RCT_dataset/Full-thickness tear/457 2\n")
    records = list_dataset(tmp_path, [Labels(["normal", "partial", "full"])]).checked().records
    assert {(r.image.name, r.label, r.split) for r in records} == {
        ("3", 0, "train"),
        ("12", 1, "train"),
        ("457", 2, "test"),
    }


def test_kneemri_groups_repeated_exams_and_counts_both_grades_as_torn(tmp_path):
    (tmp_path / "vol01").mkdir()
    rows = ["examId,seriesNo,aclDiagnosis,volumeFilename"]
    for exam, series, grade in ((11, 5, 0), (12, 5, 1), (12, 8, 2)):
        (tmp_path / f"vol01/{exam}-{series}.pck").write_bytes(pickle.dumps(stack()))
        rows.append(f"{exam},{series},{grade},{exam}-{series}.pck")
    (tmp_path / "metadata.csv").write_text("\n".join(rows))
    assert listed(tmp_path) == [("11-5.pck", 0, "11"), ("12-5.pck", 1, "12"), ("12-8.pck", 1, "12")]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3)), min_size=30, max_size=120), st.integers(0, 99))
def test_splits_keep_patients_whole_and_classes_in_proportion(patients, seed):
    labels = [label for label, exams in patients for _ in range(exams)]
    groups = [patient for patient, (_, exams) in enumerate(patients) for _ in range(exams)]
    shares = {"train": 0.7, "val": 0.15, "test": 0.15}
    parts = stratified_split([[(0, label)] for label in labels], groups, shares, seed)
    assert parts == stratified_split([[(0, label)] for label in labels], groups, shares, seed)
    assert len(set(zip(groups, parts, strict=True))) == len(patients)
    counts = Counter(zip(labels, parts, strict=True))
    for label, total in Counter(labels).items():
        if sum(own == label for own, _ in patients) >= 3:
            assert all(0 < counts[label, part] <= share * total + 4 for part, share in shares.items())


def test_a_merged_cell_holds_for_each_of_its_rows(folder):
    book = openpyxl.Workbook()
    for row in (["Knees"], ["image", "label", "Pat. Nr"], ["scans/0007", 1, "Zoë"], ["scans/0010", 0]):
        book.active.append(row)
    book.active.merge_cells("A1:C1")
    book.active.merge_cells("C3:C4")
    book.save(folder / "labels.xlsx")
    assert [patient for _, _, patient in listed(folder)] == ["Zoë", "Zoë"]


@pytest.mark.parametrize(
    ("name", "values"),
    [("Data split", ("Train", "Test")), ("phase", ("training set", "hold-out")), ("Gruppe", ("train", "Test-Set"))],
)
def test_a_split_under_any_name_is_kept(folder, name, values):
    (folder / "labels.csv").write_text("image,label,{}\nscans/7,1,{}\nscans/10,0,{}".format(name, *values))
    assert [record.split for record in list_dataset(folder, FINDING).checked().records] == ["train", "test"]
    assert [record.split for record in list_dataset(folder, FINDING, columns={"split": "none"}).records] == [None] * 2


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("a,b\ntrain,test\ntest,train", "several columns that look like a split: a, b"),
        ("is_train\n0\n1", "--columns split=none"),
        ("phase\ntrain\neval", "'eval' is not one of"),
        ("subset\ntrain\ntest_ext", "'test_ext' is not one of"),
        ("Test\n1\n2", "--columns split=none"),
        ("MRN\n2.02401E+15\n2.02401E+15", "rounded or lost the patient id"),
        ("Hospital Number\n2.02401E15\n17", "rounded or lost the patient id"),
        ("Patient ID (anon)\n########\n17", "rounded or lost the patient id"),
        ("ID du patient\n#REF!\n17", "rounded or lost the patient id"),
        ('MRN\n17\n""""', "ditto"),
    ],
)
def test_what_could_leak_is_refused(folder, table, said):
    starts = ["image,label", "scans/7,1", "scans/10,0"]
    (folder / "labels.csv").write_text("\n".join(map(",".join, zip(starts, table.splitlines(), strict=True))))
    assert said in refusal(listed, folder)


def test_a_workbooks_long_number_is_no_patient_id(folder):
    book = openpyxl.Workbook()
    for row in (["image", "label", "patient"], ["scans/7", 1, 2024010112345670], ["scans/10", 0, "2024010112345671"]):
        book.active.append(row)
    book.save(folder / "labels.xlsx")
    assert "row 2" in (message := refusal(listed, folder)) and "rounded" in message and "row 3" not in message


def test_a_header_error_lists_the_real_columns(folder):
    (folder / "labels.csv").write_text("Knee study\n\nFile,Diagnosis,Who\nscans/7,1,a")
    for columns in (None, {"image": "File", "label": "Diagnosis", "patient_id": "MRN"}):
        assert "Its columns are: File, Diagnosis, Who." in refusal(listed, folder, columns=columns)
