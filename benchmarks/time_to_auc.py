"""Time to the plain recipe's best validation AUC on brain-slabs, and the fast recipe's AUC, at 128 pixels."""

import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

from ignite.engine import Events

from benchmarks import plain
from benchmarks.common import BUNDLES, header, real_data, row, silence, verdict
from mskmri.config.workflows import find_overlay, open_workflow

PLAIN = {"knee": ("labels.csv", 2, 5, {"rate": 3e-5}), "shoulder": ("grades.csv", 3, 2, {})}


def ours(joint, table, overlay):
    """Each epoch's validation AUC and the seconds until it, from an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        began, curve = time.perf_counter(), []
        options = {"labels": table, "output_dir": Path(scratch, "out"), "cache_dir": Path(scratch), "image_size": 128}
        workflow = open_workflow(BUNDLES[joint], "train", [find_overlay(overlay, BUNDLES[joint])], **options)
        workflow.trainer.add_event_handler(
            Events.EPOCH_COMPLETED,
            lambda engine: curve.append((time.perf_counter() - began, engine.state.run.history[-1]["val_auc"])),
        )
        workflow.run()
    return curve


def main():
    silence()
    header("Bundle", "Plain: best AUC", "Plain (s)", "Overlay", "Ours to that AUC (s)", "Ratio", "Ours: best AUC")
    for joint in sys.argv[1:] or BUNDLES:
        name, classes, epochs, options = PLAIN[joint]
        table = real_data("brain-slabs") / name
        seconds, aucs = zip(*plain.train(plain.NETWORKS[joint](classes, 128), table, epochs, **options), strict=True)
        theirs = list(accumulate(seconds))[aucs.index(max(aucs))]
        print("plain:", ", ".join(f"{a:.3f} ({s:.0f} s)" for s, a in zip(seconds, aucs, strict=True)), file=sys.stderr)
        for overlay in ("cached", "fast"):
            curve = ours(joint, table, overlay)
            reached = next((seconds for seconds, auc in curve if auc >= max(aucs)), float("inf"))
            ratio, best = verdict(theirs / reached, 5, 1, "x"), max(auc for _, auc in curve)
            row(joint, f"{max(aucs):.3f}", f"{theirs:.0f}", overlay, f"{reached:.0f}", ratio, f"{best:.3f}")


if __name__ == "__main__":
    main()
