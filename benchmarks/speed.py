"""`make bench`: ours and the plain recipe in turn, at the papers' sizes, on the CPU. It needs Linux."""

import ctypes
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.nn.functional as F

import mskmri
from benchmarks import plain
from benchmarks.common import BUNDLES, SHAPES, fastest, header, row, silence, verdict, write_png_exams
from mskmri.config.workflows import find_overlay, open_workflow, run_workflow
from mskmri.datasets.prepared import prepare
from mskmri.datasets.records import Record
from mskmri.model.trained import Model
from mskmri.reports.heatmaps import HeatmapWriter
from mskmri.tools.compare.runner import count_flops
from mskmri.tools.export.graphs import sample_inputs
from mskmri.tools.export.package import export_bundle

TARGETS = {
    "knee": {"inference": 2, "int8": 4, "load": 20, "epoch": 1.3},
    "shoulder": {"inference": 1.2, "int8": 2.3, "fast": 4, "load": 20, "epoch": 1.1},
}
TRAIN, VAL = 4, 2


def peak_flops():
    """The better of a large matrix product and a large convolution."""
    a, image = torch.rand(2048, 2048), torch.rand(8, 256, 32, 32).contiguous(memory_format=torch.channels_last)
    kernel = torch.rand(256, 256, 3, 3).contiguous(memory_format=torch.channels_last)
    product, convolution = fastest(lambda: a @ a, lambda: F.conv2d(image, kernel), repeats=10)
    return max(2 * 2048**3 / product, 2 * 8 * 30 * 30 * 256 * 256 * 9 / convolution)


def with_memory(action):
    """The result, and the gigabytes that the action added at its peak."""

    def status(key):
        return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e6

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    return action(), status("VmHWM") - before


def report(joint, name, theirs, ours, memory=(), share=None):
    ratio, memory = verdict(theirs / ours, TARGETS[joint][name], unit="x"), " and ".join(f"{gb:.1f}" for gb in memory)
    row(f"{joint}: {name}", f"{theirs:.3f}", f"{ours:.4f}", ratio, memory, f"{share:.0%}" if share else "")


def exam_flops(joint, model):
    return count_flops(model.network(), *sample_inputs(model, 1)) * SHAPES[joint][0]


def training(joint, folder, peak):
    data = write_png_exams(folder / "data", SHAPES[joint], ["train"] * TRAIN + ["val"] * VAL)
    options = {"dataset_dir": data, "classes": "a,b", "cache_dir": folder / "cache", "device": "cpu", "epochs": 1}
    reference = plain.NETWORKS[joint](2)
    (theirs, _), their_memory = with_memory(lambda: next(plain.train(reference, data / "labels.csv", 1)))
    _, memory = with_memory(lambda: run_workflow(BUNDLES[joint], "train", output_dir=folder / "bundle", **options))
    model = Model.in_bundle(folder / "bundle")
    ours = model.description.training.history[0]["seconds"]
    report(
        joint, "epoch", theirs, ours, (their_memory, memory), exam_flops(joint, model) * (3 * TRAIN + VAL) / ours / peak
    )

    cached = open_workflow(BUNDLES[joint], "train", pretrained=False, **options).train_dataset
    augment, slow = mskmri.RandSliceAugment(), plain.Exams(data / "labels.csv", "train", reference)
    report(joint, "load", *fastest(lambda: slow[1], lambda: augment(cached[1]["image"]), repeats=10))

    export_bundle(folder / "bundle", int8=True, dataset_dir=data, max_auc_loss=1)
    if "fast" in TARGETS[joint]:
        run_workflow(
            BUNDLES[joint], "train", [find_overlay("fast", BUNDLES[joint])], output_dir=folder / "fast", **options
        )


def served(path):
    model = mskmri.load(path, accept="all", device="cpu")
    return lambda record, explain=False: model.score(record, explain)[0].details


@torch.no_grad()
def inference(joint, folder, peak):
    model, record = Model.in_bundle(folder / "bundle"), Record("exam", folder / "data/0004")
    network, reference = model.network(), plain.NETWORKS[joint](2, pretrained=False).eval()
    reference.backbone.load_state_dict(network.encoder.backbone.state_dict())
    reference.head.load_state_dict(network.head.state_dict())
    exams = plain.Exams(folder / "data/labels.csv", "val", reference)
    ours = {"inference": served(folder / "bundle"), "int8": served(folder / "bundle/models/model.int8.onnx")}
    if "fast" in TARGETS[joint]:
        ours["fast"] = served(folder / "fast")
    actions = [lambda: reference(exams[0][0]), *(partial(predict, record) for predict in ours.values())]
    memory = [with_memory(action)[1] for action in actions]
    times = fastest(*actions, repeats=4)
    for name, seconds, own in zip(ours, times[1:], memory[1:], strict=True):
        share = exam_flops(joint, model) / seconds / peak if name == "inference" else None
        report(joint, name, times[0], seconds, (memory[0], own), share)

    slices = prepare(model.preprocessing(), record).image.transpose(0, 1)
    same = network.calibration(reference((slices - network.encoder.mean) / network.encoder.std))
    difference = abs(
        same.softmax(dim=1)[0].numpy() - ours["inference"](record).answers[model.subject].probabilities
    ).max()
    writer = HeatmapWriter(folder / "maps", model)
    (explained,) = fastest(lambda: writer.add(ours["inference"](record, explain=True)), repeats=2)
    return (
        f"{joint}: probabilities are within {difference:.0e} of the plain network's. "
        f"Explaining, with its files, takes {explained / times[1]:.1f}x a prediction (limit 3x)."
    )


def main():
    silence()
    peak = peak_flops()
    print(f"{torch.get_num_threads()} threads, with a measured peak of {peak / 1e9:.0f} GFLOP/s in float32.")
    header("Job", "Plain (s)", "Ours (s)", "Ratio", "Added memory, plain and ours (GB)", "Share of peak")
    notes = []
    for joint in sys.argv[1:] or BUNDLES:
        with tempfile.TemporaryDirectory() as scratch:
            training(joint, Path(scratch), peak)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # as for users, with no memory left by training
                notes.append(fresh.submit(inference, joint, Path(scratch), peak).result())
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
