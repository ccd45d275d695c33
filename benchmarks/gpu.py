"""The CUDA tests, then an epoch of ours and of the best peer on generated exams. Nothing is downloaded."""

import argparse
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch

from benchmarks import peers, plain
from benchmarks.common import SHAPES, header, row, silence, verdict, write_png_exams, write_study
from benchmarks.speed import train
from mskmri.files import write_csv

PAPERS_EPOCH = {"knee": (1010, 10), "shoulder": (1959, 15)}  # exams, and the seconds aimed at on an H100


def ours(joint, overlays, data, arguments, **options):
    """The seconds of the second epoch, and the peak gigabytes."""
    on_gpu = arguments.device != "cpu"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    options |= {"pretrained": False, "epochs": 2, "device": arguments.device, "compile": arguments.compile}
    options |= {"image_size": arguments.image_size} if arguments.image_size else {}
    seconds = train(joint, overlays, data, data.parent, **options).description.training.history[-1]["seconds"]
    return seconds, f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if on_gpu else ""


def bundle_row(joint, folder, arguments):
    data = write_png_exams(folder / "data", SHAPES[joint], ["train"] * arguments.exams + ["val"] * 2)
    network = plain.NETWORKS[joint](
        2, pretrained=False, **({"size": arguments.image_size} if arguments.image_size else {})
    )
    exams = [
        peers.in_memory(plain.Exams(data / "labels.csv", split, network), arguments.device)
        for split in ("train", "val")
    ]
    epochs = peers.epochs(network, *exams, arguments.device, compile=arguments.device != "cpu", fused=True)
    (theirs, _) = next(islice(epochs, 1, None))
    del network, exams, epochs
    (seconds, memory), (count, aim) = ours(joint, [], data, arguments, classes="a,b"), PAPERS_EPOCH[joint]
    paces = (f"{arguments.exams / own:.1f}" for own in (theirs, seconds))
    row(
        joint,
        *paces,
        verdict(theirs / seconds, 2, 1, "x"),
        f"{seconds * count / arguments.exams:.0f} (aim {aim})",
        memory,
    )


def study_row(folder, arguments):
    """Five series of 30 slices and twelve findings, with `convnext`."""
    count, findings, rows = max(2, arguments.exams // 4), [f"finding {number}" for number in range(12)], []
    for i, split in enumerate(["train"] * count + ["val"] * 2):
        write_study(folder / f"data/{i}", SHAPES["knee"], seed=i)
        rows.append({"image": i, "split": split} | dict.fromkeys(findings, i % 2))
    write_csv(folder / "data/labels.csv", list(rows[0]), rows)
    seconds, memory = ours("knee", ["convnext", "whole_study"], folder / "data", arguments, findings=",".join(findings))
    row("whole study", "", f"{count / seconds:.1f}", "", "", memory)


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
        "Job", "Peer (exams/s)", "Ours (exams/s)", "Ratio", "The paper's epoch at that pace (s)", "Peak GPU memory (GB)"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for joint in PAPERS_EPOCH:
            bundle_row(joint, Path(scratch, joint), arguments)
        study_row(Path(scratch, "study"), arguments)
    sys.exit(failed)


if __name__ == "__main__":
    main()
