import bz2
import gzip
import io
import os
import struct
import subprocess
import tracemalloc
import zlib

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from mskmri import UserError, read_exam
from mskmri.io.discovery import find_exams
from mskmri.io.volume_files import nifti_image
from tests.apps.conftest import program
from tests.helpers import make_series, refusal, save_series, stack, write_series

AFFINE = make_series(stack())[1]
LPS = {"space": "left-posterior-superior", "space directions": np.diag([4.0, 0.5, 0.5])}


def write_packed(folder, name):
    if name.endswith(".nii.gz"):
        nibabel.save(nibabel.Nifti1Image(stack(), AFFINE), folder / name)
    else:
        nrrd.write(str(folder / name), stack(), LPS | {"encoding": name.partition(".")[0]})
    return folder / name


@given(st.sampled_from(["a.nii.gz", "gzip.nrrd", "bzip2.nrrd"]), st.floats(0.2, 0.999), st.integers(1, 255))
def test_a_flipped_byte_in_a_packed_file_never_changes_the_pixels(tmp_path_factory, name, place, mask):
    content = bytearray((path := write_packed(tmp_path_factory.mktemp("flipped"), name)).read_bytes())
    content[int(place * len(content))] ^= mask
    path.write_bytes(content)
    try:
        assert np.array_equal(read_exam(path)[0].numpy(), stack())
    except UserError as error:
        assert name in str(error)


@given(st.sampled_from(["exam.nii", "exam.npy"]), st.sampled_from([0.1, 0.25, 0.5, 0.63, 0.92]))
def test_a_file_whose_end_is_zeros_is_incomplete(tmp_path_factory, name, share):
    path, pixels = tmp_path_factory.mktemp("zeros") / name, stack(0, (20, 32, 32))
    if name.endswith(".npy"):
        np.save(path, pixels)
    else:
        nibabel.save(nibabel.Nifti1Image(pixels.T, AFFINE), path)
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))].ljust(len(content), b"\0"))
    assert [objection.cause for objection in read_exam(path).meta["exam"].objections] == ["incomplete"]


@pytest.mark.parametrize(
    ("blank", "causes"), [([4], ["incomplete"]), (range(4, 10), ["incomplete"]), ([0, 7, 8, 9], [])]
)
def test_blank_slices_are_told_from_padding(tmp_path, blank, causes):
    pixels = stack(0, (10, 24, 20))
    pixels[blank] = 0
    assert [
        objection.cause for objection in read_exam(write_series(tmp_path, pixels)).meta["exam"].objections
    ] == causes


def test_a_damaged_png_is_refused(tmp_path):
    for i, image in enumerate(stack()):
        Image.fromarray(image).save(tmp_path / f"{i}.png", compress_level=0)
    content = (tmp_path / "2.png").read_bytes()
    (tmp_path / "2.png").write_bytes(content[:300] + bytes(8) + content[308:])
    assert "2.png" in refusal(read_exam, tmp_path)


def deflated(dataset, extra):
    """The file, with `extra` megabytes of zeros in an element after its pixels."""
    dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(whole := io.BytesIO(), enforce_file_format=True)
    start = 144 + struct.unpack_from("<I", whole.getvalue(), 140)[0]
    body, packer = zlib.decompress(whole.getvalue()[start:], -15), zlib.compressobj(wbits=-15)
    body += struct.pack("<HH2s2xI", 0xFFFC, 0xFFFC, b"OB", extra * 2**20)
    parts = [packer.compress(part) for part in (body, *[bytes(2**20)] * extra)]
    return whole.getvalue()[:start] + b"".join(parts) + packer.flush()


def write_bomb(folder, kind):
    zeros = gzip.compress(bytes(2**20)) * 300
    header = b"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 4 8 8\nencoding: %s\n\n"
    huge = nibabel.Nifti1Image(np.zeros((1, 1, 1)), AFFINE).header
    huge.set_data_shape((1024, 1024, 400))
    name, content = {
        "gzip": lambda: ("a.nrrd", header % b"gzip" + zeros),
        "bzip2": lambda: ("a.nrrd", header % b"bzip2" + bz2.compress(bytes(2**20)) * 300),
        "nifti": lambda: ("a.nii.gz", write_packed(folder, "a.nii.gz").read_bytes() + zeros),
        "promise": lambda: ("a.nii.gz", gzip.compress(huge.binaryblock + bytes(999))),
        "pickle": lambda: ("a.pck", b"\x80\x02K\x01r\xff\xff\xff\x0f."),
        "dicom": lambda: ("a.dcm", deflated(make_series(stack())[0][0], 300)),
    }[kind]()
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize("kind", ["gzip", "bzip2", "nifti", "promise", "pickle", "dicom"])
def test_a_small_file_takes_little_memory(tmp_path, kind):
    path = write_bomb(tmp_path, kind)
    tracemalloc.start()
    try:
        assert refusal(read_exam, path) and len(find_exams(tmp_path)) == 1
        assert tracemalloc.get_traced_memory()[1] < 120e6
    finally:
        tracemalloc.stop()


def test_deflated_dicom_is_read(tmp_path):
    for i, dataset in enumerate(make_series(stack())[0]):
        (tmp_path / f"{i}.dcm").write_bytes(deflated(dataset, 0))
    assert np.array_equal(read_exam(tmp_path)[0].numpy().T, stack())


@pytest.mark.parametrize("syntax", [None, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_pixels_that_are_larger_than_their_header_says(tmp_path, syntax):
    datasets, _ = make_series(stack(0, (3, 40, 36)))
    for dataset in datasets:
        if syntax:
            dataset.compress(syntax)
        dataset.Columns = 35
    assert "do not fit the 40 rows and 35 columns" in refusal(read_exam, save_series(tmp_path, datasets))


def test_a_detached_header_reads_only_a_file_beside_it(tmp_path):
    nrrd.write(str(tmp_path / "a.nhdr"), stack(), dict(LPS))
    assert np.array_equal(read_exam(tmp_path / "a.nhdr")[0].numpy(), stack())
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/a.nhdr").write_text((tmp_path / "a.nhdr").read_text().replace("file: ", "file: ../"))
    assert "must lie beside it" in refusal(read_exam, tmp_path / "inner/a.nhdr")


def test_twelve_bit_jpeg_is_refused_as_such(tmp_path):
    for path in write_series(tmp_path).iterdir():
        (dataset := pydicom.dcmread(path)).update({"BitsStored": 12, "HighBit": 11})
        dataset.save_as(path)
        subprocess.run([program("dcmcjpeg"), "+ee", path, path], check=True)
    assert "12-bit JPEG" in refusal(read_exam, tmp_path, "sagittal")


@pytest.mark.parametrize("affine", [np.eye(4), np.diag([-1.0, -1, 1, 1]), None])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_a_file_without_orientation_is_read_as_an_array_and_objected_to(tmp_path, affine, order):
    nibabel.save(nibabel.Nifti1Image(stack().transpose(order), affine), tmp_path / "a.nii")
    exam = read_exam(tmp_path / "a.nii", "sagittal")
    assert np.array_equal(exam[0].numpy(), stack()) and exam.meta["exam"].objections[0].cause == "no_orientation"


def test_itk_opens_our_nifti_of_rounded_positions(tmp_path):
    itk = pytest.importorskip("SimpleITK")
    datasets, _ = make_series(stack(), turn=(9, -7, 14), origin=(3.33, 1.27, 8.88))
    for dataset in datasets:
        dataset.ImagePositionPatient = [f"{float(value):.1f}" for value in dataset.ImagePositionPatient]
    exam = read_exam(save_series(tmp_path / "dicom", datasets))
    nibabel.save(nifti_image(exam[0].numpy(), exam.affine.numpy()), tmp_path / "a.nii.gz")
    last = itk.ReadImage(tmp_path / "a.nii.gz").TransformIndexToPhysicalPoint((0, 0, 4))
    np.testing.assert_allclose(last, datasets[4].ImagePositionPatient, atol=0.15)


def outcomes(folder):
    """Each exam's name, and whether it can be read."""
    found = {}
    for exam in find_exams(folder):
        try:
            found[exam.name] = read_exam(exam.path, "sagittal", files=exam.files).shape[-1] == 5 or "short"
        except UserError:
            found[exam.name] = False
    return found


@pytest.mark.parametrize("kept", [0, 140, 420, -50])
@pytest.mark.parametrize("victim", [5, 7, 9])
def test_a_broken_file_in_a_flat_folder_stops_its_own_study_alone(tmp_path, victim, kept):
    datasets = [d for study in range(3) for d in make_series(stack(study), StudyInstanceUID=f"1.2.{study}")[0]]
    path = save_series(tmp_path / "flat", datasets, "IM{i:04d}") / f"IM{victim:04d}"
    path.write_bytes(path.read_bytes()[:kept])
    assert outcomes(tmp_path) == {"flat (1.2.0)": True, "flat (1.2.1)": False, "flat (1.2.2)": True}


def test_a_broken_file_spoils_only_its_own_series(tmp_path):
    datasets = make_series(stack())[0] + make_series(stack(), "axial", SeriesNumber=2)[0]
    (save_series(tmp_path, datasets, "{i}.dcm") / "9.dcm").write_bytes(b"")
    assert read_exam(tmp_path, "sagittal").shape[-1] == 5 and "9.dcm" in refusal(read_exam, tmp_path, "axial")


def test_strays_pipes_and_links_stop_nothing(tmp_path):
    for study in range(2):
        write_series(tmp_path / "flat", stack(study), StudyInstanceUID=f"1.2.{study}")
        write_series(tmp_path / f"own{study}", stack(study), StudyInstanceUID=f"1.3.{study}")
        (tmp_path / f"own{study}/other").symlink_to(f"../own{1 - study}")
    (tmp_path / "a_link").symlink_to("own0")
    (tmp_path / "flat/empty.dcm").touch()
    for folder in (tmp_path, tmp_path / "flat", tmp_path / "own0"):
        os.mkfifo(folder / "pipe1")
        (folder / "notes.txt").symlink_to("nowhere")  # unreadable, even for root
        (folder / "loop").symlink_to("loop")
    readable = dict.fromkeys(["flat (1.2.0)", "flat (1.2.1)", "own0", "own1"], True)
    assert outcomes(tmp_path) == readable | {"flat/empty.dcm": False}
    assert "pipe" in refusal(read_exam, tmp_path / "pipe1")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [(["PatientID"], "patient id"), (["StudyInstanceUID", "SeriesInstanceUID"], "anonymised one by one")],
)
def test_a_series_that_an_anonymiser_broke_up_is_one_refused_exam(tmp_path, changed, cause):
    datasets, _ = make_series(stack())
    for dataset in datasets[3 if changed == ["PatientID"] else 0 :]:
        dataset.update({key: uid.generate_uid() for key in changed})
    (exam,) = find_exams(save_series(tmp_path / "study", datasets).parent)
    assert cause in refusal(read_exam, exam.path, files=exam.files)
