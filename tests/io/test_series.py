import copy
import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.uid import generate_uid

from mskmri import SeriesRules, read_exam
from mskmri.io.vocabulary import Role
from tests.helpers import make_series, refusal, save_series, shared_data, stack, write_series

KNEE, SHOULDER = SeriesRules("knee"), SeriesRules("shoulder")
PD = {"RepetitionTime": 2800, "EchoTime": 32}
PD_FS = PD | {"ScanOptions": "FS"}


def named(description, **tags):
    return {"SeriesDescription": description, **tags}


def typed(image_type, **tags):
    return {"ImageType": image_type.split("/"), **PD, **tags}


def study(folder, *all_tags):
    """A sagittal series for each set of tags, numbered from 1."""
    for number, tags in enumerate(all_tags, 1):
        write_series(
            folder, stack(number, (tags.get("count", 5), 24, 20)), **{"SeriesNumber": number} | only_tags(tags)
        )
    return folder


def only_tags(tags):
    return {key: value for key, value in tags.items() if key != "count"}


def info(path, plane="sagittal", rules=KNEE, **options):
    return read_exam(path, plane, rules=rules, **options).meta["exam"]


def causes(path, **options):
    return [objection.cause for objection in info(path, **options).objections]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (typed("DERIVED/PRIMARY/W/W/DERIVED"), [typed(f"DERIVED/PRIMARY/{k}/{k}/DERIVED") for k in ("F", "IP", "OP")]),
        (typed("DERIVED/PRIMARY/DIXON/WATER"), [typed("DERIVED/PRIMARY/DIXON/FAT_FRACTION"), PD]),
        (named("WATER: Sag T2 IDEAL"), [named(f"{k}: Sag T2 IDEAL") for k in ("FAT", "InPhase", "OutPhase")]),
        (named("t2_tse_dixon_sag_W"), [named(f"t2_tse_dixon_sag_{k}") for k in ("F", "in", "opp")]),
        (named("Sag PD Dixon Water RT"), [named("Sag PD Dixon Fat RT")]),
        (named("pd_dixon_W_sag"), [named("pd_dixon_F_sag"), named("pd_tse_dixon_sag_F_DRB")]),
        (named("SAG DP EAU G"), [named("SAG DP GRAISSE G")]),
        (named("pd_tse_fs_sag Deep Resolve", **PD), [named("t1")]),
        (named("SAG PD FS flex coil post op"), [PD]),
        (PD, [named("SAG T1 FS +C", RepetitionTime=1600, EchoTime=10, ContrastBolusAgent="Gadovist")]),
        (named("sag_pd_W", **PD), [named("sag_pd_F", **PD)]),
        (named("SAG DP FAT"), [named("SAG DP")]),
        (named("FAT SAT PD SAG"), [named("PD SAG")]),
        (typed("ORIGINAL/PRIMARY/M_SE/M/SE"), [typed(f"ORIGINAL/PRIMARY/{k}_SE/{k}/SE") for k in "RIP"]),
        (PD, [typed("ORIGINAL/PRIMARY/T2 MAP", EchoTime=80), named("T2Map", **PD_FS), named("MIP SAG", **PD_FS)]),
        (PD, [typed("DERIVED/SECONDARY/OTHER", **PD_FS), typed("DERIVED/PRIMARY/OTHER", **PD_FS)]),
        (PD, [{"RepetitionTime": 1200, "EchoTime": 22, "ScanOptions": "FS", "ContrastBolusAgent": "Dotarem"}]),
        (named("PD VISTA SPAIR", RepetitionTime=750, EchoTime=28), [PD]),
        ({"ScanningSequence": ["SE", "IR"], "InversionTime": 160, **PD}, [PD]),
        (named("Sag PD FS in ACL plane"), [named("3-plane loc", **PD_FS), named("Repérage", **PD_FS)]),
        (typed("DERIVED/SECONDARY/M", LossyImageCompression="01"), [named("SAG T1")]),
        (PD_FS, [named("pd_tse_fs_ABER", **PD_FS)]),
        (PD_FS | {"SeriesTime": "101500"}, [PD_FS | {"SeriesTime": "100900"}]),
        (PD_FS | {"MRAcquisitionType": "2D"}, [PD_FS | {"MRAcquisitionType": "3D", "count": 9}]),
        (PD_FS | {"count": 8}, [PD_FS]),
        (named("pd_fs", **PD_FS), [named("pd_fs_ND", **PD_FS)]),
        (PD_FS, [PD_FS | {"ImagesInAcquisition": 12, "count": 6}]),
        (PD | {"BodyPartExamined": "KNEE"}, [PD_FS | {"BodyPartExamined": "SHOULDER"}]),
    ],
)
def test_the_right_series_wins_though_it_is_the_first(tmp_path, right, wrong):
    assert np.array_equal(
        read_exam(study(tmp_path, right, *wrong), "sagittal", rules=KNEE)[0].numpy().T[:5],
        stack(1, (right.get("count", 5), 24, 20))[:5],
    )


def test_of_two_alike_the_later_is_read_and_the_other_named(tmp_path):
    found = info(study(tmp_path, named("PD FS"), named("PD FS repeat")))
    assert found.series == "2: PD FS repeat" and "series 1: PD FS has the same" in found.notes[0]


def test_no_series_is_guessed(tmp_path):
    assert "nothing tells the contrasts" in refusal(info, study(tmp_path / "a", {}, {}))
    assert "fit equally well" in refusal(info, study(tmp_path / "b", *[PD | {"SeriesNumber": 4}] * 2))
    for _ in range(2):  # one series that was exported twice
        write_series(tmp_path / "c", stack(), **PD)
    assert info(tmp_path / "c").contrast == "pd"


def test_real_series_names(tmp_path):
    with (shared_data("..") / "cases/series_names.csv").open() as table:
        rows = list(csv.DictReader(table))
    for number, row in enumerate(rows):
        found = info(write_series(tmp_path / str(number), **named(row["description"])), None)
        assert (found.role == Role.LOCALISER) == (row["localiser"] == "yes"), row
        assert (found.role == Role.ABER, found.role == Role.MAP) == (row["plane"] == "aber", row["contrast"] == "map")
        if row["contrast"] in ("t1", "t2", "pd"):
            assert found.contrast == row["contrast"] + "_fs" * (row["fat_suppressed"] == "yes"), row
        elif row["contrast"] in ("stir", "gradient_echo", "diffusion"):
            assert found.contrast == row["contrast"], row


@pytest.mark.parametrize(
    ("tags", "is_other"),
    [
        ({"BodyPartExamined": "BRAIN"}, True),
        ({"BodyPartExamined": "LSPINE"}, True),
        ({"BodyPartExamined": "EXTREMITY", "StudyDescription": "IRM épaule droite"}, True),
        ({"BodyPartExamined": "KNEE", "StudyDescription": "MRT Sprunggelenk li"}, True),
        ({"StudyDescription": "RM CADERA"}, True),
        ({"StudyDescription": "MRI L-SPINE WO"}, True),
        ({"StudyDescription": "MPT головного мозга"}, True),
        ({"BodyPartExamined": "THIGH"}, True),
        ({"BodyPartExamined": "FEMUR", "StudyDescription": "MRI KNEE"}, False),
        ({"ProtocolName": "pd_tse_sag_elbow"}, True),
        ({"BodyPartExamined": "SHOULDER", "StudyDescription": "RM GINOCCHIO DX"}, False),
        ({"StudyDescription": "MRI KNEE AND ANKLE", "BodyPartExamined": "KNEE"}, False),
        ({"StudyDescription": "MRI KNEE AND ANKLE", "BodyPartExamined": "ANKLE"}, True),
        ({"StudyDescription": "MR R/O fibular head fracture"}, False),
        ({"BodyPartExamined": "EXTREMITY"}, False),
    ],
)
@pytest.mark.parametrize("series", [None, 1])
def test_all_headers_are_weighed_for_the_body_part(tmp_path, tags, is_other, series):
    folder = study(tmp_path, PD | tags | {"SpecificCharacterSet": "ISO_IR 192"})
    assert causes(folder, series=series) == ["body_part"] * is_other


def test_one_wrong_tag_is_outvoted(tmp_path):
    knee = {"BodyPartExamined": "KNEE"}
    found = info(study(tmp_path, PD_FS | {"BodyPartExamined": "HEAD"}, PD | knee, named("T1") | knee))
    assert (found.series, found.objections) == ("1", [])


@pytest.mark.parametrize(
    ("text", "side"),
    [
        ("SHOULDER LEFT R/O TEAR", "left"),
        ("shoulder r/o tear", ""),
        ("Shoulder, Dx: tear", ""),
        ("SPALLA DX", "right"),
        ("HOMBRO SIN CONTRASTE", ""),
        ("hombro izq sin contraste", "left"),
        ("Schulter re.", "right"),
        ("EPAULE G", "left"),
        ("SHOULDER 3D", ""),
        ("RM HOMBRO SIN GADOLINIO", ""),
        ("MR axel sin", "left"),
        ("IRM de l'epaule droite", "right"),
        ("IRM epaule d'urgence", ""),
        ("IRM de l articulation", ""),
        ("MRI SHOULDER RE-SCAN", ""),
    ],
)
def test_the_side_in_a_description(tmp_path, text, side):
    assert info(study(tmp_path, PD | {"StudyDescription": text}), rules=SHOULDER).identity.side == side


def test_rule_out_does_not_make_a_left_shoulders_sagittal_series_coronal(tmp_path):
    for number, plane in enumerate(("coronal", "sagittal"), 1):
        tags = PD | {"SeriesNumber": number, "StudyDescription": "SHOULDER R/O RCT"}
        write_series(tmp_path, stack(number), plane, turn=(0, 0, -48), origin=(140, 0, 0), **tags)
    assert info(tmp_path, "coronal", SHOULDER).series == "1"


@pytest.mark.parametrize(
    "sides",
    [
        [{"Laterality": "R"}, {"Laterality": "L"}],
        [named("PD FS rechts"), named("PD FS links")],
        [named("DP FS JOELHO D"), named("DP FS JOELHO E")],
        [named("PD RKNEE"), named("PD LKNEE")],
        [named("PD", ProtocolName=f"KNEE {side}") for side in ("RIGHT", "LEFT")],
        [{"origin": (-80, 0, 0)}, {"origin": (90, 0, 0)}],
        [{"origin": (x, 0, 0), "Laterality": "R"} for x in (-80, 90)],
        [{"origin": (x, 0, 0), "SeriesInstanceUID": "1.2.8"} for x in (-80, 90)],
    ],
)
def test_a_study_of_both_knees_is_two_exams(tmp_path, sides):
    folder = study(tmp_path, *(PD | tags for tags in sides))
    assert "both the left and the right" in refusal(info, folder)
    for seed, side in enumerate(("right", "left"), 1):
        assert np.array_equal(read_exam(folder, "sagittal", side=side)[0].numpy().T, stack(seed))


def test_descriptions_that_disagree_state_no_side(tmp_path):
    found = info(study(tmp_path, named("PD L", StudyDescription="KNEE RIGHT", origin=(-80, 0, 0))))
    assert (found.identity.side, found.side_is_stated) == ("right", False)


@pytest.mark.parametrize("tag", [{"PatientName": ("A^B", "C^D")}, {"StudyDate": ("20240101", "20240305")}])
def test_two_patients_with_one_anonymous_uid_are_not_one_exam(tmp_path, tag):
    [(key, values)] = tag.items()
    assert f"differ in {key}" in refusal(info, study(tmp_path, *(PD | {key: value} for value in values)))


def test_a_side_that_the_headers_contradict_is_refused(tmp_path):
    assert "of the right side" in refusal(info, study(tmp_path, PD | {"Laterality": "R"}), side="left")


@pytest.mark.parametrize(
    ("kept", "tags", "is_incomplete"),
    [
        (np.s_[:6], {"ImagesInAcquisition": 12}, True),
        (np.s_[::2], {"SliceThickness": 4}, True),
        (np.s_[::3], {"SliceThickness": 3, "SpacingBetweenSlices": 4, "InstanceNumber": 1}, True),
        (np.s_[:1], {}, True),
        (np.s_[:], {"ImagesInAcquisition": 1}, False),
        (np.s_[:], {"SliceThickness": 2, "SpacingBetweenSlices": 2}, False),
        (np.s_[:], {"SliceThickness": 3.6, "SpacingBetweenSlices": 0.4}, False),
        (np.s_[3:], {"SliceThickness": 4}, False),
    ],
)
def test_lost_slices_are_told_from_loosely_filled_tags(tmp_path, kept, tags, is_incomplete):
    datasets = make_series(stack(0, (12, 24, 20)))[0][kept]
    for dataset in datasets:
        dataset.update(tags)
    assert causes(save_series(tmp_path, datasets)) == ["incomplete"] * is_incomplete


def test_echoes_that_an_archive_parted_are_whole(tmp_path):
    both = PD | {"ImagesInAcquisition": 10}
    assert causes(study(tmp_path, both, both | {"EchoTime": 90})) == []


@pytest.mark.parametrize("other", [{"EchoTime": 90}, {"ImageType": ["DERIVED", "PRIMARY", "F"]}])
def test_slices_of_two_kinds_are_not_one_stack(tmp_path, other):
    datasets, _ = make_series(stack(), **PD)
    for dataset in datasets[1::2]:
        dataset.update(other)
    assert "one at each place" in refusal(info, save_series(tmp_path, datasets))


@given(own_series=st.booleans(), twice=st.booleans(), numbered=st.booleans(), padding=st.sampled_from([None, 60_000]))
def test_what_archives_do_to_a_series_changes_no_pixel(tmp_path_factory, own_series, twice, numbered, padding):
    pixels = stack()
    pixels[:, :3, :3] = padding or 0
    datasets, _ = make_series(pixels, **PD)
    datasets += copy.deepcopy(datasets) if twice else []
    for dataset in datasets:
        dataset.SOPInstanceUID = generate_uid()
        dataset.SeriesInstanceUID = generate_uid() if own_series else dataset.SeriesInstanceUID
        dataset.SeriesNumber = dataset.InstanceNumber if own_series and numbered and not twice else 1
        if padding:
            dataset.add_new("PixelPaddingValue", "US", padding)
    pixels[:, :3, :3] = 0
    found = read_exam(save_series(tmp_path_factory.mktemp("archive"), datasets), "sagittal")
    assert np.array_equal(found[0].numpy().T, pixels) and not found.meta["exam"].objections
