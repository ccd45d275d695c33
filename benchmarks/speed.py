"""`make bench`: ours, the best peers and the plain recipe in turn, at the papers' sizes, on the CPU.

Usage: python -m benchmarks.speed [knee] [shoulder] [recommended] [convnext] [study] [--only-epochs]
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import torch

import mskmri
from benchmarks import peers, plain
from benchmarks.common import BUNDLES, SHAPES, fastest, header, row, silence, verdict, write_png_exams, write_study
from mskmri.config.workflows import find_overlay, run_workflow
from mskmri.files import write_csv
from mskmri.model.trained import Model
from mskmri.tools.export.package import export_bundle

JOBS = {
    "knee": ("knee",),
    "shoulder": ("shoulder",),
    "recommended": ("knee", "recommended"),
    "convnext": ("knee", "convnext"),
}
TRAIN, VAL = 4, 2
EPOCHS, REPEATS = 5, 12  # the best of so many outlasts the busy spells of a shared processor


def train(joint, overlays, data, folder, **options):
    files = [find_overlay(name, BUNDLES[joint]) for name in overlays]
    run_workflow(
        BUNDLES[joint], "train", files, dataset_dir=data, output_dir=folder / "bundle", cache_dir=folder, **options
    )
    return Model.in_bundle(folder / "bundle")


def training(name, folder):
    """An epoch's row, for a bundle's own recipe. Ours and the peer's are the best after their first."""
    joint, *overlays = JOBS[name]
    data = write_png_exams(folder / "data", SHAPES[joint], ["train"] * TRAIN + ["val"] * VAL)
    model = train(joint, overlays, data, folder, classes="a,b", device="cpu", epochs=1 if overlays else EPOCHS)
    if overlays:
        return None
    ours, network = min(epoch["seconds"] for epoch in model.description.training.history[1:]), plain.NETWORKS[joint](2)
    slow, _ = next(plain.train(network, data / "labels.csv", 1))
    exams = [peers.in_memory(plain.Exams(data / "labels.csv", split, network)) for split in ("train", "val")]
    peer = min(seconds for seconds, _ in islice(peers.epochs(network, *exams, fused=True), 1, EPOCHS))
    return name, f"{slow:.1f}", f"{peer:.2f}", f"{ours:.2f}", verdict(peer / ours, 1, unit="x")


@torch.no_grad()
def inference(name, folder):
    """The rows for exact and for int8 inference."""
    exam, files = folder / "data/0004", ("", "models/model.int8.onnx")
    exact, int8 = (mskmri.load(folder / "bundle" / file, accept="all", device="cpu") for file in files)
    result, model = exact.predict(exam), exact.model
    image = result.exam.image[None]
    actions = peers.runtimes(model.backbone, image.shape[2], image.shape[3], folder)
    actions |= {"network": lambda: exact.predictor.network(image), "file": lambda: exact.predict(exam)}
    actions["int8"] = lambda: int8.predict(exam)
    seconds = dict(zip(actions, fastest(*actions.values(), repeats=REPEATS), strict=True))
    best = min(seconds["ONNX Runtime"], seconds["OpenVINO, float32"])
    shown = {key: f"{value:.3f}" for key, value in seconds.items()}
    difference = abs(model.network()(image).softmax(1)[0, 1].item() - result.probabilities["b"])
    title = f"{model.backbone}, {image.shape[2]} x {image.shape[3]}"
    return (
        (
            title,
            shown["ONNX Runtime"],
            shown["OpenVINO, float32"],
            shown["network"],
            verdict(best / seconds["network"], 1, unit="x"),
            shown["file"],
            f"{difference:.0e}",
        ),
        (
            title,
            shown["OpenVINO, default"],
            shown["int8"],
            verdict(seconds["OpenVINO, default"] / seconds["int8"], 2, unit="x"),
        ),
    )


@torch.no_grad()
def study(folder):
    """Five DICOM series of 30 x 512 x 512, for twelve findings."""
    findings, rows = [f"finding {number}" for number in range(12)], []
    for i, split in enumerate(["train"] * 2 + ["val"] * 2):
        write_study(folder / f"data/{i}", (3, 64, 64), seed=i)
        rows.append({"image": i, "split": split} | dict.fromkeys(findings, i % 2))
    write_csv(folder / "data/labels.csv", list(rows[0]), rows)
    with torch.enable_grad():
        train("knee", ["recommended", "whole_study"], folder / "data", folder, findings=",".join(findings), epochs=1)
    model, exam = mskmri.load(folder / "bundle", accept="all"), write_study(folder / "large", (30, 512, 512), seed=9)
    slices = model.predict(exam).exam.image.transpose(0, 1)
    backbone = model.predictor.network.encoder.features
    whole, alone = fastest(lambda: model.predict(exam), lambda: backbone(slices), repeats=REPEATS // 2)
    return f"A study takes {whole:.2f} s, {whole / alone:.2f} times the backbone's {alone:.2f} s (limit 1.15)."


def main():
    silence()
    names, epochs, predictions = sys.argv[1:] or [*JOBS, "study"], [], []
    for name in filter(JOBS.get, names):
        with tempfile.TemporaryDirectory() as scratch:
            epochs += filter(None, [training(name, Path(scratch))])
            if "--only-epochs" in names:
                continue
            export_bundle(Path(scratch, "bundle"), int8=True, dataset_dir=Path(scratch, "data"), max_auc_loss=1)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # as for users, with no memory left by training
                predictions.append(fresh.submit(inference, name, Path(scratch)).result())
    precision = mskmri.mixed_precision("cpu") or torch.float32
    print(f"{torch.get_num_threads()} threads. Training is in {precision}. Times are seconds.")
    tables = {
        ("Epoch", "Plain", "Peer", "Ours", "Ratio"): epochs,
        ("Exact", "ONNX Runtime", "OpenVINO", "Ours", "Ratio", "Ours, from the files", "Difference"): [
            own[0] for own in predictions
        ],
        ("Int8", "OpenVINO's default", "Ours, from the files", "Ratio"): [own[1] for own in predictions],
    }
    for columns, rows in tables.items():
        if rows:
            header(*columns)
        for cells in rows:
            row(*cells)
    if "study" in names:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"\n{study(Path(scratch))}")


if __name__ == "__main__":
    main()
