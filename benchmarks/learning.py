"""Do the bundles see a lesion in real MRI? Through the real commands, on brain-halves, which says nothing about joints.

Usage: python -m benchmarks.learning OUTPUT [RUN ...], where RUN is flipped, or a name in `RUNS` and any seeds: knee:1,2
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from scipy.ndimage import binary_dilation, distance_transform_edt, gaussian_filter

from benchmarks import heatmaps
from benchmarks.common import BUNDLES, command, header, real_data, row, verdict, workflow
from mskmri.files import read_csv, read_json, write_csv
from mskmri.model.trained import Model
from mskmri.reports.metrics import with_interval

KNEE = {"epochs": 15, "image_size": 128}
# Bundle, overlays, overrides, seeds, and the targets for the mean test AUC and for the heatmap.
RUNS = {
    "knee": ("knee", [], KNEE, "1,2,3", (0.89, 0.85)),
    "recommended": ("knee", ["recommended"], {}, "1,2,3", (0.96, 0.9)),
    "shoulder": (
        "shoulder",
        [],
        {"classes": "intact,torn", "epochs": 8, "image_size": 96, "batch_size": 4},
        "1",
        (0, 0),
    ),
}


def painted_out(data, folder):
    """The test split with each lesion filled from the tissue around it, as is the same place in its healthy twin."""
    rows, masks = [own for own in read_csv(data / "labels.csv") if own["split"] == "test"], np.load(data / "masks.npz")
    (folder / "exams").mkdir(parents=True, exist_ok=True)
    for own in rows:
        stack, stem = np.load(data / own["image"]), Path(own["image"]).stem
        lesion = next(masks[name] for name in (f"{stem[:-1]}a", f"{stem[:-1]}b") if name in masks)
        for image, mask in zip(stack, lesion > 0, strict=True):
            if (hole := binary_dilation(mask, iterations=3)).any():
                nearest = image[tuple(distance_transform_edt(hole, return_indices=True)[1])]
                image[hole] = gaussian_filter(nearest, 2)[hole]
        np.save(folder / own["image"], stack)
    write_csv(folder / "labels.csv", list(rows[0]), rows)
    return folder


def one_run(name, seed, data, output):
    """Its test AUC, and how often its heatmap's peak is on the lesion."""
    joint, overlays, overrides, *_ = RUNS[name]
    bundle, options = output / f"{name}{seed}", {"dataset_dir": data, "cache_dir": output / "cache", "seed": seed}
    if not (bundle / "models/model.json").exists():
        workflow(BUNDLES[joint], "train", *overlays, output_dir=bundle, **options, **overrides)
    summaries = []
    for kind, exams in (("eval", data), ("painted", painted_out(data, output / f"{bundle.name}_exams"))):
        workflow(bundle, "evaluate", dataset_dir=exams, output_dir=bundle / kind, accept="all", report=kind == "eval")
        summaries.append(read_json(bundle / kind / "metrics.json"))
    (test, painted), model, hits = summaries, Model.in_bundle(bundle), heatmaps.measure(bundle, data)
    controls = (f"{auc:.3f}" for auc in (test["no_anatomy"]["auc"], painted["auc"]))
    started = sum(epoch.get("followed_cross_entropy", 0) for epoch in model.description.training.history)
    figures = (
        f"{model.finding.validation.auc:.3f}",
        with_interval(test, "auc"),
        *controls,
        *heatmaps.cells(hits),
        started,
    )
    row(f"{name}, seed {seed}", *figures)
    return test["auc"], hits["heatmap"]


def flipped(data, output):
    """A tenth of the labels are flipped, and all 330 exams cross-validated."""
    rows = [own | {"image": data / own["image"]} for own in read_csv(data / "labels.csv")]
    flips = np.random.default_rng(1).permutation(len(rows))[: len(rows) // 10]
    for i in flips:
        rows[i]["label"] = 1 - int(rows[i]["label"])
    shutil.rmtree(output / "flipped", ignore_errors=True)
    write_csv(table := output / "flipped/labels.csv", ["image", "label", "patient_id"], rows)
    options = ["--bundle", "knee_acl_tslice", "--overlays", "recommended", "--cache_dir", output / "cache"]
    command("-m", "mskmri", "crossvalidate", table.parent, *options, "-o", output / "flipped/out")
    first = {own["exam"] for own in read_csv(output / "flipped/out/doubtful_labels.csv")[: int(0.15 * len(rows))]}
    found = sum(str(rows[i]["image"]) in first for i in flips)
    print(f"\n{found} of {len(flips)} flips are among the first {len(first)}: {verdict(found / len(flips), 0.7, 3)}")


def main():
    data, output = real_data("brain-halves"), Path(sys.argv[1]).resolve()
    header("Run", "Validation AUC", "Test AUC", "No anatomy", "Painted out", *heatmaps.COLUMNS, "Starting epochs")
    for name, _, seeds in (word.partition(":") for word in sys.argv[2:] or [*RUNS, "flipped"]):
        if name == "flipped":
            flipped(data, output)
            continue
        means = np.mean([one_run(name, seed, data, output) for seed in (seeds or RUNS[name][3]).split(",")], axis=0)
        auc, hits = (verdict(mean, target, 3) for mean, target in zip(means, RUNS[name][4], strict=True))
        row(f"{name}, mean", "", auc, "", "", "", hits)


if __name__ == "__main__":
    main()
