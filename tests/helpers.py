"""Builders that the tests share. The DICOM writer here is independent of the package's."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pydicom import Dataset
from pydicom.uid import MRImageStorage, generate_uid
from scipy.spatial.transform import Rotation

from mskmri.config.workflows import run_workflow
from mskmri.errors import user_error_behind

ROOT = Path(__file__).parents[1]
KNEE, SHOULDER, OVERLAYS = ROOT / "bundles/knee_acl_tslice", ROOT / "bundles/shoulder_rct_pavit", ROOT / "configs"
TINY = {
    KNEE: {"backbone": "test_resnet", "learning_rate": 1e-3},
    SHOULDER: {"backbone": "test_vit", "learning_rate": 2e-3, "batch_size": 2},
}
# In LPS, as a scanner stores them: the directions of a row and of a column.
ORIENTATION = {
    "sagittal": ([0, 1, 0], [0, 0, -1]),
    "coronal": ([1, 0, 0], [0, 0, -1]),
    "axial": ([1, 0, 0], [0, 1, 0]),
}


def shared_data(name):
    if not os.environ.get("MSKMRI_TEST_DATA"):
        pytest.skip("MSKMRI_TEST_DATA does not name a folder of real test data")
    return Path(os.environ["MSKMRI_TEST_DATA"], name)


def train(bundle, data, output, *overlays, **overrides):
    settings = (
        {"image_size": 32, "epochs": 1, "pretrained": False, "accept": "unproven"} | TINY.get(bundle, {}) | overrides
    )
    settings = {key: value for key, value in settings.items() if value is not None}
    run_workflow(
        bundle, "train", [OVERLAYS / f"{o}.json" for o in overlays], dataset_dir=data, output_dir=output, **settings
    )
    return output or bundle


def infer(bundle, data, output, workflow="inference", **overrides):
    """Most tests score pictures that their tiny model has never seen. Those of the guard give `accept=""`."""
    run_workflow(bundle, workflow, dataset_dir=data, output_dir=output, **{"accept": "all"} | overrides)
    return read_rows(output / "predictions.csv")


def evaluate(bundle, data, output, **overrides):
    return infer(bundle, data, output, "evaluate", **{"report": False} | overrides)


def refusal(action, *args, **kwargs):
    """The message that the user would see."""
    with pytest.raises(Exception) as caught:
        action(*args, **kwargs)
    if (cause := user_error_behind(caught.value)) is None:
        raise caught.value
    return str(cause)


def shell(*words, **options):
    options = {"capture_output": True, "text": True, "timeout": 600} | options
    return subprocess.run([sys.executable, *map(str, words)], **options)


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def probabilities(rows):
    return np.array([[float(value) for key, value in row.items() if key.startswith("p_")] for row in rows])


def stack(seed=0, shape=(5, 24, 20)):
    """An asymmetric (slice, row, column) array."""
    ramp = np.tensordot([37, 11, 3], np.indices(shape), 1)
    return (ramp + np.random.default_rng(seed).integers(0, 400, shape)).astype(np.uint16)


def write_arrays(folder, labels, splits=None, seed=0, patients=None):
    """A dataset of `.npy` exams, in which a higher class has a larger bright square."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for i, label in enumerate(labels):
        array = np.random.default_rng([seed, i]).integers(0, 90, (3 + i % 3, 32, 32), dtype=np.uint8)
        array[:, :2] = 255
        array[1, 8 : 8 + 7 * label, 10 : 10 + 7 * label] = 230
        np.save(folder / f"{i:04d}.npy", array)
        row = {"image": f"{i:04d}.npy", "label": label, "patient_id": patients[i] if patients else f"p{seed}-{i}"}
        rows.append(row | ({"split": splits[i]} if splits else {}))
    write_rows(folder / "labels.csv", rows)
    return folder


def make_series(pixels, plane="sagittal", *, spacing=(0.5, 0.5, 4.0), turn=(0, 0, 0), origin=(0, 0, 0), **tags):
    """Classic datasets for `pixels` (slice, row, column), and their RAS affine in that index order.

    `spacing` is between rows, columns and slices, and `turn` a rotation vector in degrees.
    """
    across, down = Rotation.from_rotvec(turn, degrees=True).apply(np.array(ORIENTATION[plane], dtype=float))
    normal = np.cross(across, down)
    tags = {"SOPClassUID": MRImageStorage, "Modality": "MR", "StudyInstanceUID": "1.2.3", "SeriesNumber": 1} | tags
    tags = {"SeriesInstanceUID": generate_uid(), "ImageType": ["ORIGINAL", "PRIMARY", "M"]} | tags
    datasets = []
    for i, image in enumerate(pixels):
        dataset = Dataset()
        dataset.update(tags)
        dataset.set_pixel_data(np.ascontiguousarray(image), "MONOCHROME2", 16)
        dataset.InstanceNumber, dataset.PixelSpacing = i + 1, [f"{value:.6f}" for value in spacing[:2]]
        dataset.ImageOrientationPatient = [f"{value:.8f}" for value in (*across, *down)]
        dataset.ImagePositionPatient = [f"{value:.6f}" for value in origin + i * spacing[2] * normal]
        datasets.append(dataset)
    lps = np.eye(4)
    lps[:3] = np.column_stack([normal * spacing[2], down * spacing[0], across * spacing[1], origin])
    return datasets, np.diag([-1, -1, 1, 1]) @ lps


def save_series(folder, datasets, pattern="{uid}.dcm"):
    folder.mkdir(parents=True, exist_ok=True)
    for i, dataset in enumerate(datasets):
        dataset.save_as(folder / pattern.format(uid=dataset.SOPInstanceUID, i=i), enforce_file_format=True)
    return folder


def write_series(folder, pixels=None, plane="sagittal", **options):
    return save_series(folder, make_series(stack() if pixels is None else pixels, plane, **options)[0])


def oblique_study(folder, plane, **tags):
    """One oblique exam with non-square pixels, beside a localiser."""
    tags = {"StudyInstanceUID": generate_uid(), "PatientID": "case-7", "PatientName": "Test^Person"} | tags
    pixels = stack(3, (6, 40, 28))
    pixels[2:4, 10:20, 8:15] += 900
    geometry = {"spacing": (0.6, 0.9, 3.5), "turn": (9, -7, 14), "origin": (-70, 12, 30)}
    write_series(folder, pixels, plane, SeriesNumber=4, SeriesDescription=f"{plane[:3]} PD FS", **geometry, **tags)
    return write_series(folder, stack(4, (2, 16, 16)), "axial", SeriesDescription="Localizer", **tags)


def picture(viewer):
    """What a viewer in a browser shows, once it has drawn."""
    viewer.page.wait_for_timeout(150)
    return viewer.locator("canvas").evaluate("canvas => canvas.toDataURL()")
