"""The report's figures. Each is saved as a PDF and as a 300 dpi PNG, one journal column wide."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

from mskmri.model.description import Training
from mskmri.outputs import OutputFolder
from mskmri.reports.metrics import BINS, Outcomes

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
    for k, name in list(enumerate(outcomes.classes))[len(outcomes.classes) == 2 :]:
        if 0 < (truth := outcomes.labels == k).sum() < len(truth):
            yield name, truth, outcomes.probabilities[:, k]


def draw_roc(
    folder: OutputFolder, name: str, curves: Mapping[str, tuple[np.ndarray, np.ndarray]], size: float = 3.4
) -> None:
    """`curves` maps each legend entry to the truth and the scores."""
    with figure(folder, name, size, xlabel="1 - specificity", ylabel="Sensitivity", **_UNIT_SQUARE) as axes:
        axes.plot([0, 1], [0, 1], **_GUIDE)
        for label, (truth, scores) in curves.items():
            axes.plot(*roc_curve(truth, scores)[:2], label=label)
        axes.legend(loc="lower right")


def draw_all(
    folder: OutputFolder, outcomes: Outcomes, summary: Mapping[str, Any], training: Training
) -> dict[str, Path]:
    """The PNG files by title."""
    _draw_confusion(folder, np.array(summary["confusion_matrix"]), outcomes.classes)
    if judged := list(_judged(outcomes)):
        each = summary["per_class"]
        draw_roc(
            folder, FIGURES["ROC"], {f"{name}: AUC {each[name]['auc']:.3f}": (truth, p) for name, truth, p in judged}
        )
        with figure(
            folder, FIGURES["Precision and recall"], xlabel="Recall", ylabel="Precision", **_UNIT_SQUARE
        ) as axes:
            for name, truth, scores in judged:
                precision, recall, _ = precision_recall_curve(truth, scores)
                axes.step(recall, precision, where="post", label=f"{name}: AP {each[name]['average_precision']:.3f}")
            axes.legend(loc="lower left")
    _draw_reliability(folder, outcomes)
    if training.history:
        _draw_history(
            folder, "Loss in training", training, "Loss", {"train_loss": "training", "val_loss": "validation"}
        )
        _draw_history(folder, "Validation AUC", training, "AUC", {"val_auc": "validation"})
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
