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

from mskmri.files import output_folder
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
_UNIT_SQUARE: Any = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}
_GUIDE: Any = {"color": "#bbbbbb", "linewidth": 0.8, "linestyle": "-", "zorder": 0}


@contextmanager
def figure(path: Path, size: float = 3.4, **labels: Any) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE):
        canvas = Figure(figsize=(size, size * 0.9), layout="constrained")
        yield canvas.add_subplot(**labels)
        canvas.savefig(path.with_suffix(".png"), dpi=300)
        canvas.savefig(path.with_suffix(".pdf"))


def _judged(outcomes: Outcomes) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for k, name in list(enumerate(outcomes.classes))[len(outcomes.classes) == 2 :]:
        if 0 < (truth := outcomes.labels == k).sum() < len(truth):
            yield name, truth, outcomes.probabilities[:, k]


def draw_roc(path: Path, curves: Mapping[str, tuple[np.ndarray, np.ndarray]], size: float = 3.4) -> None:
    """`curves` maps each legend entry to the truth and the scores."""
    with figure(path, size, xlabel="1 - specificity", ylabel="Sensitivity", **_UNIT_SQUARE) as axes:
        axes.plot([0, 1], [0, 1], **_GUIDE)
        for name, (truth, scores) in curves.items():
            axes.plot(*roc_curve(truth, scores)[:2], label=name)
        axes.legend(loc="lower right")


def draw_all(
    folder: Path, outcomes: Outcomes, summary: Mapping[str, Any], training: Mapping[str, Any]
) -> dict[str, Path]:
    """The PNG files by title."""
    output_folder(folder)
    for outdated in ("roc", "precision_recall", "training_loss", "training_auc"):
        for suffix in (".png", ".pdf"):
            (folder / outdated).with_suffix(suffix).unlink(missing_ok=True)
    paths = {"Confusion matrix": folder / "confusion_matrix.png"}
    _draw_confusion(paths["Confusion matrix"], np.array(summary["confusion_matrix"]), outcomes.classes)
    if judged := list(_judged(outcomes)):
        paths |= {"ROC": folder / "roc.png", "Precision and recall": folder / "precision_recall.png"}
        each = summary["per_class"]
        draw_roc(paths["ROC"], {f"{name}: AUC {each[name]['auc']:.3f}": (truth, p) for name, truth, p in judged})
        with figure(paths["Precision and recall"], xlabel="Recall", ylabel="Precision", **_UNIT_SQUARE) as axes:
            for name, truth, scores in judged:
                precision, recall, _ = precision_recall_curve(truth, scores)
                axes.step(recall, precision, where="post", label=f"{name}: AP {each[name]['average_precision']:.3f}")
            axes.legend(loc="lower left")
    paths["Reliability"] = folder / "reliability.png"
    _draw_reliability(paths["Reliability"], outcomes)
    if history := training.get("history"):
        paths |= {"Loss in training": folder / "training_loss.png", "Validation AUC": folder / "training_auc.png"}
        lines = {"train_loss": "training", "val_loss": "validation"}
        _draw_history(paths["Loss in training"], history, training["best_epoch"], "Loss", lines)
        _draw_history(paths["Validation AUC"], history, training["best_epoch"], "AUC", {"val_auc": "validation"})
    return paths


def _draw_confusion(path: Path, counts: np.ndarray, classes: Sequence[str]) -> None:
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    with figure(path, xlabel="Predicted", ylabel="True") as axes:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(classes)), classes)
        axes.set_yticks(range(len(classes)), classes)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=11)


def _draw_reliability(path: Path, outcomes: Outcomes) -> None:
    confidence, correct = outcomes.confidence()
    subject = outcomes.classes[1] if len(outcomes.classes) == 2 else "the most probable class"
    bins = int(np.clip(len(correct) // 15, 2, BINS))
    observed, stated = calibration_curve(
        correct, confidence.clip(0, 1), pos_label=True, n_bins=bins, strategy="quantile"
    )
    with figure(path, xlabel=f"Probability of {subject}", ylabel="Observed share", **_UNIT_SQUARE) as axes:
        axes.plot([0, 1], [0, 1], **_GUIDE)
        axes.plot(stated, observed, marker="o", markersize=4, label="bins of equal size")
        axes.legend(loc="lower right")


def _draw_history(path: Path, history: Sequence[Mapping], best: int, quantity: str, lines: Mapping[str, str]) -> None:
    with figure(path, xlabel="Epoch", ylabel=quantity) as axes:
        for key, name in lines.items():
            axes.plot(
                *zip(*((row["epoch"], row[key]) for row in history if key in row), strict=True), marker=".", label=name
            )
        axes.axvline(best, label="epoch kept", **_GUIDE)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
