"""One comparison as CSV, Markdown and HTML, with its ROC curves."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from textwrap import shorten
from typing import Any

import numpy as np

from mskmri.datasets.shortcuts import Shortcuts
from mskmri.files import write_csv
from mskmri.outputs import OutputFolder
from mskmri.reports import pages
from mskmri.reports.figures import draw_roc
from mskmri.reports.metrics import Outcomes, paired_test, summarise, with_interval
from mskmri.tools.compare.rows import Row

FILES = ("comparison.csv", "comparison.md", "comparison.html", "roc.png", "roc.pdf")
_BINARY = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision_macro": "Macro precision",
    "recall_macro": "Macro recall",
    "f1_macro": "Macro F1",
}
_GRADED = {
    "auc": "Macro AUC",
    "accuracy": "Accuracy",
    "precision_weighted": "Weighted precision",
    "recall_weighted": "Weighted recall",
    "f1_weighted": "Weighted F1",
    "f1_macro": "Macro F1",
    "kappa_quadratic": "Kappa",
}


@dataclass
class Result:
    row: Row
    published: dict[str, float]
    runs: list[dict[str, Any]] = field(default_factory=list)  # one for each fold
    outcomes: Outcomes | None = None
    error: str = ""
    test: dict[str, Any] = field(default_factory=dict)  # against the reference

    def of(self, finding: str | None, outcomes: Outcomes | None) -> Result:
        runs = [run | {"auc": run.get("aucs", {}).get(finding, run["auc"])} for run in self.runs]
        return replace(self, runs=runs, outcomes=outcomes, test={})

    @cached_property
    def summary(self) -> dict[str, Any]:
        assert self.outcomes is not None
        return summarise(self.outcomes)


def _numbers(result: Result, reference: Result, metrics: Sequence[str]) -> dict[str, Any]:
    line: dict[str, Any] = {
        "system": result.row.name,
        "row": result.row.spec,
        "status": "failed" if result.error else "ok",
    }
    if result.outcomes is not None and reference.outcomes is not None:
        line["n_exams"] = result.summary["n_exams"]
        for key in metrics:
            low, high = result.summary["intervals"].get(key) or (None, None)
            line |= {key: result.summary[key], f"{key}_low": low, f"{key}_high": high}
        if result is not reference and not result.test:
            result.test = paired_test(result.outcomes, reference.outcomes)
        test = result.test
        low, high = test.get("interval") or (None, None)
        line |= {"auc_difference": test.get("difference"), "auc_difference_low": low, "auc_difference_high": high}
        line["p_value"] = test.get("p")
        mean = {key: float(np.mean([run[key] for run in result.runs])) for key in ("flops", "epoch_seconds", "seconds")}
        line |= {"parameters": result.runs[0]["parameters"], "gflops_per_exam": mean["flops"] / 1e9}
        line |= {"seconds_per_epoch": mean["epoch_seconds"], "training_seconds": mean["seconds"]}
        if len(result.runs) > 1:
            line["auc_mean_of_folds"] = float(np.mean([run["auc"] for run in result.runs]))
    return line | {f"published_{key}": value for key, value in result.published.items()} | {"message": result.error}


def _cells(result: Result, line: dict[str, Any], metrics: Sequence[str]) -> list[list[str]]:
    if result.outcomes is None:
        rows = [[result.row.name, "failed", *[""] * (len(metrics) + 4)]]
    else:
        difference, low, p = line["auc_difference"], line["auc_difference_low"], line["p_value"]
        interval = "" if low is None else f" ({low:+.3f} to {line['auc_difference_high']:+.3f})"
        test = ["", ""] if difference is None else [f"{difference:+.3f}{interval}", f"{p:.3f}"]
        cost = [f"{line['parameters']:,}", f"{line['gflops_per_exam']:.1f}", f"{line['seconds_per_epoch']:.1f}"]
        rows = [[result.row.name, *(with_interval(result.summary, key) for key in metrics), *test, *cost]]
    if result.published:
        values = (f"{result.published[key]:g}" if key in result.published else "" for key in metrics)
        rows.append([f"{result.row.name} (published)", *values, *[""] * 5])
    return rows


def write_tables(folder: OutputFolder, results: Sequence[Result], scheme: str, shortcuts: Shortcuts | None) -> str:
    """Returns the Markdown. The first row that has not failed is the reference."""
    done = [(result, result.outcomes) for result in results if result.outcomes is not None]
    reference = done[0][0] if done else results[0]
    metrics = _GRADED if done and len(done[0][1].classes) > 2 else _BINARY
    lines = [_numbers(result, reference, list(metrics)) for result in results]
    columns = [*dict.fromkeys(key for line in lines for key in line if key != "message"), "message"]
    with folder.writing("comparison.csv") as path:
        write_csv(path, columns, lines)

    header = ["System", *metrics.values(), "AUC difference", "p", "Parameters", "GFLOPs per exam", "Seconds per epoch"]
    rows = [cells for result, line in zip(results, lines, strict=True) for cells in _cells(result, line, list(metrics))]
    notes = [f"{result.row.name} failed: {shorten(result.error, 200)}" for result in results if result.error]
    figure = None
    if done:
        size = f"{reference.summary['n_exams']} exams of {reference.summary['n_patients']} patients"
        notes[:0] = [
            f"Scored on {size}, from {scheme}. Intervals are 95%, from a bootstrap over patients.",
            f"Differences are paired, against {reference.row.name}. No p-value is corrected for the number of rows.",
        ]
        notes += [f"The whole cohort has an {shortcuts}."] if shortcuts else []
        if len(done[0][1].classes) > 2:
            notes.append(f"The curves are of any class against {done[0][1].classes[0]}.")
        if 0 < (done[0][1].labels > 0).mean() < 1:
            draw_roc(folder, "roc", {r.row.name: (o.labels > 0, 1 - o.probabilities[:, 0]) for r, o in done}, size=5)
            figure = pages.data_uri((folder.path / "roc.png").read_bytes())
    if any(result.published for result in results):
        notes.append("Rows marked (published) are the paper's figures, on its own split, and were not measured here.")
    pages.write_page(folder, "comparison.html", "comparison.html", header=header, rows=rows, notes=notes, figure=figure)

    def escaped(text: str) -> str:
        return re.sub(r"([|<>\[\]*`\\])", r"\\\1", text)

    table = ["| " + " | ".join(map(escaped, cells)) + " |" for cells in (header, ["---"] * len(header), *rows)]
    text = "\n".join([*table, "", *map(escaped, notes), ""])
    with folder.writing("comparison.md") as path:
        path.write_text(text, encoding="utf-8")
    return text
