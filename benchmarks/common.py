"""Generated exams at the papers' sizes, clocks, and printing."""

import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import zoom

from mskmri.files import shipped, write_csv
from mskmri.io.dicom.writer import write_series
from mskmri.io.geometry import DISPLAY

BUNDLES = {"knee": shipped("bundles") / "knee_acl_tslice", "shoulder": shipped("bundles") / "shoulder_rct_pavit"}
SHAPES = {"knee": (30, 256, 256), "shoulder": (16, 512, 512)}  # as the papers' datasets store an exam


def silence():
    logging.getLogger("mskmri").addFilter(lambda _: False)


def real_data(name):
    if "MSKMRI_TEST_DATA" not in os.environ:
        sys.exit(f"Skipped: MSKMRI_TEST_DATA does not name the folder that holds {name}.")
    return Path(os.environ["MSKMRI_TEST_DATA"], name).resolve()


def texture(shape, seed):
    """Smooth shapes under noise, which compress and decode about as MR images do."""
    random = np.random.default_rng(seed)
    coarse = zoom(random.random((16, 16), dtype=np.float32), (shape[1] / 16, shape[2] / 16), order=1)
    slices = np.stack([np.roll(coarse, 5 * i, axis=0) for i in range(shape[0])])
    return (slices * 200).astype(np.uint8) + random.integers(0, 24, shape, dtype=np.uint8)


def write_png_exams(folder, shape, splits):
    """Folders of slice images, with two classes in turn."""
    rows = []
    for i, split in enumerate(splits):
        (folder / f"{i:04d}").mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(texture(shape, i)):
            Image.fromarray(image).save(folder / f"{i:04d}/{number:02d}.png", compress_level=1)
        rows.append({"image": f"{i:04d}", "label": i % 2, "split": split})
    write_csv(folder / "labels.csv", list(rows[0]), rows)
    return folder


def write_study(folder, shape, seed, series=5, **tags):
    """A right knee's DICOM study, whose first series is the one that the knee bundle reads."""
    names = ["sagittal PD FS", "coronal PD FS", "axial T2 FS", "sagittal T1", "coronal T1"][:series]
    tags = {
        "StudyInstanceUID": f"2.25.{seed + 1}",
        "PatientID": f"p{seed}",
        "BodyPartExamined": "KNEE",
        "Laterality": "R",
    } | tags
    for number, name in enumerate(names, 1):
        affine = np.eye(4)
        affine[:3, :3] = DISPLAY[name.split()[0]][::-1].T * [150 / shape[2], 150 / shape[1], 3.5]
        voxels = texture(shape, 10 * seed + number).T.astype(np.uint16)
        write_series(folder / str(number), voxels, affine, SeriesNumber=number, SeriesDescription=name, **tags)
    return folder


def fastest(*actions, repeats=3):
    """Each action's best time. They take turns, so that a busy moment slows all alike."""
    times = [[] for _ in actions]
    for _ in range(repeats):
        for action, own in zip(actions, times, strict=True):
            began = time.perf_counter()
            action()
            own.append(time.perf_counter() - began)
    return [min(own) for own in times]


# A child's peak starts at its parent's size, so a small go-between starts it and reports.
_MEASURED = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_maxrss / 1e6)
sys.exit(bool(status))
"""


def command(*words):
    """Seconds and peak resident gigabytes of `python WORDS`."""
    began = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", _MEASURED, sys.executable, "-W", "ignore", *map(str, words)])
    return time.perf_counter() - began, float(peak)


def workflow(bundle, name, *overlays, **overrides):
    """Through the real command."""
    files = [str(bundle / f"configs/{name}.json"), *(str(shipped("configs") / f"{o}.json") for o in overlays)]
    flags = [word for key, value in overrides.items() for word in (f"--{key}", value)]
    return command("-m", "monai.bundle", "run", "--config_file", files if overlays else files[0], *flags)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def verdict(value, target, digits=2, unit=""):
    return f"{value:.{digits}f}{unit} (target {target:g}{unit}{'' if value >= target else ', missed'})"
