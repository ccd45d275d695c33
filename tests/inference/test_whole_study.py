import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor

import mskmri
from mskmri.model.trained import Model
from mskmri.networks.classifier import for_findings
from tests.datasets.test_cohort import SPLITS
from tests.helpers import KNEE, evaluate, infer, probabilities, refusal, stack, train, write_rows, write_series

ALL = "2: SAG T1 | 3: SAG T2 | 4: COR T2 | 5: AXI T2"


@pytest.fixture
def study(studies, tmp_path):
    return shutil.copytree(studies / "exams/0000", tmp_path / "study")


def rewrite(folder, change):
    for file in folder.iterdir():
        dataset = pydicom.dcmread(file)
        dataset.PixelData = change(dataset.pixel_array).astype(np.uint16).tobytes()
        dataset.save_as(file)


@pytest.mark.parametrize("head", [mskmri.MaxPoolHead, mskmri.GatedAttentionHead, mskmri.LogSumExpHead])
@given(st.permutations(range(3)))
def test_neither_the_order_of_series_nor_another_exam_changes_a_result(head, order):
    encoder = mskmri.SliceEncoder("test_resnet", image_size=64, pretrained=False, output="patches")
    network = for_findings(
        mskmri.SliceClassifier(encoder, head, 5, mskmri.TDistributionSliceAttention()), [2, 3]
    ).eval()
    for parameter in network.head.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    series = [torch.rand(1, 1, count, 64, 64) for count in (2, 5, 3)]
    expected = network(torch.cat(series, 2), torch.tensor([[2, 5, 3]]))
    lengths = torch.tensor([[series[i].shape[2] for i in order], [5, 0, 0]])
    found = network(torch.cat([*(series[i] for i in order), series[1]], 2), lengths)
    torch.testing.assert_close(found, torch.cat([expected, network(series[1])]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("file", ["model.ts", "model.onnx"])
@pytest.mark.parametrize("series", [None, "4", "5|3"])
def test_exports_take_any_number_of_series(reader, study, tmp_path, file, series):
    options = {"series": series} if series else {}
    expected = infer(reader, study, tmp_path / "a", **options)
    assert expected[0]["series"] == {None: ALL, "4": "4: COR T2", "5|3": "5: AXI T2 | 3: SAG T2"}[series]
    found = infer(reader, study, tmp_path / "b", model=file, **options)
    np.testing.assert_allclose(probabilities(found), probabilities(expected), atol=1e-4)


@pytest.mark.parametrize("fault", ["truncated", "constant", "unlike the model's"])
def test_a_bad_series_is_left_out_and_named(reader, study, fault):
    if fault == "truncated":
        (file := sorted((study / "4").iterdir())[2]).write_bytes(file.read_bytes()[:-500])
    else:
        noise = np.random.default_rng(0)
        rewrite(study / "4", lambda pixels: noise.integers(0, 1 if fault == "constant" else 999, pixels.shape))
    model = mskmri.load(reader, accept="unproven")
    result = model.predict(study)
    assert result.row["series"] == ALL.replace("4: COR T2 | ", "")
    assert "4: COR T2 was left out" in result.notes[0] and fault in result.notes[0]
    assert model.predict(study, series="4").is_refused
    shutil.rmtree(study / "4")
    assert result["Cyst"].probabilities == model.predict(study)["Cyst"].probabilities


def test_heatmaps_cover_each_finding_and_series(reader, study, tmp_path):
    (row,) = infer(reader, study, tmp_path / "out", explain=True)
    maps = {
        name: [nibabel.load(tmp_path / "out" / f) for f in row[f"heatmap_{name}"].split(" | ")]
        for name in ("ACL", "Cyst")
    }
    for number, image in enumerate(maps["ACL"], 2):
        exam = mskmri.read_exam(study, series=number)
        assert image.shape == exam.shape[1:] and np.allclose(image.affine, exam.affine, atol=0.01)
    assert max(image.get_fdata().max() for image in maps["ACL"]) == pytest.approx(
        Model.in_bundle(reader).finding.decision.strength(probabilities([row])[0, :2]), abs=0.01
    )
    assert any((a.get_fdata() != b.get_fdata()).any() for a, b in zip(*maps.values(), strict=True))
    assert len(mskmri.load(reader, accept="all").predict(study, explain=True)["ACL"].heatmaps) == 4


def test_one_shared_series_is_a_leak(tmp_path):
    for i in range(8):
        (tmp_path / f"{i}").mkdir()
        np.save(tmp_path / f"{i}/t1.npy", stack(i))
        np.save(tmp_path / f"{i}/flair.npy", stack(100 + i % 7))
    rows = [{"image": i, "label": i % 2, "split": split} for i, split in enumerate(SPLITS)]
    write_rows(tmp_path / "labels.csv", rows)
    assert "same pixels are in more than one split" in refusal(train, KNEE, tmp_path, tmp_path / "out", "whole_study")
    write_rows(tmp_path / "labels.csv", rows[:7])
    bundle = train(KNEE, tmp_path, tmp_path / "out", "whole_study")
    assert "overlap" in refusal(
        evaluate, bundle, tmp_path, tmp_path / "eval", labels=write_rows(tmp_path / "7.csv", rows[7:])
    )
    assert mskmri.load(bundle, accept="all").predict(tmp_path / "3").row["series"] == "flair | t1"


@pytest.mark.parametrize("plane", ["sagittal", "coronal", "axial"])
def test_a_left_joint_and_its_mirror_image_look_the_same(tmp_path, plane):
    right = mskmri.read_exam(write_series(tmp_path, plane=plane, origin=(-90, 0, 0), turn=(4, 6, 8)), plane)
    left = MetaTensor(right.as_tensor(), affine=torch.diag(torch.tensor([-1.0, 1, 1, 1])).double() @ right.affine)
    orient = mskmri.OrientSlices(plane, mirror=True)
    assert torch.equal(orient(left).as_tensor(), orient(right).as_tensor())
    assert not torch.equal(mskmri.OrientSlices(plane)(left).as_tensor(), orient(right).as_tensor())
    torch.testing.assert_close(orient(left).affine[1:], orient(right).affine[1:])


def test_an_unknown_side_is_not_guessed(reader, tmp_path):
    model = mskmri.load(reader, accept="unproven,unfamiliar")
    assert "left or a right" in model.predict(write_series(tmp_path)).notes[0]
    assert not model.predict(tmp_path, side="left").is_refused


@pytest.mark.parametrize(("pixel", "side"), [(0.5, 400), (1.0, 100), (0.3, 301)])
def test_a_lesion_has_one_size_in_millimetres_and_keeps_its_place(pixel, side):
    image, first, count = torch.zeros(1, 31, side, side), side // 2 + 5, round(15 / pixel)
    image[0, 12:18, first : first + count, first : first + count] = 1
    image = MetaTensor(image, affine=torch.diag(torch.tensor([1, pixel, pixel, 1])))
    found = mskmri.ResizeSlices(70, field_of_view=140)(mskmri.AverageSlices(3)(image))
    weights = found[0].numpy()
    centre = found.affine.numpy() @ [*((np.indices(weights.shape) * weights).sum((1, 2, 3)) / weights.sum()), 1]
    assert found.shape == (1, 10, 70, 70) and weights.sum() * 3 * 2 * 2 == pytest.approx(6 * 15 * 15, rel=0.08)
    assert centre[:3] == pytest.approx([14.5, *[(first + (count - 1) / 2) * pixel] * 2], abs=0.2)


@given(st.integers(1, 80), st.integers(0, 99))
def test_sampled_slices_keep_their_order_and_span(count, seed):
    kept = mskmri.RandSampleSlices(8).set_random_state(seed)(torch.arange(count).view(1, -1, 1, 1)).flatten()
    assert (
        len(kept) == min(8, count) and (kept.diff() > 0).all() and kept[0] <= count / 8 and kept[-1] >= count * 7 // 8
    )
