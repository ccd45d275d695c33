"""The CUDA tests, then an epoch of ours and of the plain recipe on generated exams. Nothing is downloaded."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import plain
from benchmarks.common import BUNDLES, SHAPES, header, row, silence, verdict, write_png_exams
from mskmri.config.workflows import run_workflow
from mskmri.model.trained import Model

PAPERS_EPOCH = {"knee": (1010, 10), "shoulder": (1959, 15)}  # exams, and the seconds aimed at on an H100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exams", type=int, default=192, help="in the timed epoch")
    parser.add_argument("--device", default="cuda", help="cpu tries the script out")
    parser.add_argument("--image_size", type=int, help="in place of the papers' sizes")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    on_gpu = arguments.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/training/test_cuda.py"]).returncode

    silence()
    print(torch.cuda.get_device_name() if on_gpu else "CPU", f"with torch {torch.__version__}")
    header(
        "Bundle",
        "Plain (exams/s)",
        "Ours (exams/s)",
        "Ratio",
        "The paper's epoch at that pace (s)",
        "Peak GPU memory (GB)",
    )
    size = {"size": arguments.image_size} if arguments.image_size else {}
    for joint, bundle in BUNDLES.items():
        with tempfile.TemporaryDirectory() as scratch:
            data = write_png_exams(Path(scratch, "data"), SHAPES[joint], ["train"] * arguments.exams + ["val"] * 2)
            network = plain.NETWORKS[joint](2, pretrained=False, **size)
            *_, (theirs, _) = plain.train(network, data / "labels.csv", 2, arguments.device)
            options = {"dataset_dir": data, "classes": "a,b", "cache_dir": Path(scratch), "image_size": network.size}
            options |= {"pretrained": False, "epochs": 2, "device": arguments.device, "compile": arguments.compile}
            del network
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            run_workflow(bundle, "train", output_dir=Path(scratch, "out"), **options)
            ours = Model.in_bundle(Path(scratch, "out")).description.training.history[-1]["seconds"]
        exams, aim = PAPERS_EPOCH[joint]
        paces = (f"{arguments.exams / seconds:.1f}" for seconds in (theirs, ours))
        memory = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if on_gpu else ""
        row(
            joint,
            *paces,
            verdict(theirs / ours, 3, 1, "x"),
            f"{ours * exams / arguments.exams:.0f} (aim {aim})",
            memory,
        )
    sys.exit(failed)


if __name__ == "__main__":
    main()
