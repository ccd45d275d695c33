"""What users call, from file to probability, at the papers' full sizes: seconds and peak memory of each command."""

import importlib.util
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import requests
from pydicom.uid import generate_uid

from benchmarks.common import BUNDLES, SHAPES, command, fastest, header, row, texture, workflow
from mskmri.datasets.phantoms import MAIN_PLANE
from mskmri.files import write_csv
from mskmri.io.dicom.writer import write_series
from mskmri.io.geometry import DISPLAY

MANY = 40
LONGEST = {"knee": 61, "shoulder": 16}
# The seconds between having imported MONAI and being ready for the first exam, less reading the weights.
START_UP = """
import monai.bundle, sys, time, torch
began = time.perf_counter()
file = sys.argv[1] + "/configs/inference.json"
workflow = monai.bundle.create_workflow(config_file=file, workflow_type="infer", accept="all")
workflow.parser.get_parsed_content("predictor")
ready = time.perf_counter()
torch.load(sys.argv[1] + "/models/model.pt")
print(f"{2 * ready - began - time.perf_counter():.2f}")
"""


def write_exams(folder, joint):
    affine = np.eye(4)
    affine[:3, :3] = DISPLAY[MAIN_PLANE[joint]][::-1].T * [0.4, 0.4, 3.5]
    voxels = texture(SHAPES[joint], 0).T.astype(np.uint16)
    write_series(folder / "study", voxels, affine, StudyInstanceUID=generate_uid())
    nibabel.save(nibabel.Nifti1Image(voxels, affine), folder / "exam.nii.gz")
    rows = [{"image": name} for name in ("study", "exam.nii.gz")] * (MANY // 2)
    write_csv(folder / "many.csv", ["image"], rows)
    (folder / "data").mkdir()
    rows = [{"image": f"{i}.npy", "label": i % 2, "split": ("train", "val", "test")[i // 2]} for i in range(6)]
    for i in range(6):
        np.save(folder / f"data/{i}.npy", texture((LONGEST[joint], *SHAPES[joint][1:]), i))
    write_csv(folder / "data/labels.csv", list(rows[0]), rows)


def label_request(bundle, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [sys.executable, "-m", "mskmri", "label", bundle, "--studies", folder / "served", "--port", str(port)]
    words += ["--accept", "all"]
    (folder / "served").mkdir()
    (folder / "served/study").symlink_to(folder / "study")
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "http://" in line)
            url = f"http://127.0.0.1:{port}/infer/{bundle.name}?image=study"
            return fastest(lambda: requests.post(url, timeout=300).raise_for_status(), repeats=2)[0]
        finally:
            server.kill()


def measure(joint, folder):
    write_exams(folder, joint)
    bundle, out = folder / "bundle", folder / "out"

    def show(name, result):
        row(f"{joint}: {name}", f"{result[0]:.1f}", f"{result[1]:.2f}")

    options = {"dataset_dir": folder / "data", "classes": "a,b", "cache_dir": folder / "cache"}
    scoring = {"output_dir": out, "accept": "all"}
    show(
        f"one epoch, 4 exams of {LONGEST[joint]} slices",
        workflow(BUNDLES[joint], "train", output_dir=bundle, epochs=1, **options),
    )
    show(
        "evaluation with its report, 2 such exams",
        workflow(bundle, "evaluate", dataset_dir=folder / "data", **scoring),
    )
    show("inference, 1 DICOM exam", workflow(bundle, "inference", dataset_dir=folder / "study", **scoring))
    show("inference, 1 NIfTI exam", workflow(bundle, "inference", dataset_dir=folder / "exam.nii.gz", **scoring))
    show(
        f"inference, {MANY} exams, half of each",
        workflow(bundle, "inference", labels=folder / "many.csv", **scoring),
    )
    show(
        "the same DICOM exam, with heatmaps",
        workflow(bundle, "inference", dataset_dir=folder / "study", explain="true", **scoring),
    )
    show("export", command("-m", "mskmri", "export", bundle))
    if importlib.util.find_spec("holoscan"):
        show(
            "Deploy, 1 study",
            command("-m", "mskmri", "deploy", "-m", bundle, "-i", folder / "study", "-o", out, "--accept", "all"),
        )
    if importlib.util.find_spec("monailabel"):
        row(f"{joint}: Label, 1 request", f"{label_request(bundle, folder):.1f}", "")
    own = subprocess.check_output([sys.executable, "-W", "ignore", "-c", START_UP, bundle], text=True)
    row(f"{joint}: start-up beyond MONAI and the weights", own.strip(), "")


def main():
    header("Command", "Seconds", "Peak memory (GB)")
    row("mskmri --help", f"{command('-m', 'mskmri', '--help')[0]:.2f}", "")
    row("import monai", *(f"{value:.2f}" for value in command("-c", "import monai")))
    for joint in sys.argv[1:] or BUNDLES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(joint, Path(scratch))


if __name__ == "__main__":
    main()
