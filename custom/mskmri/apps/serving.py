"""A model that is ready to answer a host."""

from __future__ import annotations

from pathlib import Path

from mskmri.datasets.prepared import prepare
from mskmri.datasets.records import Record
from mskmri.distributed import process_device
from mskmri.inference.explain.explainer import Explainer
from mskmri.inference.predict import Prediction, Predictor
from mskmri.inference.runtime import runnable
from mskmri.model.trained import Model


class Served:
    """The bundle's own preprocessing and predictor, on its weights or on an exported `file`."""

    def __init__(self, model: Model, file: Path | None = None) -> None:
        self.model, device = model.require_trained(), process_device()
        self.preprocessing, network = model.preprocessing(), runnable(model, file, device)
        self.predict = Predictor(model, network, device)
        self.explain = Predictor(model, network, device, explainer=Explainer(model, network))

    def __call__(self, record: Record, explain: bool = False) -> Prediction:
        return (self.explain if explain else self.predict)(prepare(self.preprocessing, record))
