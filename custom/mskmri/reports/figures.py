"""The report's figures. Each is saved as a PDF and as a 300 dpi PNG, one journal column wide."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve

from mskmri.model.description import Training
from mskmri.outputs import OutputFolder
from mskmri.reports.metrics import BINS, Outcomes, roc_band

_STYLE: Any = {
    "font.size": 8,
    "text.parse_math": False,  # a class name is text, also with a $ in it
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"])
    * cycler(color=["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"]),
}
FIGURES = {
    "Confusion matrix": "figures/confusion_matrix",
    "ROC": "figures/roc",
    "Precision and recall": "figures/precision_recall",
    "Reliability": "figures/reliability",
    "Loss in training": "figures/training_loss",
    "Validation AUC": "figures/training_auc",
}
FILES = [f"{name}.{suffix}" for name in FIGURES.values() for suffix in ("png", "pdf")]
_UNIT_SQUARE: Any = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
_ROC: Any = {"xlabel": "1 - specificity", "ylabel": "Sensitivity", **_UNIT_SQUARE}
_GUIDE: Any = {"color": "#bbbbbb", "linewidth": 0.8, "linestyle": "-", "zorder": 0}


@contextmanager
def figure(folder: OutputFolder, name: str, size: float = 3.4, **labels: Any) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE):
        canvas = Figure(figsize=(size, size * 0.9), layout="constrained")
        yield canvas.add_subplot(**labels)
        for suffix in ("png", "pdf"):
            with folder.writing(f"{name}.{suffix}") as path:
                canvas.savefig(path, dpi=300)


def _judged(outcomes: Outcomes) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    first = 1 if len(outcomes.classes) == 2 else 0
    for k, name in enumerate(outcomes.classes[first:], first):
        if 0 < (truth := outcomes.labels == k).sum() < len(truth):
            yield name, truth, outcomes.probabilities[:, k]


def draw_roc(
    folder: OutputFolder, name: str, curves: Mapping[str, tuple[np.ndarray, np.ndarray]], size: float = 3.4
) -> None:
    """`curves` maps each legend entry to the truth and the scores."""
    with figure(folder, name, size, **_ROC) as axes:
        axes.plot([0, 1], [0, 1], **_GUIDE)
        for label, (truth, scores) in curves.items():
            axes.plot(*roc_curve(truth, scores)[:2], label=label)
        axes.legend(loc="lower right")


def _draw_own_roc(folder: OutputFolder, outcomes: Outcomes, summary: Mapping[str, Any]) -> None:
    """Readers are judged on any class against the first, so with more than two classes they bring that curve along."""
    classes, labels, predicted, p = outcomes.classes, outcomes.labels, outcomes.predicted, outcomes.probabilities
    readers = summary.get("readers", {}).get("each", {})
    curves = {name: (truth, scores, predicted == classes.index(name)) for name, truth, scores in _judged(outcomes)}
    if readers and len(classes) > 2 and classes[0] in curves:
        curves[f"any but {classes[0]}"] = labels > 0, 1 - p[:, 0], predicted > 0
    with figure(folder, FIGURES["ROC"], **_ROC) as axes:
        axes.plot([0, 1], [0, 1], **_GUIDE)
        for name, (truth, scores, called) in curves.items():
            (line,) = axes.plot(*roc_curve(truth, scores)[:2], label=f"{name}: AUC {roc_auc_score(truth, scores):.3f}")
            rates, band = roc_band(truth, scores, outcomes.patients)
            axes.fill_between(rates, *band, color=line.get_color(), alpha=0.3 / len(curves) ** 0.5, linewidth=0)
            axes.plot(called[~truth].mean(), called[truth].mean(), "o", color=line.get_color(), markersize=5)
        axes.plot([], [], "o", color="#777777", markersize=5, label="operating point")
        for (name, own), marker in zip(readers.items(), cycle("^sDvP*X")):
            if None not in (own["sensitivity"], own["specificity"]):
                point = 1 - own["specificity"], own["sensitivity"]
                axes.plot(*point, marker, color="#333333", markerfacecolor="none", markersize=5, label=name)
        axes.legend(loc="lower right", fontsize=7)


def draw_all(
    folder: OutputFolder, outcomes: Outcomes, summary: Mapping[str, Any], training: Training | None, findings: int
) -> dict[str, Path]:
    """The PNG files by title."""
    _draw_confusion(folder, np.array(summary["confusion_matrix"]), outcomes.classes)
    if judged := list(_judged(outcomes)):
        each = summary["per_class"]
        _draw_own_roc(folder, outcomes, summary)
        with figure(
            folder, FIGURES["Precision and recall"], xlabel="Recall", ylabel="Precision", **_UNIT_SQUARE
        ) as axes:
            for name, truth, scores in judged:
                precision, recall, _ = precision_recall_curve(truth, scores)
                axes.step(recall, precision, where="post", label=f"{name}: AP {each[name]['average_precision']:.3f}")
            axes.legend(loc="lower left")
    _draw_reliability(folder, outcomes)
    if training and training.history:
        mean, losses = (
            f", mean of {findings} findings" if findings > 1 else "",
            {"train_loss": "training", "val_loss": "validation"},
        )
        _draw_history(folder, "Loss in training", training, f"Loss{mean}", losses)
        _draw_history(folder, "Validation AUC", training, f"AUC{mean}", {"val_auc": "validation"})
    paths = {title: folder.path / f"{name}.png" for title, name in FIGURES.items()}
    return {title: path for title, path in paths.items() if path.exists()}


def _draw_confusion(folder: OutputFolder, counts: np.ndarray, classes: Sequence[str]) -> None:
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    with figure(folder, FIGURES["Confusion matrix"], xlabel="Predicted", ylabel="True") as axes:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(classes)), classes)
        axes.set_yticks(range(len(classes)), classes)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=11)


def _draw_reliability(folder: OutputFolder, outcomes: Outcomes) -> None:
    confidence, correct = outcomes.confidence()
    subject = outcomes.classes[1] if len(outcomes.classes) == 2 else "the most probable class"
    bins = int(np.clip(len(correct) // 15, 2, BINS))
    observed, stated = calibration_curve(
        correct, confidence.clip(0, 1), pos_label=True, n_bins=bins, strategy="quantile"
    )
    with figure(
        folder, FIGURES["Reliability"], xlabel=f"Probability of {subject}", ylabel="Observed share", **_UNIT_SQUARE
    ) as axes:
        axes.plot([0, 1], [0, 1], **_GUIDE)
        axes.plot(stated, observed, marker="o", markersize=4, label="bins of equal size")
        axes.legend(loc="lower right")


def _draw_history(
    folder: OutputFolder, title: str, training: Training, quantity: str, lines: Mapping[str, str]
) -> None:
    with figure(folder, FIGURES[title], xlabel="Epoch", ylabel=quantity) as axes:
        for key, name in lines.items():
            axes.plot(
                *zip(*((row["epoch"], row[key]) for row in training.history if key in row), strict=True),
                marker=".",
                label=name,
            )
        axes.axvline(training.best_epoch or 0, label="epoch kept", **_GUIDE)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
