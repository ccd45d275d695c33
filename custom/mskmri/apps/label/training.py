"""Training from the app's labels. The new model is trained beside the bundle's own, and then has to earn its place."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import Any

import psutil
from ignite.engine import Events
from monailabel.interfaces.tasks.train import TrainTask

from mskmri.apps.label.datastore import ExamDatastore
from mskmri.apps.label.succession import judge
from mskmri.apps.label.tables import for_training
from mskmri.apps.label.tasks import LiveBundle
from mskmri.config.settings import parsed, recipe_of
from mskmri.config.values import anything
from mskmri.config.workflows import open_workflow
from mskmri.datasets.findings import output_names
from mskmri.errors import UserError
from mskmri.files import read_json, write_json
from mskmri.inference.selection import list_for_evaluation
from mskmri.model import store
from mskmri.model.saving import promote
from mskmri.model.trained import Model

READING = ("labels", "columns", "label_map")  # settings for the folder's table, not for the one that is written here
_OUTCOME = "runs/label.json"  # of the last run, or the progress of this one


# A request's names for settings. Its values reach a MONAI config, where a string can be code, so each is parsed first.
_ALIASES = {"max_epochs": "epochs", "train_batch_size": "batch_size", "lr": "learning_rate"}
_REQUESTABLE = ("epochs", "batch_size", "image_size", "seed", "learning_rate", "freeze_backbone")


def _requested(request: Mapping[str, Any]) -> dict[str, Any]:
    request = {_ALIASES.get(name, name): value for name, value in request.items()}
    settings = {key: parsed(key, request[key]) for key in _REQUESTABLE if key in request}
    if "backbone" in request:
        if not re.fullmatch(r"\w[\w.-]*", str(request["backbone"])):
            raise UserError(f"the backbone {request['backbone']!r} is not a timm name.")
        settings["backbone"] = str(request["backbone"])
    return settings


class Train(TrainTask):
    def __init__(self, bundle: LiveBundle, overrides: Mapping[str, Any]) -> None:
        super().__init__("Trains on the labelled exams, keeping each patient on one side of the split.")
        self.bundle, self.overrides = bundle, overrides

    def config(self) -> dict[str, Any]:
        return {
            "max_epochs": parsed("epochs", self.overrides.get("epochs", self.bundle.model.settings["epochs"])),
            "val_split": 0.2,
            "pretrained": True,
        }

    def stats(self) -> dict[str, Any]:
        """While a run is under way, these have its `epoch` and `total_epochs`."""
        stats = read_json(path) if (path := self.bundle.folder / _OUTCOME).exists() else {}
        if "process" in stats and not psutil.pid_exists(stats.pop("process")):  # it was killed
            stats = {}
        if (model := self.bundle.model).is_trained:
            stats |= {
                "best_metric": mean(finding.validation.auc for finding in model.findings),
                "version": model.version,
            }
            stats |= {"exams": model.description.training.exams, "proven": model.is_proven}
        return stats

    def _progress(self, epochs_done: float, total: int) -> None:
        progress = {"epoch": round(epochs_done, 2), "total_epochs": total, "process": os.getpid()}
        write_json(self.bundle.folder / _OUTCOME, progress, private=True)

    def _held_out(self, path: Path) -> list[str]:
        """The test exams of this model and of those before it, which are remembered in `path`."""
        tested = {fingerprint for fingerprint, split in self.bundle.model.splits().items() if split == "test"}
        write_json(path, held_out := sorted(tested.union(read_json(path) if path.exists() else ())))
        return held_out

    def _train(self, recipe: Path, settings: Mapping[str, Any], held_out: list[str]) -> None:
        workflow = open_workflow(self.bundle.folder, "train", [recipe], **settings)
        try:
            self._progress(0, workflow.parser.get_parsed_content("epochs"))
            workflow.parser.get_parsed_content("job").held_out = held_out
            trainer = workflow.parser.get_parsed_content("train::trainer")
            state = trainer.state
            trainer.add_event_handler(
                Events.ITERATION_COMPLETED,
                lambda: self._progress(state.iteration / state.epoch_length, state.max_epochs),
            )
            workflow.run()
            workflow.finalize()
        finally:
            (self.bundle.folder / _OUTCOME).unlink()

    def __call__(self, request: dict[str, Any], datastore: ExamDatastore) -> dict[str, Any]:
        model, settings = self.bundle.model, {**self.overrides, **_requested(request)}
        share = anything(request.get("val_split", settings.pop("val_split", 0.2)))
        if not isinstance(share, float) or not 0 < share < 1:
            raise UserError(f"val_split is the share of exams for validation, between 0 and 1, not {share}.")
        settings = {key: value for key, value in settings.items() if key not in READING}
        settings["split_shares"] = {"train": 1 - share, "val": share, "test": 0}
        can_continue = model.is_trained and not model.description.training.members
        if can_continue and parsed("pretrained", request.get("pretrained", True)) is True:
            settings["start_from"] = self.bundle.folder
        rows = for_training(datastore.without_test_patients(), model)
        if not rows:
            raise UserError(f"no exam is labelled {' or '.join(output_names(model.label_columns))} yet.")
        write_json(table := datastore.folder / f"{self.bundle.name}.json", rows)
        candidate = self.bundle.folder / "runs" / f"candidate-{store.stamp()}"
        settings |= {"labels": table, "output_dir": candidate, "accept": self.bundle.accept}
        named = tuple(own.entry for own in model.label_columns if own.column)
        settings |= {"findings": named} if named else {"classes": tuple(model.classes)}
        with tempfile.TemporaryDirectory() as scratch:
            write_json(recipe := Path(scratch, "recipe.json"), recipe_of(model.description.recipe))
            self._train(recipe, settings, self._held_out(table.with_suffix(".held_out.json")))
        self._succeed(candidate, table)
        return self.stats()

    def _succeed(self, candidate: Path, table: Path) -> None:
        folder, new, current = self.bundle.folder, Model.in_bundle(candidate), self.bundle.model
        serves, reason = judge(new, current, list_for_evaluation(new, table.parent, table, "val").records)
        with store.locked(folder):
            if serves and Model.in_bundle(folder).identity != current.identity:
                serves, reason = False, "another model was saved while the two were being compared"
            if serves:
                promote(candidate, folder)
        if serves:
            for run in candidate.glob("runs/*"):
                run.rename(folder / "runs" / run.name)
            shutil.rmtree(candidate)
            message = f"The new model has taken its place in the bundle: {reason}."
            if not self.bundle.can_score:
                message += " It is unproven, so it scores nothing without --accept unproven. Label more exams."
        else:
            message = f"The current model is kept, and the new one is in runs/{candidate.name}: {reason}."
        write_json(folder / _OUTCOME, {"replaced": serves, "message": message})
        print(message, flush=True)  # a job's status shows its last lines
