"""`mskmri demo`: draw phantoms, train both bundles at a small size, and evaluate them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mskmri.config.workflows import BUNDLES, run_workflow
from mskmri.console import log
from mskmri.datasets.phantoms import write_phantoms
from mskmri.files import read_json, shipped
from mskmri.outputs import OutputFolder

COUNTS = {"knee": (75, 75), "shoulder": (60, 60, 60)}
SETTINGS: dict[str, dict[str, Any]] = {
    "knee": {"image_size": 96, "epochs": 5, "learning_rate": 1e-4},
    "shoulder": {
        "backbone": "vit_tiny_patch16_224",
        "image_size": 112,
        "epochs": 5,
        "learning_rate": 5e-4,
        "batch_size": 4,
    },
}
DISCLAIMER = (
    "Phantoms are synthetic. They show the workflow only, and say nothing about accuracy on real knees or shoulders."
)


def run_demo(folder: Path) -> None:
    lines = []
    for joint, name in BUNDLES.items():
        data, bundle, results = OutputFolder(folder).claim(f"{joint}_phantoms"), folder / name, folder / f"{joint}_eval"
        log.info(f"\nDrawing {sum(COUNTS[joint])} {joint} phantoms in {data}")
        write_phantoms(data, joint, COUNTS[joint])
        run_workflow(shipped("bundles") / name, "train", dataset_dir=data, output_dir=bundle, **SETTINGS[joint])
        run_workflow(bundle, "evaluate", dataset_dir=data, output_dir=results)
        metrics = read_json(results / "metrics.json")
        lines.append(f"{name}: AUC {metrics['auc']:.3f} on {metrics['n_exams']} unseen phantoms")
        lines.append(f"  bundle  {bundle}\n  report  {results / 'report.html'}")
    log.info("\n".join(["", *lines, DISCLAIMER]))
