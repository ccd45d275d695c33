import os
import pickle
import zipfile

import nibabel
import nrrd
import numpy as np
import pytest
from PIL import Image

from mskmri import SeriesRules, read_exam
from mskmri.io import walk
from mskmri.io.discovery import find_exams
from mskmri.io.study import read_study
from tests.helpers import make_series, refusal, stack, write_series


@pytest.mark.parametrize(("suffix", "dtype"), [("png", np.uint8), ("png", np.uint16), ("tif", np.uint16)])
def test_slice_images_are_in_natural_order(tmp_path, suffix, dtype):
    pixels = stack(0, (12, 10, 8)).astype(dtype)
    for i, image in enumerate(pixels, 1):
        Image.fromarray(image).save(tmp_path / f"slice{i}.{suffix}")
    assert (read_exam(tmp_path)[0].numpy() == pixels).all()
    (tmp_path / f"slice5.{suffix}").unlink()
    assert "missing" in refusal(read_exam, tmp_path)


def test_rgb_must_be_grey(tmp_path):
    pixels = stack().astype(np.uint8)
    for i, image in enumerate(pixels):
        Image.fromarray(image).convert("RGB").save(tmp_path / f"{i}.png")
    assert (read_exam(tmp_path)[0].numpy() == pixels).all()
    Image.fromarray(np.moveaxis(pixels[:3], 0, -1)).save(tmp_path / "2.png")
    assert "2.png" in (message := refusal(read_exam, tmp_path)) and "colour" in message


def test_nrrd_in_lps(tmp_path):
    _, affine = make_series(stack(), turn=(5, 10, 15), origin=(1, 2, 3))
    lps = np.diag([-1, -1, 1, 1]) @ affine
    header = {"space": "left-posterior-superior", "space directions": lps[:3, :3].T, "space origin": lps[:3, 3]}
    nrrd.write(str(tmp_path / "a.nrrd"), stack(), header)
    image = read_exam(tmp_path / "a.nrrd", "sagittal")
    assert (image[0].numpy() == stack()).all()
    np.testing.assert_allclose(image.affine, affine, atol=1e-6)


@pytest.mark.parametrize(
    ("voxels", "cause"),
    [
        (np.where(stack() > 600, np.nan, 1.0), "NaN"),
        (np.full((4, 8, 8), 7.0), "constant"),
        (np.stack([stack()] * 2, axis=-1), "4D"),
    ],
)
def test_unusable_voxels_are_refused(tmp_path, voxels, cause):
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path := tmp_path / "a.nii.gz")
    assert cause in (message := refusal(read_exam, path)) and message.startswith(str(path))


def test_a_last_axis_of_one_is_not_4d(tmp_path):
    nibabel.save(nibabel.Nifti1Image(stack()[..., None], np.diag([4, 1, 1, 1])), tmp_path / "a.nii")
    assert read_exam(tmp_path / "a.nii").shape == (1, 5, 24, 20)


def test_thick_slices_in_another_plane_are_refused(tmp_path):
    nibabel.save(nibabel.Nifti1Image(stack(), make_series(stack(), "axial")[1]), tmp_path / "a.nii")
    assert "5 axial slices" in refusal(read_exam, tmp_path / "a.nii", "sagittal")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.npy", "a.pck", "a.zip", "a.dcm", "a.txt"])
@pytest.mark.parametrize("content", [b"", b"not an image" * 100])
def test_damage_gets_a_message_with_the_path(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert refusal(read_exam, tmp_path / name).startswith(str(tmp_path / name))


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_arrays(tmp_path, protocol):
    (tmp_path / "a.pck").write_bytes(pickle.dumps(stack(), protocol))
    assert (read_exam(tmp_path / "a.pck")[0].numpy() == stack()).all()


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "a.pck").write_bytes(pickle.dumps(Trap()))
    np.save(tmp_path / "a.npy", np.array([Trap()]), allow_pickle=True)
    assert "mkdir" in refusal(read_exam, tmp_path / "a.pck")
    assert refusal(read_exam, tmp_path / "a.npy")
    assert not (tmp_path / "sprung").exists()


def test_a_zip_writes_nothing_outside_its_scratch_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in (f"../../..{tmp_path}/escaped", f"{tmp_path}/absolute"):
            archive.writestr(name, "text")
    assert refusal(read_exam, tmp_path / "a.zip")
    assert [path.name for path in tmp_path.iterdir()] == ["a.zip"]


def test_limits_are_checked_from_headers(tmp_path, monkeypatch):
    header = nibabel.Nifti1Image(stack(), np.eye(4)).header
    header.set_data_shape((4000, 4000, 4000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    assert "past the limit" in refusal(read_exam, tmp_path / "a.nii")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(5000))
    monkeypatch.setattr(walk, "MAX_UNPACKED_BYTES", 4000)
    monkeypatch.setattr(walk, "MAX_FILES", 4)
    assert "unpacks to more" in refusal(read_exam, tmp_path / "a.zip")
    assert "more than 4 files" in refusal(read_exam, write_series(tmp_path / "many"))


def test_exams_are_found_however_they_are_filed(tmp_path):
    for study, folders in (
        ("1.1", ["ann/knee/s1", "ann/knee/s2"]),
        ("1.2", ["ann/later"]),
        ("1.3", ["flat"]),
        ("1.4", ["flat"]),
    ):
        for number, folder in enumerate(folders):
            write_series(tmp_path / folder, StudyInstanceUID=study, SeriesNumber=number)
    np.save(tmp_path / "array.npy", stack())
    (tmp_path / "pictures").mkdir()
    for i in range(2):
        Image.fromarray(stack()[i]).save(tmp_path / f"pictures/{i}.png")
    names = ["ann/knee", "ann/later", "array.npy", "flat (1.3)", "flat (1.4)", "pictures"]
    assert [exam.name for exam in find_exams(tmp_path)] == names
    assert [exam.name for exam in find_exams(tmp_path / "ann/knee")] == ["knee"]


@pytest.mark.parametrize(
    "names", [["IM-1-1", "IM-1-2", "IM-2-1", "IM-2-2"], ["z1.25", "z1.5", "z2.0"], ["a1_f1", "a2_f2", "a7_f7"]]
)
def test_slice_names_that_give_no_one_order_are_refused(tmp_path, names):
    for name, image in zip(names, stack(), strict=False):
        Image.fromarray(image).save(tmp_path / f"{name}.png")
    assert "one order" in refusal(read_exam, tmp_path)


@pytest.mark.parametrize("shape", [(64, 64, 12), (320, 300, 30), (256, 256, 100)])
def test_an_array_with_its_slices_last_is_refused(tmp_path, shape):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).integers(0, 9, shape, dtype=np.uint8))
    assert "moveaxis" in refusal(read_exam, tmp_path / "a.npy")


def test_unread_formats_are_listed_and_masks_are_not(tmp_path):
    for name in ("a.npy", "a_seg.npy", "b.mha", "c.tar.gz", "d.tif", "notes.txt"):
        (tmp_path / name).write_bytes(b"content")
    assert [exam.name for exam in find_exams(tmp_path)] == ["a.npy", "b.mha", "c.tar.gz", "d.tif"]


@pytest.mark.parametrize("mask", ["sag_seg.npy", "masks/lesion.npy"])
def test_a_mask_in_an_exams_folder_is_never_the_image(tmp_path, mask):
    (tmp_path / "masks").mkdir()
    np.save(tmp_path / "image.npy", stack())
    np.save(tmp_path / mask, stack() % 2)
    (series,) = read_study(tmp_path, "sagittal", rules=SeriesRules())
    assert (read_exam(tmp_path, "sagittal")[0].numpy() == stack()).all() and (series[0].numpy() == stack()).all()
    assert "no series is called 't2'" in refusal(read_exam, tmp_path, series="t2")


@pytest.mark.parametrize("levels", [2, 12])
def test_a_mask_of_any_name_is_no_series_of_a_study(tmp_path, levels):
    np.save(tmp_path / "image.npy", stack())
    np.save(tmp_path / "Untitled.npy", stack() % levels * 20)
    (series,) = read_study(tmp_path, "sagittal", rules=SeriesRules())
    assert (series[0].numpy() == stack()).all()
    assert series.meta["exam"].left_out == ["series Untitled was left out: it has as few grey values as a mask"]


def test_a_side_has_one_spelling(tmp_path):
    np.save(path := tmp_path / "a.npy", stack())
    assert read_exam(path, side="Left").meta["exam"].identity.side == "left"
    assert "not left or right" in refusal(read_exam, path, side="L")
