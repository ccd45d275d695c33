import copy
import random
import zipfile

import gdcm
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid

from mskmri import SeriesRules, read_exam
from tests.helpers import make_series, refusal, save_series, shared_data, stack, write_series

VENDOR_SERIES = 10
PD_FS = {"RepetitionTime": 3000, "EchoTime": 30, "ScanOptions": "FS"}
T1 = {"RepetitionTime": 500, "EchoTime": 10}


def pixels_of(path, plane=None, **options):
    return read_exam(path, plane, **options)[0].numpy().T


def series_of(path, plane="sagittal", **options):
    return read_exam(path, plane, **options).meta["exam"].series


def test_vendor_series_equal_their_reference():
    references = sorted(shared_data("vendor-dicom").glob("*.nii*"))
    assert len(references) == VENDOR_SERIES
    for path in references:
        exam = read_exam(path.with_name(path.name.partition(".")[0]))
        ours = nibabel.as_closest_canonical(nibabel.Nifti1Image(exam[0].numpy(), exam.affine.numpy()))
        theirs = nibabel.as_closest_canonical(nibabel.load(path))
        np.testing.assert_allclose(ours.get_fdata(), theirs.get_fdata(), rtol=1e-6, err_msg=path.name)
        corners = np.array(list(np.ndindex(2, 2, 2))) * (np.array(ours.shape) - 1)
        places = [nibabel.affines.apply_affine(image.affine, corners) for image in (ours, theirs)]
        assert np.abs(places[0] - places[1]).max() < 0.05, path.name


def test_a_real_oblique_shoulder_is_coronal():
    folder = shared_data("vendor-dicom/hitachi_oblique_shoulder")
    assert read_exam(folder, "coronal", rules=SeriesRules("shoulder")).meta["exam"].slice_axis == 2


def test_affine_of_oblique_non_square_pixels(tmp_path):
    datasets, affine = make_series(stack(), spacing=(0.4, 0.8, 3), turn=(10, -5, 20), origin=(3, -40, 12))
    exam = read_exam(save_series(tmp_path, datasets))
    np.testing.assert_allclose(exam.affine[:, [2, 1, 0, 3]], affine, atol=1e-5)


@pytest.mark.parametrize("numbers", [[5, 4, 3, 2, 1], [1, 4, 2, 5, 3], [1] * 5, [None] * 5])
def test_slices_are_ordered_by_position(tmp_path, numbers):
    datasets, _ = make_series(stack())
    for i, (dataset, number) in enumerate(zip(datasets, numbers, strict=True)):
        dataset.InstanceNumber = number
        dataset.ImageOrientationPatient[0] = f"{i * 1e-6:.8f}"
    random.Random(0).shuffle(datasets)
    assert (pixels_of(save_series(tmp_path, datasets, "{i}")) == stack()).all()


def test_clutter_and_other_objects_are_ignored(tmp_path):
    save_series(tmp_path, make_series(stack())[0], "IM{i}")
    for name in ("DICOMDIR", "index.xml", ".DS_Store", "._IM0", "Thumbs.db", "README"):
        (tmp_path / name).write_bytes(b"clutter " * 40)
    report = Dataset()
    report.update({"SOPClassUID": uid.BasicTextSRStorage, "SOPInstanceUID": "1.2.9", "Modality": "SR"})
    report.save_as(tmp_path / "SR1", implicit_vr=True, enforce_file_format=True)
    assert (pixels_of(tmp_path, "sagittal") == stack()).all()


def test_enhanced_multi_frame(tmp_path):
    def group(**tags):
        item = Dataset()
        item.update(tags)
        return item

    frames, affine = make_series(stack(), turn=(0, 8, 3))
    order = [3, 0, 4, 1, 2]
    dataset = group(SOPClassUID=uid.EnhancedMRImageStorage, Modality="MR", SeriesInstanceUID="1.2.4")
    dataset.set_pixel_data(stack()[order], "MONOCHROME2", 16)
    dataset.SharedFunctionalGroupsSequence = [
        group(
            PixelMeasuresSequence=[group(PixelSpacing=frames[0].PixelSpacing)],
            PlaneOrientationSequence=[group(ImageOrientationPatient=frames[0].ImageOrientationPatient)],
            PixelValueTransformationSequence=[group(RescaleSlope=2, RescaleIntercept=1)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        group(PlanePositionSequence=[group(ImagePositionPatient=frames[i].ImagePositionPatient)]) for i in order
    ]
    exam = read_exam(save_series(tmp_path, [dataset]), "sagittal")
    assert (2 * stack() + 1 == exam[0].numpy().T).all()
    np.testing.assert_allclose(exam.affine[:, [2, 1, 0, 3]], affine, atol=1e-5)


@pytest.mark.parametrize(
    "syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless", "ImplicitVRLittleEndian"]
)
def test_codecs(tmp_path, syntax):
    pixels = stack(0, (3, 40, 36))
    for path in save_series(tmp_path, make_series(pixels)[0]).iterdir():
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(str(path))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFileName(str(path))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
        assert pydicom.dcmread(path).file_meta.TransferSyntaxUID != uid.ExplicitVRLittleEndian
    assert (pixels_of(tmp_path) == pixels).all()


def test_values_are_inverted_and_neither_wrapped_nor_truncated(tmp_path):
    pixels = stack()
    pixels[0, 0, 0] = 40_000
    datasets, _ = make_series(pixels)
    slopes = np.array([0.25, 0.5, 1.5, 1.75, 3.125])
    for dataset, slope in zip(datasets, slopes, strict=True):
        dataset.RescaleSlope, dataset.RescaleIntercept = slope, -0.5
    assert (pixels_of(save_series(tmp_path / "a", datasets)) == pixels * slopes[:, None, None] - 0.5).all()
    datasets, _ = make_series(pixels)
    for dataset in datasets:
        dataset.PhotometricInterpretation = "MONOCHROME1"
    assert (pixels_of(save_series(tmp_path / "b", datasets)) == 65_535 - pixels).all()


def test_echoes_are_kept_apart_and_copies_dropped(tmp_path):
    common = {"SeriesInstanceUID": "1.2.5", "RepetitionTime": 3000}
    first, _ = make_series(stack(1), EchoTime=20, **common)
    save_series(tmp_path, first + make_series(stack(2), EchoTime=90, **common)[0])
    save_series(tmp_path, first[:2], "copy{i}.dcm")
    assert (pixels_of(tmp_path, "sagittal") == stack(2)).all()
    assert (pixels_of(tmp_path, "sagittal", series="TE 20") == stack(1)).all()


def test_a_localiser_inside_a_series_is_left_out(tmp_path):
    datasets, _ = make_series(stack(), SeriesInstanceUID="1.2.5")
    save_series(tmp_path, datasets + make_series(stack(1)[:1], "axial", SeriesInstanceUID="1.2.5")[0])
    assert (pixels_of(tmp_path, "sagittal") == stack()).all()


def test_a_missing_slice_is_named(tmp_path):
    save_series(tmp_path, make_series(stack())[0], "{i}.dcm")
    (tmp_path / "2.dcm").unlink()
    assert "between 1.dcm and 3.dcm is 8.0 mm" in refusal(read_exam, tmp_path)


@pytest.mark.parametrize("kept", [0, 100, 300, -50])
@pytest.mark.parametrize("name", ["0.dcm", "2.dcm"])
def test_a_truncated_file_is_named(tmp_path, name, kept):
    path = save_series(tmp_path, make_series(stack())[0], "{i}.dcm") / name
    path.write_bytes(path.read_bytes()[:kept])
    assert name in refusal(read_exam, tmp_path, "sagittal")


def test_an_instance_without_position_is_named(tmp_path):
    datasets, _ = make_series(stack())
    del datasets[4].ImagePositionPatient
    assert "4.dcm has no position" in refusal(read_exam, save_series(tmp_path, datasets, "{i}.dcm"))


def test_a_time_series_is_refused(tmp_path):
    datasets = [d for seed in (0, 1) for d in make_series(stack(seed), SeriesInstanceUID="1.2.5")[0]]
    assert "4D" in refusal(read_exam, save_series(tmp_path, datasets))


@pytest.mark.parametrize("form", ["flat", "nested", "zip"])
def test_the_series_is_chosen_by_plane_and_contrast(tmp_path, form):
    study = tmp_path / "study"
    series = [
        ("Survey", "sagittal", {}),
        ("SAG T1", "sagittal", T1),
        ("SAG PD FS", "sagittal", PD_FS),
        ("COR PD FS", "coronal", PD_FS),
        ("MIP", "sagittal", PD_FS | {"ImageType": ["DERIVED", "SECONDARY", "MIP"]}),
    ]
    for number, (name, plane, tags) in enumerate(series, 1):
        folder = study if form == "flat" else study / f"S{number}"
        write_series(folder, stack(number), plane, SeriesNumber=number, SeriesDescription=name, **tags)
    if form == "zip":
        with zipfile.ZipFile(study := tmp_path / "study.zip", "w") as archive:
            for path in tmp_path.glob("study/*/*"):
                archive.write(path, path.relative_to(tmp_path))
    assert (series_of(study), series_of(study, "coronal")) == ("3: SAG PD FS", "4: COR PD FS")
    assert (pixels_of(study, "sagittal") == stack(3)).all()
    assert series_of(study, series=2) == series_of(study, series="sag t1") == "2: SAG T1"
    assert "no axial series" in (message := refusal(read_exam, study, "axial")) and "COR PD FS" in message


def test_another_modality_is_refused(tmp_path):
    assert "CT" in refusal(read_exam, write_series(tmp_path, Modality="CT"), "sagittal", rules=SeriesRules("knee"))


@pytest.mark.parametrize("side", ["L", "R"])
@pytest.mark.parametrize("angle", [20, 40, 54])
def test_the_side_tells_an_oblique_coronal_from_an_oblique_sagittal(tmp_path, side, angle):
    turn = (0, 0, angle if side == "R" else -angle)  # the lateral edge swings forwards
    for number, plane in enumerate(("coronal", "sagittal"), 1):
        write_series(tmp_path, stack(number), plane, turn=turn, SeriesNumber=number, Laterality=side)
    assert series_of(tmp_path, "coronal", rules=SeriesRules("shoulder")) == "1"


def test_oblique_series_of_an_unknown_side_are_refused(tmp_path):
    for number, plane in enumerate(("coronal", "sagittal"), 1):
        write_series(tmp_path, stack(number), plane, turn=(0, 0, 46), SeriesNumber=number)
    assert "neither the side nor a description" in refusal(
        read_exam, tmp_path, "coronal", rules=SeriesRules("shoulder")
    )


def test_only_the_chosen_series_is_decoded(tmp_path):
    write_series(tmp_path / "good")
    for path in write_series(tmp_path / "other", plane="axial", SeriesNumber=2).iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    assert (pixels_of(tmp_path, "sagittal") == stack()).all()


def test_a_huge_header_is_refused_before_decoding(tmp_path):
    datasets = copy.deepcopy(make_series(stack())[0])
    for dataset in datasets:
        dataset.Rows = dataset.Columns = 60_000
    assert "past the limit" in refusal(read_exam, save_series(tmp_path, datasets))


def test_a_study_of_both_sides_needs_a_choice(tmp_path):
    write_series(tmp_path, stack(1), SeriesNumber=1, Laterality="R", **PD_FS)
    write_series(tmp_path, stack(2), SeriesNumber=2, Laterality="L", **PD_FS | {"EchoTime": 80})
    assert "both the left and the right" in refusal(read_exam, tmp_path, "sagittal")
    assert series_of(tmp_path, series="2.0") == series_of(tmp_path, series="02") == "2"


@pytest.mark.parametrize(
    ("description", "contrast"),
    [
        ("PD SAG non fat sat", "pd"),
        ("SAG T2 no FS", "t2"),
        ("SAG T2FATSAT", "t2_fs"),
        ("SAG FSPD", "pd_fs"),
        ("pd_tse_fs_sag", "pd_fs"),
        ("T1W_TSE", "t1"),
    ],
)
def test_contrast_from_the_description(tmp_path, description, contrast):
    assert read_exam(write_series(tmp_path, SeriesDescription=description)).meta["exam"].contrast == contrast
