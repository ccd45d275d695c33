"""The app itself. MONAI Label looks for it in a file of this name."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from monailabel.interfaces.app import MONAILabelApp

from mskmri import __version__
from mskmri.apps.label.datastore import ExamDatastore
from mskmri.apps.label.dicomweb import DicomWebSource
from mskmri.apps.label.sources import FolderSource
from mskmri.apps.label.tasks import Classify, Heatmap, LiveBundle, MostUncertain, RandomExam, Uncertainty
from mskmri.apps.label.training import READING, Train
from mskmri.config.settings import parsed
from mskmri.datasets.records import Record
from mskmri.errors import UserError, install_excepthook


class ExamLabelApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, Any]) -> None:
        self.bundles: dict[str, LiveBundle] = {}
        for bundle in (LiveBundle(Path(path), conf["accept"]) for path in conf["bundles"]):
            if self.bundles.setdefault(bundle.name, bundle) is not bundle:
                raise UserError(f"two bundles are in folders called {bundle.name}. Rename one.")
        super().__init__(
            app_dir, studies, conf, "mskmri", "Classifies whole MRI exams. For research only.", __version__
        )

    def init_datastore(self) -> ExamDatastore:
        models = [bundle.model for bundle in self.bundles.values()]
        reading = {key: parsed(key, self.conf["overrides"].get(key)) for key in READING}
        is_remote = self.studies.startswith(("http://", "https://"))
        source = DicomWebSource(self.studies) if is_remote else FolderSource(Path(self.studies), models, **reading)
        return ExamDatastore(source, Path(self.conf["labels_dir"] or source.labels_dir), models, **reading)

    def info(self) -> dict[str, Any]:
        """3D Slicer follows the first of the training stats, so a run that is under way comes first."""
        info = super().info()
        info["train_stats"] = dict(sorted(info["train_stats"].items(), key=lambda item: "epoch" not in item[1]))
        info["bundles"] = {
            name: {
                "can_score": own.can_score,
                "plane": own.model.plane,
                "findings": {f.name: f.classes for f in own.model.findings},
            }
            for name, own in self.bundles.items()
        }
        return info

    def next_sample(self, request: dict[str, Any]) -> dict[str, Any]:
        """With "path": false, no file is made of the exam for a viewer."""
        if request.get("path") is False and (strategy := self._strategies.get(request["strategy"])):
            return strategy(request, self.datastore()) or {}
        return super().next_sample(request)

    def init_infers(self) -> dict[str, Any]:
        tasks = {name: Classify(bundle) for name, bundle in self.bundles.items()}
        return tasks | {f"{name}_heatmap": Heatmap(bundle) for name, bundle in self.bundles.items()}

    def init_trainers(self) -> dict[str, Train]:
        return {name: Train(bundle, self.conf["overrides"]) for name, bundle in self.bundles.items()}

    def init_scoring_methods(self) -> dict[str, Uncertainty]:
        return {"uncertainty": Uncertainty(self.bundles)}

    def init_strategies(self) -> dict[str, Any]:
        return {"uncertainty": MostUncertain(Uncertainty(self.bundles)), "random": RandomExam()}

    def bundle_path(self, model: str | None) -> None:
        """MONAI Label asks this before it starts any job, which is the moment to refuse a wrong name."""
        if model and model not in self._infers:
            raise UserError(f"there is no model called {model}. The models are {', '.join(self.bundles)}.")

    def train(self, request: dict[str, Any]) -> dict[str, Any]:
        install_excepthook()  # a job's status shows only its last lines
        return super().train(request)

    def batch_infer(self, request: dict[str, Any], datastore: Any = None) -> Any:
        return super().batch_infer(request | {"multi_gpu": False, "max_workers": 1}, datastore)  # it assumes GPUs

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """Tasks read the exam itself, where MONAI Label would hand them the copy that viewers download."""
        name = str(request["image"])
        is_upload = Path(name).is_absolute() and Path(os.path.realpath(name)).is_relative_to(self.conf["uploads"])
        record = Record("the upload", Path(name)) if is_upload else self.datastore().record(name)
        return super().infer(request | {"record": record}, _Locations(self.datastore()))


class _Locations:
    """A datastore that gives each exam's name in place of making a file of it."""

    def __init__(self, datastore: ExamDatastore) -> None:
        self.save_label, self.get_image_uri = datastore.save_label, str
