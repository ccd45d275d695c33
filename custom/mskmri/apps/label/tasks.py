"""The app's tasks: classify, draw a heatmap, train, score uncertainty, and choose the next exam."""

from __future__ import annotations

import random
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import timm
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.scoring import ScoringMethod
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask
from scipy.stats import entropy

from mskmri.apps.label.datastore import ExamDatastore
from mskmri.apps.serving import Served
from mskmri.config.workflows import run_workflow
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import write_json
from mskmri.inference.explain.grid import write_nifti
from mskmri.inference.predict import Prediction
from mskmri.inference.runtime import open_path
from mskmri.model.trained import Model

_SCORING_SECONDS = 10  # that a request for the next exam may spend on exams with no score yet
_RESERVED_SECONDS = 600  # for which an exam that was handed out goes to the back of the queue


class LiveBundle:
    """Serves whichever model the bundle holds now. Training replaces it all at once, or not at all."""

    def __init__(self, path: Path) -> None:
        model, self._file = open_path(path)
        if model.bundle is None:
            raise UserError(
                f"{path} is not in a bundle's models folder. Give the bundle, or the file where it was exported."
            )
        self.folder, self.name, self._model = model.bundle, model.bundle.name, model
        self._stamp, self._lock = self._written(), threading.RLock()
        self._served: Served | None = None

    def _written(self) -> int:
        return path.stat().st_ctime_ns if (path := self.folder / "models/model.json").exists() else 0

    @property
    def model(self) -> Model:
        with self._lock:
            if (stamp := self._written()) != self._stamp:
                model = Model.in_bundle(self.folder)
                if model.description != self._model.description:
                    self._model, self._served, self._file = model, None, None  # an export is of the earlier weights
                self._stamp = stamp
            return self._model

    def predict(self, record: Record, explain: bool = False) -> tuple[Prediction, Model]:
        with self._lock:
            if not (model := self.model).is_trained:
                raise UserError(f"{self.name} has no trained weights yet. Label some exams, then train it.")
            self._served = self._served or Served(model, self._file)
            return self._served(record, explain), model


class Classify(InferTask):
    explains = False

    def __init__(self, bundle: LiveBundle) -> None:
        self.bundle = bundle
        super().__init__(InferType.CLASSIFICATION, bundle.model.classes, 3, "The exam's class. For research only.")

    def is_valid(self) -> bool:
        return self.bundle.model.is_trained

    def get_path(self, validate: bool = True) -> str | None:
        return str(self.bundle.model.weights_file) if self.is_valid() else None

    def __call__(self, request: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        record = request["record"]
        record.series = str(request.get("series") or record.series or "") or None
        prediction, model = self.bundle.predict(record, self.explains)
        if prediction.probabilities is None or prediction.predicted is None:
            raise UserError(f"{record.exam}: {prediction.message}")
        scores = zip(model.classes, prediction.probabilities.tolist(), strict=True)
        answer = {
            "prediction": [{"idx": i, "label": name, "score": score} for i, (name, score) in enumerate(scores)],
            "predicted": model.classes[prediction.predicted],
            "series": prediction.series,
            "message": prediction.message,
            "version": model.version,
        }
        if prediction.explanation is None:
            return None, answer
        with tempfile.NamedTemporaryFile(
            suffix=".nii.gz", delete=False
        ) as file:  # the server deletes it once it is sent
            write_nifti(Path(file.name), prediction.explanation, levels=len(self.labels) + 1)
        return file.name, answer | {"label_names": self.labels, "relevance": prediction.explanation.relevance.tolist()}


class Heatmap(Classify):
    """Typed as a segmentation, because 3D Slicer lists no classification model."""

    explains = True

    def __init__(self, bundle: LiveBundle) -> None:
        super().__init__(bundle)
        self.type, self.labels = InferType.SEGMENTATION, {"low": 1, "medium": 2, "high": 3}
        self.description = "The evidence for the predicted class, in three bands. It does not outline a lesion."


def _flag(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes")


def _backbone(value: Any) -> str:
    if not timm.is_model(name := str(value)) or not name.replace(".", "_").replace("-", "_").isidentifier():
        raise ValueError("it is not a timm name")
    return name


class Train(TrainTask):
    # A request's values reach a MONAI config, where a string can be code, so each is parsed first.
    _SETTINGS: tuple[tuple[str, str, Callable[[Any], Any]], ...] = (
        *((name, "epochs", int) for name in ("epochs", "max_epochs")),
        *((name, "batch_size", int) for name in ("batch_size", "train_batch_size")),
        *((name, name, int) for name in ("image_size", "seed")),
        *((name, "learning_rate", float) for name in ("learning_rate", "lr")),
        ("val_split", "val_split", float),
        ("freeze_backbone", "freeze_backbone", _flag),
        ("backbone", "backbone", _backbone),
    )

    def __init__(self, bundle: LiveBundle, overrides: Mapping[str, Any]) -> None:
        super().__init__("Trains on the labelled exams, keeping each patient on one side of the split.")
        self.bundle, self.overrides = bundle, overrides

    def config(self) -> dict[str, Any]:
        return {
            "max_epochs": self.overrides.get("epochs", self.bundle.model.settings["epochs"]),
            "val_split": 0.2,
            "pretrained": True,
        }

    def stats(self) -> dict[str, Any]:
        if not (model := self.bundle.model).is_trained:
            return {}
        training = model.description["training"]
        return {
            "best_metric": model.description["validation"]["auc"],
            "version": model.version,
            "exams": training["exams"],
        }

    def __call__(self, request: dict[str, Any], datastore: ExamDatastore) -> dict[str, Any]:
        model, settings = self.bundle.model, dict(self.overrides)
        for name, key, parse in self._SETTINGS:
            try:
                settings |= {key: parse(request[name])} if name in request else {}
            except (TypeError, ValueError) as error:
                raise UserError(f"{name} cannot be {request[name]!r}: {error}.") from None
        if not 0 < (share := settings.pop("val_split", 0.2)) < 1:
            raise UserError(f"val_split is the share of exams for validation, between 0 and 1, not {share}.")
        settings["split_shares"] = {"train": 1 - share, "val": share, "test": 0}
        can_continue = model.is_trained and "members" not in model.description["training"]
        if can_continue and _flag(request.get("pretrained", True)):
            settings["start_from"] = self.bundle.folder
        if not (rows := [row for row in datastore.datalist() if row["label"] in model.classes]):
            raise UserError(f"no exam is labelled {' or '.join(model.classes)} yet.")
        write_json(table := datastore.folder / f"{self.bundle.name}.json", rows)
        with tempfile.TemporaryDirectory() as scratch:
            write_json(recipe := Path(scratch, "recipe.json"), model.recipe)
            run_workflow(self.bundle.folder, "train", [recipe], labels=table, classes=tuple(model.classes), **settings)
        return self.stats()


class Uncertainty(ScoringMethod):
    def __init__(self, bundles: Mapping[str, LiveBundle]) -> None:
        super().__init__("The entropy of each unlabelled exam's probabilities, from 0 (sure) to 1.")
        self.bundles = bundles

    def __call__(self, request: dict[str, Any], datastore: ExamDatastore) -> dict[str, float]:
        return self.scores(datastore)

    def scores(self, datastore: ExamDatastore, seconds: float = float("inf")) -> dict[str, float]:
        """Stored with each exam, and computed again after training. Of two models, the less sure one counts."""
        trained = [bundle for bundle in self.bundles.values() if bundle.model.is_trained]
        versions, deadline = [bundle.model.version for bundle in trained], time.monotonic() + seconds
        scores = {}
        for id in datastore.get_unlabeled_images() if trained else ():
            info = datastore.get_image_info(id)
            if info.get("uncertainty_of") != versions:
                if time.monotonic() > deadline:
                    continue
                results = [bundle.predict(datastore.record(id))[0].probabilities for bundle in trained]
                values = [float(entropy(p, base=len(p))) for p in results if p is not None]
                info = {"uncertainty": max(values, default=None), "uncertainty_of": versions}
                datastore.update_image_info(id, info)
            if info["uncertainty"] is not None:
                scores[id] = info["uncertainty"]
        return scores


def _is_reserved(datastore: ExamDatastore, id: str) -> bool:
    handed_out = datastore.get_image_info(id).get("strategy", {}).values()
    return any(time.time() - entry.get("ts", 0) < _RESERVED_SECONDS for entry in handed_out)


class RandomExam(Strategy):
    def __init__(self) -> None:
        super().__init__("Any unlabelled exam.")

    def __call__(self, request: dict[str, Any], datastore: ExamDatastore) -> dict[str, Any] | None:
        ids = datastore.get_unlabeled_images()
        return {"id": min(ids, key=lambda id: (_is_reserved(datastore, id), random.random()))} if ids else None


class MostUncertain(Strategy):
    def __init__(self, uncertainty: Uncertainty) -> None:
        super().__init__("The unlabelled exam that the model is least sure of; any, while there is no model.")
        self.uncertainty = uncertainty

    def __call__(self, request: dict[str, Any], datastore: ExamDatastore) -> dict[str, Any] | None:
        if not (scores := self.uncertainty.scores(datastore, _SCORING_SECONDS)):
            return RandomExam()(request, datastore)
        return {"id": min(scores, key=lambda id: (_is_reserved(datastore, id), -scores[id]))}
