"""`mskmri demo`: draw phantoms, train both bundles at a small size, and evaluate them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mskmri.config.workflows import BUNDLES, run_workflow
from mskmri.console import log
from mskmri.datasets.phantoms import KNEE_FINDINGS, write_phantoms
from mskmri.files import read_json, shipped
from mskmri.outputs import OutputFolder

COUNTS = {"knee": (75, 75), "shoulder": (60, 60, 60)}
SETTINGS: dict[str, dict[str, Any]] = {
    "knee": {"image_size": 96, "epochs": 6},
    "study": {"epochs": 12},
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
    lines, data = [], {joint: OutputFolder(folder).claim(f"{joint}_phantoms") for joint in BUNDLES}
    for joint, name in BUNDLES.items():
        log.info(f"\nDrawing {sum(COUNTS[joint])} {joint} phantoms in {data[joint]}")
        write_phantoms(data[joint], joint, COUNTS[joint], findings=joint == "knee")
        lines += _train(name, [], data[joint], folder / name, folder / f"{joint}_eval", SETTINGS[joint])
    overlays = [shipped("configs") / f"{name}.json" for name in ("cached", "whole_study")]
    settings = SETTINGS["study"] | {"findings": ("ACL", *KNEE_FINDINGS)}
    lines += _train(BUNDLES["knee"], overlays, data["knee"], folder / "knee_study", folder / "study_eval", settings)
    log.info("\n".join(["", *lines, DISCLAIMER]))


def _train(name: str, overlays: list[Path], data: Path, bundle: Path, results: Path, settings: dict) -> list[str]:
    run_workflow(shipped("bundles") / name, "train", overlays, dataset_dir=data, output_dir=bundle, **settings)
    run_workflow(bundle, "evaluate", dataset_dir=data, output_dir=results, accept="unfamiliar")
    metrics = read_json(results / "metrics.json")
    mean = f", the mean of {len(metrics['findings'])} findings," if "findings" in metrics else ""
    figure = f"{bundle.name}: AUC {metrics['auc']:.3f}{mean} on {metrics['n_exams']} unseen phantoms"
    return [figure, f"  bundle  {bundle}\n  report  {results / 'report.html'}"]
