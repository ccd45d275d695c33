"""One training run: its history and best epoch, the checkpoints that `--resume` goes on from, and how it ends."""

from __future__ import annotations

import math
import re
import time
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer

from mskmri import distributed
from mskmri.console import log
from mskmri.errors import UserError
from mskmri.files import digest, replacing
from mskmri.model import store
from mskmri.model.description import Training
from mskmri.model.trained import Model
from mskmri.training.data import frozen_digest
from mskmri.training.publish import Publisher
from mskmri.training.step import PackedStep
from mskmri.training.validation import ValidationAUC

_CHECK_EVERY = 50  # updates between looks at the loss, where a look makes a GPU or another process wait


def run_folder(target: Path | str, source: Path | str, resume: bool) -> Path:
    """The newest run's folder to `resume`, or else a new one. It is made before any exam is read, so that a run that
    is killed early is still the newest."""

    def choose() -> Path:
        store.require_room(Path(target), Path(source))
        runs = [path for path in Path(target).glob("runs/*") if re.fullmatch(r"\d{8}-\d{6}-\d{6}", path.name)]
        folder = max(runs) if resume and runs else Path(target, "runs", store.stamp())
        folder.mkdir(parents=True, exist_ok=True)
        if resume and not (folder / "last.pt").exists():
            log.info(f"The newest run in {folder.parent} has finished no epoch, so training starts at the beginning.")
        return folder

    return distributed.on_first_process(choose)


class Run:
    """A handler that keeps the epoch with the best validation AUC (of equals, the lower loss) and publishes it.

    List it after validation and the learning-rate schedule.

    Args:
        folder: from `run_folder`. If it holds a finished epoch, the run goes on from there.
        stop_below: stop once an epoch's training loss is under this, as the knee paper's Algorithm 1 does.
    """

    def __init__(
        self,
        publisher: Publisher,
        validator: SupervisedEvaluator,
        metric: ValidationAUC,
        step: PackedStep,
        *,
        lr_scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        folder: Path,
        stop_below: float | None = None,
    ) -> None:
        self.publisher, self.validator, self.metric, self.step = publisher, validator, metric, step
        self.lr_scheduler, self.folder, self.stop_below = lr_scheduler, folder, stop_below
        self.network = publisher.network
        self._validations: list[torch.Tensor] = []
        self.history: list[dict[str, float]] = []
        self.best_epoch = 0
        self._best: dict[str, Any] = {}

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._count)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)
        engine.add_event_handler(Events.COMPLETED, self._complete)

    @cached_property
    def _settings(self) -> dict[str, str]:
        """Hashes of what a resumed run must share with its beginning."""
        publisher = self.publisher
        free = ["epochs", "stop_below", "operating_point", "operating_class", "target_sensitivity", "finding"]
        free += ["format", "run", "training", "train", "publisher", "audit", "listing", "settings"]
        settings = {key: value for key, value in publisher.recipe.items() if key not in free} | {
            "dataset": [(e.facts.fingerprint, e.record.label, e.record.split) for e in publisher.cohort.entries],
            "batch_size": publisher.declared["settings"]["batch_size"],
            "pretrained": frozen_digest(self.network),
            "start_from": publisher.earlier and publisher.earlier.identity,
        }
        return {key: digest(value) for key, value in settings.items()}

    def _start(self, engine: SupervisedTrainer) -> None:
        engine.state.run = self
        if distributed.on_first_process((self.folder / "last.pt").exists):
            self._load(engine, self.folder / "last.pt")
            log.info(f"Resuming after epoch {engine.state.epoch}.")

    def _load(self, engine: SupervisedTrainer, path: Path) -> None:
        state = distributed.on_first_process(lambda: _read(path))
        settings = self._settings
        if changed := [key for key in settings.keys() & state["settings"] if settings[key] != state["settings"][key]]:
            raise UserError(
                f"the run in {path.parent} differs from this one in: {', '.join(sorted(changed))}. "
                "Repeat its settings and data, or leave out --resume to start a new run."
            )
        self.history, self.best_epoch = state["history"], state["best_epoch"]
        self._validations = state.get("validations", [])  # format 1 kept none
        if self.best_epoch:
            self._best = distributed.on_first_process(lambda: _read(self._best_file()))
        self.network.load_state_dict(self.network.state_dict() | state["weights"])
        self.step.scaler.load_state_dict(state["scaler"] or self.step.scaler.state_dict())
        with warnings.catch_warnings(action="ignore"):  # about stepping the schedule before the optimiser
            for _ in self.history if self.lr_scheduler else ():  # replayed, because --epochs may have grown
                self.lr_scheduler.step()  # type: ignore[union-attr]
        engine.optimizer.load_state_dict(engine.optimizer.state_dict() | {"state": state["optimizer"]})
        engine.state.epoch, engine.state.iteration = len(self.history), len(self.history) * engine.state.epoch_length
        self._stop_if_done(engine)

    def _start_epoch(self, engine: SupervisedTrainer) -> None:
        self._began, self._loss, self._exams = time.monotonic(), torch.zeros((), device=engine.state.device), 0
        self._learning_rate = engine.optimizer.param_groups[0]["lr"]

    def _count(self, engine: SupervisedTrainer) -> None:
        self._loss += engine.state.output["loss"]
        self._exams += engine.state.output["exams"]
        is_free = engine.state.device.type == "cpu" and distributed.world_size() == 1
        if (is_free or engine.state.iteration % _CHECK_EVERY == 0) and not math.isfinite(self._mean_loss()):
            self._diverge(engine)

    def _mean_loss(self) -> float:
        losses, exams = zip(*distributed.gather((self._loss.item(), self._exams)), strict=True)
        return sum(losses) / sum(exams)

    def _finish_epoch(self, engine: SupervisedTrainer) -> None:
        epoch = engine.state.epoch
        self.history.append(
            row := {"epoch": epoch, "train_loss": self._mean_loss(), "learning_rate": self._learning_rate}
        )
        self._stop_if_done(engine)
        if epoch == engine.state.max_epochs and self.validator.state.epoch != epoch:
            self.validator.run(epoch)
        if self.validator.state.epoch == epoch:
            row |= {key: self.validator.state.metrics[key] for key in ("val_loss", "val_auc")}
        row["seconds"] = round(time.monotonic() - self._began, 2)
        if not all(map(math.isfinite, row.values())):
            self.history.pop()
            self._diverge(engine)

        if "val_auc" in row:
            self._validations.append(self.metric.logits)
        outdated, weights = self._best_file(), self._weights()
        validated = (row for row in self.history if "val_auc" in row)
        if max(validated, key=lambda row: (row["val_auc"], -row["val_loss"]), default=None) is row:
            self.best_epoch = epoch
            self._best = {"weights": weights, "scores": self.metric.scores}
            _write(self._best_file(), self._best)
        state = {
            "history": self.history,
            "best_epoch": self.best_epoch,
            "settings": self._settings,
            "weights": weights,
            "validations": self._validations,
        }
        state |= {"optimizer": engine.optimizer.state_dict()["state"], "scaler": self.step.scaler.state_dict()}
        _write(self.folder / "last.pt", state)
        if self.best_epoch == epoch and distributed.rank() == 0:
            outdated.unlink(missing_ok=True)

    def _stop_if_done(self, engine: SupervisedTrainer) -> None:
        is_low = self.stop_below is not None and self.history[-1]["train_loss"] < self.stop_below
        if is_low or engine.state.epoch > engine.state.max_epochs:
            engine.state.max_epochs = engine.state.epoch

    def _weights(self) -> dict[str, Any]:
        """A copy of all that training can change."""
        frozen = {name for name, parameter in self.network.named_parameters() if not parameter.requires_grad}
        return {k: v.to("cpu", copy=True) for k, v in self.network.state_dict().items() if k not in frozen}

    def _best_file(self) -> Path:
        return self.folder / f"best-{self.best_epoch}.pt"

    def _save(self, *, may_replace: bool) -> tuple[Model, Path]:
        self.network.load_state_dict(self.network.state_dict() | self._best["weights"])
        training = Training(best_epoch=self.best_epoch, history=self.history)
        model = self.publisher.finish(self._best["scores"], self._validations, training)
        return model, self.publisher.save(model, self.folder / "bundle", may_replace=may_replace)

    def _complete(self) -> None:
        model, bundle = distributed.on_first_process(lambda: self._save(may_replace=True))
        log.info(self.publisher.closing_message(model, bundle))
        if bundle != self.publisher.target:
            raise UserError(
                f"the new model is unproven, so the one in {self.publisher.target} is unchanged. The new one is in "
                f"{bundle}. To have it replace the other, repeat the command with --resume true --accept unproven."
            )

    def _diverge(self, engine: SupervisedTrainer) -> None:
        has_model = distributed.on_first_process((self.publisher.target / "models/model.pt").exists)
        kept = [f"The model in {self.publisher.target} is unchanged."] if has_model else []
        if self.best_epoch:
            _, bundle = distributed.on_first_process(lambda: self._save(may_replace=False))
            kept.append(f"The best model before that, from epoch {self.best_epoch}, is in {bundle}.")
        raise UserError(
            f"the loss turned NaN or the network ran away in epoch {engine.state.epoch}, so training stopped. "
            f"{' '.join(kept) or 'No model was saved.'} Try a lower --learning_rate."
        )


def _write(path: Path, state: Mapping[str, Any]) -> None:
    if distributed.rank() == 0:
        with replacing(path) as scratch, scratch.open("wb") as stream:
            torch.save(state, stream)


def _read(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # zipfile, pickle and torch each have their own kinds
        raise UserError(f"{path} is missing or damaged. Leave out --resume to start a new run.") from error
