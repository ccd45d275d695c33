import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms import Compose

import mskmri
from mskmri.io.geometry import PLANES
from tests.helpers import make_series, save_series, stack


def network_input(path, plane, size=32):
    steps = [
        mskmri.LoadImageExamd("image", plane=plane),
        mskmri.OrientSlicesd("image"),
        mskmri.ScaleExamIntensityd("image"),
        mskmri.ResizeSlicesd("image", size=size),
    ]
    return Compose(steps)({"image": path})["image"].as_tensor()


@given(
    plane=st.sampled_from(PLANES),
    turn=st.tuples(*[st.floats(-15, 15)] * 3),
    spacing=st.tuples(st.floats(0.3, 1), st.floats(0.3, 1), st.sampled_from([-4.0, 3.0, 4.5])),
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.sampled_from([1, -1])] * 3),
)
def test_dicom_and_nifti_in_any_order_give_one_input(plane, turn, spacing, axes, flips):
    datasets, affine = make_series(stack(), plane, spacing=spacing, turn=turn, origin=(20, -30, 5))
    image = nibabel.Nifti1Image(stack(), affine).as_reoriented(np.column_stack([axes, flips]))
    with tempfile.TemporaryDirectory() as scratch:
        nibabel.save(image, path := Path(scratch, "a.nii.gz"))
        expected = network_input(save_series(Path(scratch, "dicom"), datasets), plane)
        torch.testing.assert_close(network_input(path, plane), expected)


@pytest.mark.parametrize(
    ("plane", "first_top_left"),
    [("sagittal", "RAS"), ("coronal", "RPS"), ("axial", "RAS")],
)
def test_the_display_is_a_radiologists(tmp_path, plane, first_top_left):
    voxels = np.zeros((12, 12, 12), dtype=np.uint8)
    voxels[tuple(-1 if letter in "RAS" else 0 for letter in first_top_left)] = 1
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([2, 2, 2, 1])), tmp_path / "a.nii")
    shown = mskmri.OrientSlices(plane)(mskmri.read_exam(tmp_path / "a.nii", plane))
    assert shown[0, 0, 0, 0] == 1
    assert (
        nibabel.aff2axcodes(shown.affine.numpy())
        == {"sagittal": tuple("LIP"), "coronal": tuple("AIL"), "axial": tuple("IPL")}[plane]
    )


def test_an_array_equals_its_dicom(tmp_path):
    np.save(tmp_path / "a.npy", stack())
    datasets, _ = make_series(stack(), spacing=(0.5, 0.5, -4))  # from the patient's right
    expected = network_input(save_series(tmp_path / "dicom", datasets), "sagittal")
    torch.testing.assert_close(network_input(tmp_path / "a.npy", "sagittal"), expected)


def test_an_isotropic_acquisition_is_resliced(tmp_path):
    datasets, _ = make_series(stack(0, (20, 24, 28)), "axial", spacing=(0.7, 0.7, 0.7))
    assert network_input(save_series(tmp_path, datasets), "sagittal").shape == (1, 28, 32, 32)


def test_anatomy_keeps_its_proportions(tmp_path):
    rows, columns = np.indices((100, 80))
    disc = (np.hypot((rows - 50) * 0.4, (columns - 40) * 0.8) < 15).astype(np.uint16)
    datasets, _ = make_series(np.stack([disc] * 3), spacing=(0.4, 0.8, 4))
    shown = network_input(save_series(tmp_path, datasets), "sagittal", size=64)[0, 0] > 0.5
    assert (shown.any(dim=0).sum().item(), shown.any(dim=1).sum().item()) == pytest.approx((30, 30), abs=1)


def test_bit_depth_and_a_few_hot_voxels_do_not_matter():
    twelve = torch.from_numpy(stack(0, (8, 40, 40)) * 3.0).float()[None]
    eight = (twelve / 16).round()
    twelve[0, 0, 0, :3] = 60_000
    scale = mskmri.ScaleExamIntensity()
    assert (scale(twelve) - scale(eight)).abs()[0, 1:].max() < 0.01


def test_one_draw_moves_all_slices_alike():
    image = torch.rand(1, 1, 24, 24).expand(1, 5, 24, 24)
    augment = mskmri.RandSliceAugment().set_random_state(0)
    first, second = augment(image), augment(image)
    assert first[0].std(dim=0).max() < 1e-6 and not first.equal(second)


@given(st.integers(0, 1000))
def test_augmentation_stays_within_its_ranges(seed):
    still = dict.fromkeys(("rotation", "scale", "shift", "flip", "brightness", "contrast", "reverse"), 0)
    image = torch.zeros(1, 2, 100, 100)
    image[0, 0, 48:52, 78:82] = 1
    torch.testing.assert_close(
        mskmri.RandSliceAugment(**still | {"flip": 1, "reverse": 1}).set_random_state(seed)(image), image.flip(1, 3)
    )

    def centre(**ranges):
        moved = mskmri.RandSliceAugment(**still | ranges).set_random_state(seed)(image)[0, 0].numpy()
        return (np.indices(moved.shape) * moved).sum(axis=(1, 2)) / moved.sum() - 49.5

    assert abs(np.degrees(np.arctan2(*centre(rotation=15)))) <= 15.1
    assert 26.8 <= centre(scale=0.1)[1] <= 33.2
    assert np.abs(centre(shift=0.1) - [0, 30]).max() <= 10.01
