"""Do the bundles learn on real MRI? Through the real commands, on brain-slabs, which says nothing about joints.

Usage: python -m benchmarks.learning OUTPUT [knee] [shoulder] [recommended]
"""

import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import BUNDLES, header, real_data, row, verdict, workflow
from mskmri.datasets.prepared import prepare
from mskmri.files import read_json
from mskmri.inference.runtime import runnable
from mskmri.inference.selection import list_for_evaluation
from mskmri.model.trained import Model
from mskmri.reports.metrics import Outcomes, summarise, with_interval

# Bundle, overlays, overrides, and the targets for the validation and test AUC.
RUNS = {
    "knee": ("knee", [], {"epochs": 5, "image_size": 128, "learning_rate": 3e-5}, (0.9, 0.77)),
    "shoulder": ("shoulder", [], {"labels": "grades.csv", "freeze_backbone": "true", "image_size": 128}, (0, 0.73)),
    "recommended": ("knee", ["recommended"], {}, (0, 0)),
}


@torch.no_grad()
def uncalibrated(bundle, data):
    model = Model.in_bundle(bundle)
    network, steps, records = (
        runnable(model),
        model.preprocessing(),
        list_for_evaluation(model, data).records,
    )
    logits = torch.cat(
        [network.uncalibrated(prepare(steps, record).image.transpose(0, 1), None)[0] for record in records]
    )
    p, labels = logits.double().softmax(dim=1).numpy(), np.array([record.label for record in records])
    return summarise(Outcomes(model.classes, labels, p.argmax(axis=1), p, np.arange(len(p))), count=0)


def main():
    data, output = real_data("brain-slabs"), Path(sys.argv[1])
    header(
        "Run",
        "Validation AUC",
        "Test AUC",
        "With interval",
        "AUC, log loss, calibration error: raw to calibrated",
        "Training (s)",
    )
    for name in sys.argv[2:] or RUNS:
        joint, overlays, overrides, targets = RUNS[name]
        bundle, options = output / name, {"dataset_dir": data, "cache_dir": output / "cache"}
        seconds, _ = workflow(BUNDLES[joint], "train", *overlays, output_dir=bundle, **options, **overrides)
        workflow(bundle, "evaluate", dataset_dir=data, output_dir=output / f"{name}_eval", accept="unfamiliar")
        test, raw = read_json(output / f"{name}_eval/metrics.json"), uncalibrated(bundle, data)
        aucs = Model.in_bundle(bundle).finding.validation.auc, test["auc"]
        cells = [verdict(auc, target, 3) if target else f"{auc:.3f}" for auc, target in zip(aucs, targets, strict=True)]
        effect = ", ".join(f"{raw[key]:.3f} to {test[key]:.3f}" for key in ("auc", "log_loss", "calibration_error"))
        row(name, *cells, with_interval(test, "auc"), effect, f"{seconds:.0f}")


if __name__ == "__main__":
    main()
