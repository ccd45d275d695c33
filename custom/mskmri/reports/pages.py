"""Self-contained HTML pages, and the pictures in them. Templates escape every value, and a page loads nothing."""

from __future__ import annotations

import base64
import io
import math
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from PIL import Image

from mskmri.io.geometry import letters
from mskmri.outputs import OutputFolder
from mskmri.reports.metrics import with_interval

if TYPE_CHECKING:  # a page of numbers alone need not wait for MONAI
    from mskmri.datasets.prepared import PreparedExam
    from mskmri.inference.explain.explainer import Explanation
    from mskmri.inference.predict import Answer, Prediction

VIEWER_BYTES = 12 * 10**6  # of slices in one page
MAX_VIEWERS = 24
_VIEWER_SIDE = 320
_HEAT_SIDE = 80
_LEVELS = np.arange(256)
# Clear, through red and orange, to pale yellow.
_HEAT = np.column_stack(
    [
        np.interp(_LEVELS, [0, 90, 180, 255], stops)
        for stops in ([150, 230, 255, 255], [0, 30, 150, 245], [60, 30, 0, 130])
    ]
    + [np.interp(_LEVELS, [20, 120, 255], [0, 120, 175])]
).astype(np.uint8)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("mskmri.reports")
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.globals |= {"metric": with_interval, "heat_colours": _HEAT.ravel().tolist()}
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


def write_page(folder: OutputFolder, name: str, template: str, **values: Any) -> None:
    with folder.writing(name) as scratch:
        scratch.write_text(render(template, **values), encoding="utf-8", errors="replace")


def data_uri(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def encoded(image: Image.Image, kind: str) -> str:
    image.save(buffer := io.BytesIO(), kind, quality=80)
    return data_uri(buffer.getvalue(), kind)


def to_bytes(values: np.ndarray) -> np.ndarray:
    """[0, 1] to uint8."""
    return (np.asarray(values, dtype=np.float32) * 255).astype(np.uint8)


def overlay(grey: np.ndarray, heat: np.ndarray) -> Image.Image:
    """One slice with its map on top, both uint8."""
    return Image.alpha_composite(Image.fromarray(grey).convert("RGBA"), Image.fromarray(_HEAT[heat])).convert("RGB")


def tiled(stack: np.ndarray) -> np.ndarray:
    """(S, H, W) as one picture, in reading order."""
    count, height, width = stack.shape
    columns = min(count, math.ceil(math.sqrt(count * 1.5)))
    padded = np.pad(stack, ((0, -count % columns), (0, 0), (0, 0)))
    return padded.reshape(-1, columns, height, width).swapaxes(1, 2).reshape(-1, columns * width)


def viewer_cases(prediction: Prediction, answer: Answer, exam: PreparedExam) -> list[dict]:
    """What the `viewer` macro shows of one finding on each series. "bytes" is a case's size in a page."""
    classes = answer.finding.classes
    about = {
        "exam": prediction.record.exam,
        "finding": answer.finding.name,
        "message": prediction.message,
        "label": None if answer.label is None else classes[answer.label],
        "predicted": answer.prediction,
        "probabilities": list(zip(classes, answer.probabilities.tolist(), strict=True)),
    }
    shown: list[tuple[PreparedExam, Explanation | None]] = [(own.exam, own) for own in answer.explanations]
    shown = shown or [(own, None) for own in exam.parts or [exam]]
    return [about | _pictures(series, explanation) for series, explanation in shown]


def _pictures(series: PreparedExam, explanation: Explanation | None) -> dict[str, Any]:
    def shrunk(image: np.ndarray, side: int) -> Image.Image:
        picture = Image.fromarray(image)
        picture.thumbnail((side, side))
        return picture

    slices = series.shown
    side = _VIEWER_SIDE if len(slices) <= 80 else _VIEWER_SIDE // 2
    maps = list(to_bytes(explanation.maps / (explanation.peak or 1))) if explanation else []
    data: dict[str, Any] = {
        "slices": [encoded(shrunk(image, side), "jpeg") for image in to_bytes(slices)],
        "heat": [encoded(shrunk(heat, _HEAT_SIDE), "png") for heat in maps],
        "peak": explanation.peak if explanation else 0,
        "letters": letters(series.affine) if series.info.has_geometry else [],
        "relevance": explanation.relevance.round(4).tolist() if explanation else None,
        "curve": explanation.curve.round(4).tolist() if explanation and explanation.curve is not None else None,
        "start": int(explanation.maps.max(axis=(1, 2)).argmax()) if explanation else len(slices) // 2,
    }
    size, method = sum(map(len, data["slices"] + data["heat"])), explanation.method if explanation else None
    return {
        "series": series.facts.series,
        "mirrored": series.info.is_mirrored,
        "method": method,
        "data": data,
        "bytes": size,
    }
