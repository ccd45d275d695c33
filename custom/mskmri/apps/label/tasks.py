"""The app's tasks: classify, draw a heatmap, score uncertainty, and choose the next exam."""

from __future__ import annotations

import random
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel
import nrrd
import numpy as np
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.scoring import ScoringMethod
from monailabel.interfaces.tasks.strategy import Strategy
from scipy.stats import entropy

from mskmri.apps.label.datastore import ExamDatastore
from mskmri.apps.label.pictures import as_displayed, write_plain
from mskmri.datasets.findings import output_names
from mskmri.datasets.records import Record
from mskmri.errors import Cause, UserError
from mskmri.files import state_of
from mskmri.inference.explain.explainer import Explanation
from mskmri.inference.predict import Prediction
from mskmri.inference.runtime import bundle_and_file, open_model
from mskmri.interface import LoadedModel, load
from mskmri.io.dicom.headers import LPS_TO_RAS
from mskmri.io.geometry import check_side
from mskmri.io.volume_files import nifti_image
from mskmri.model.trained import Model
from mskmri.reports.grid import on_own_grid

_SCORING_SECONDS = 10  # that a request for the next exam may spend on exams with no score yet
_RESERVED_SECONDS = 600  # for which an exam that was handed out goes to the back of the queue


class LiveBundle:
    """Serves whichever model the bundle holds now. Training replaces it all at once, or not at all."""

    def __init__(self, path: Path, accept: Sequence[str]) -> None:
        self.accept = accept
        bundle, self._file = bundle_and_file(path)
        model = open_model(bundle, self._file)
        if model.bundle is None:
            raise UserError(
                f"{path} is not in a bundle's models folder. Give the bundle, or the file where it was exported."
            )
        self.folder, self.name, self._model = model.bundle, model.bundle.name, model
        self._stamp, self._lock = self._written(), threading.RLock()
        self._served: LoadedModel | None = None

    def _written(self) -> tuple:
        return state_of(path) if (path := self.folder / "models/model.json").exists() else ()

    @property
    def model(self) -> Model:
        with self._lock:
            if (stamp := self._written()) != self._stamp:
                model = Model.in_bundle(self.folder)
                if (model.version, model.findings) != (self._model.version, self._model.findings):
                    self._model, self._served, self._file = model, None, None  # an export is of the earlier weights
                self._stamp = stamp
            return self._model

    @property
    def can_score(self) -> bool:
        return self.model.is_trained and (self.model.is_proven or Cause.UNPROVEN in self.accept)

    def predict(self, record: Record, explain: bool = False) -> tuple[list[Prediction], Model]:
        with self._lock:
            if not self.model.is_trained:
                raise UserError(f"{self.name} has no trained weights yet. Label some exams, then train it.")
            self._served = self._served or load(self._file or self.folder, accept=self.accept or None)
            return [result.details for result in self._served.score(record, explain)], self._served.model


class Classify(InferTask):
    explains = False

    def __init__(self, bundle: LiveBundle) -> None:
        self.bundle = bundle
        super().__init__(
            InferType.CLASSIFICATION,
            output_names(bundle.model.label_columns),
            3,
            "The exam's class. For research only.",
        )

    def is_valid(self) -> bool:
        return self.bundle.model.is_trained

    def get_path(self, validate: bool = True) -> str | None:
        return str(self.bundle.model.weights_file) if self.is_valid() else None

    def __call__(self, request: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        record = request["record"]
        record.series = str(request.get("series") or record.series or "") or None
        record.side = check_side(request.get("side")) or record.side
        predictions, model = self.bundle.predict(record, self.explains)
        if not any(prediction.answers for prediction in predictions):
            raise UserError(" ".join(f"{prediction.record.exam}: {prediction.message}" for prediction in predictions))
        if len(predictions) > 1:
            if self.explains:
                raise UserError(
                    f'{record.exam} is a study of both sides. Add a side to the params, as in {{"side": "left"}}.'
                )
            return None, {"sides": {prediction.record.side: _answer(prediction, model) for prediction in predictions}}
        prediction, answer = predictions[0], _answer(predictions[0], model)
        if not self.explains:
            return None, answer
        explanation = _shown(prediction, request.get("finding"), request.get("heatmap_series"))
        suffix = request["result_extension"] if request.get("result_extension") in (".nii", ".nrrd") else ".nii.gz"
        with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:  # the server deletes it when sent
            path = Path(file.name)
        self._write(path, explanation, request)
        answer |= {"label_names": self.labels, "relevance": explanation.relevance.tolist()}
        return str(path), answer | {"heatmap_series": explanation.exam.facts.series}

    def _write(self, path: Path, explanation: Explanation, request: Mapping[str, Any]) -> None:
        """In bands or, for our page, as the series is displayed."""
        heat, info = on_own_grid(explanation), explanation.exam.info
        assert info.grid is not None
        bands = (heat * (len(self.labels) + 1)).clip(max=len(self.labels)).astype(np.uint8)
        if request.get("as_displayed"):
            write_plain(path, *as_displayed(heat, info.grid.affine if info.has_geometry else None))
        elif path.suffix == ".nrrd":
            lps, encoding = LPS_TO_RAS @ info.grid.affine, "gzip" if request.get("result_compress") else "raw"
            space = {"space": "left-posterior-superior", "space directions": lps[:3, :3].T, "space origin": lps[:3, 3]}
            nrrd.write(str(path), bands, space | {"encoding": encoding, "kinds": ["domain"] * 3})
        else:
            nibabel.save(nifti_image(bands, info.grid.affine), path)


def _shown(prediction: Prediction, finding: str | None, series: object) -> Explanation:
    """By default the first finding's map, on the series that viewers are given, which is the first."""
    if (name := finding or next(iter(prediction.answers))) not in prediction.answers:
        raise UserError(f"there is no answer for {name}, only for {', '.join(prediction.answers)}.")
    for explanation in prediction.answers[name].explanations:
        if series is None or str(series) in (label := explanation.exam.facts.series, label.partition(":")[0]):
            return explanation
    raise UserError(f"the series {series} was not read, only {prediction.facts.series}.")


def _answer(prediction: Prediction, model: Model) -> dict[str, Any]:
    answer = {"finding": model.subject, "series": prediction.facts.series, "message": prediction.message}
    answer |= {"version": model.version, **prediction.identity._asdict()}
    each = {}
    for name, own in prediction.answers.items():
        scores = enumerate(zip(own.finding.classes, own.probabilities.tolist(), strict=True))
        rows = [{"idx": i, "label": label, "score": score} for i, (label, score) in scores]
        each[name] = {"prediction": rows, "predicted": own.prediction, "threshold": own.finding.decision.threshold}
    return ({"findings": each} if len(model.findings) > 1 else each.get(model.finding.name, {})) | answer


class Heatmap(Classify):
    """Typed as a segmentation, because 3D Slicer lists no classification model."""

    explains = True

    def __init__(self, bundle: LiveBundle) -> None:
        super().__init__(bundle)
        self.type, self.labels = InferType.SEGMENTATION, {"low": 1, "medium": 2, "high": 3}
        self.description = "The evidence for the finding, in three bands. It does not outline a lesion."


class Uncertainty(ScoringMethod):
    def __init__(self, bundles: Mapping[str, LiveBundle]) -> None:
        super().__init__("The entropy of each unlabelled exam's probabilities, from 0 (sure) to 1.")
        self.bundles = bundles

    def __call__(self, request: dict[str, Any], datastore: ExamDatastore) -> dict[str, float]:
        return self.scores(datastore)

    def scores(self, datastore: ExamDatastore, seconds: float = float("inf")) -> dict[str, float]:
        """Stored with each exam, and computed again after training. The least sure of all findings counts."""
        trained = [bundle for bundle in self.bundles.values() if bundle.can_score]
        if not trained:
            return {}
        versions, deadline = [bundle.model.version for bundle in trained], time.monotonic() + seconds
        waiting = datastore.get_unlabeled_images()
        random.shuffle(waiting)  # or a study that always fails could use up every request's time
        for id in waiting:
            if time.monotonic() > deadline:
                break
            with suppress(UserError):  # an archive cannot give this study now, or it turns out to be two exams
                if datastore.get_image_info(id).get("uncertainty_of") != versions:
                    value = _uncertainty(trained, datastore.record(id))
                    datastore.update_image_info(id, {"uncertainty": value, "uncertainty_of": versions})
        infos = {id: datastore.get_image_info(id) for id in datastore.get_unlabeled_images()}
        current = {id: info["uncertainty"] for id, info in infos.items() if info.get("uncertainty_of") == versions}
        return {id: value for id, value in current.items() if value is not None}


def _uncertainty(bundles: Sequence[LiveBundle], record: Record) -> float | None:
    """None if every model refuses the exam."""
    predictions = [prediction for bundle in bundles for prediction in bundle.predict(record)[0]]
    each = [answer.probabilities for prediction in predictions for answer in prediction.answers.values()]
    return max((float(entropy(p, base=len(p))) for p in each), default=None)


def _reserved(datastore: ExamDatastore, id: str) -> float:
    """For how many seconds more."""
    handed_out = datastore.get_image_info(id).get("strategy", {}).values()
    return max([0, *(entry.get("ts", 0) + _RESERVED_SECONDS - time.time() for entry in handed_out)])


class RandomExam(Strategy):
    def __init__(self) -> None:
        super().__init__("Any unlabelled exam.")

    def __call__(self, request: dict[str, Any], datastore: ExamDatastore) -> dict[str, Any] | None:
        ids = datastore.get_unlabeled_images()
        return {"id": min(ids, key=lambda id: (_reserved(datastore, id), random.random()))} if ids else None


class MostUncertain(Strategy):
    def __init__(self, uncertainty: Uncertainty) -> None:
        super().__init__("The unlabelled exam that the model is least sure of; any, while there is no model.")
        self.uncertainty = uncertainty

    def __call__(self, request: dict[str, Any], datastore: ExamDatastore) -> dict[str, Any] | None:
        if not (scores := self.uncertainty.scores(datastore, float(request.get("seconds", _SCORING_SECONDS)))):
            return RandomExam()(request, datastore)
        ids = datastore.get_unlabeled_images()  # those with no score yet, and those that are refused, come last
        return {"id": min(ids, key=lambda id: (_reserved(datastore, id), -scores.get(id, -1)))}
