"""A model that is ready to answer a host."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from mskmri.datasets.prepared import prepare_each_side
from mskmri.datasets.records import Record
from mskmri.distributed import process_device
from mskmri.inference.explain.explainer import Explainer
from mskmri.inference.predict import Prediction, Predictor
from mskmri.inference.runtime import runnable
from mskmri.model.trained import Model


class Served:
    """The bundle's own preprocessing and predictor, on its weights or on an exported `file`."""

    def __init__(self, model: Model, file: Path | None = None, accept: Collection[str] = ()) -> None:
        self.model, device = model.require_trained(), process_device()
        model.guard(accept).require_proven()
        self.preprocessing, network = model.preprocessing(), runnable(model, file, device)
        self.predict = Predictor(model, network, device, accept=accept)
        self.explain = Predictor(model, network, device, accept=accept, explainer=Explainer(model, network))

    def __call__(self, record: Record, explain: bool = False) -> list[Prediction]:
        """One prediction, or one for each side."""
        return list(map(self.explain if explain else self.predict, prepare_each_side(self.preprocessing, record)))
