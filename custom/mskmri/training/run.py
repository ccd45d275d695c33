"""One training run: its history and best epoch, the checkpoints that `--resume` goes on from, and how it ends."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from tqdm import tqdm

from mskmri import distributed
from mskmri.config.settings import Kept, keys_kept
from mskmri.console import log, progress
from mskmri.errors import UserError
from mskmri.files import digest, replacing
from mskmri.model.description import Training
from mskmri.model.trained import Model
from mskmri.training import publish
from mskmri.training.job import TrainingJob
from mskmri.training.step import Step
from mskmri.training.validation import Validation

_FINISHED = ".finished"
_CHECK_EVERY = 50  # updates between looks at the loss, where a look makes a GPU or another process wait


class Run:
    """A handler that keeps the epoch with the best validation AUC (of equals, the lower loss) and publishes it.

    List it after validation and the learning-rate schedule. It leaves each epoch's figures in `engine.state.metrics`.
    """

    def __init__(
        self,
        job: TrainingJob,
        step: Step,
        validator: SupervisedEvaluator,
        validation: Validation,
        lr_scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
    ) -> None:
        self.job, self.step, self.lr_scheduler = job, step, lr_scheduler
        self.validator, self.validation = validator, validation
        self.history: list[dict[str, float]] = []
        self.best_epoch = 0
        self._best: dict[str, Any] = {}
        self._validations: list[torch.Tensor] = []

    def attach(self, engine: SupervisedTrainer) -> None:
        engine.add_event_handler(Events.STARTED, self._start)
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._count)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)
        engine.add_event_handler(Events.COMPLETED, self._complete)

    @cached_property
    def _settings(self) -> dict[str, str]:
        """Hashes of what a resumed run must share with its beginning."""
        job, free = self.job, [*keys_kept(Kept.FREE), "step"]
        settings = {key: value for key, value in job.settings.recipe.items() if key not in free} | {
            "dataset": [(e.facts.fingerprint, *e.record.labels, e.record.split) for e in job.audit.entries],
            "batch_size": job.batches.batch_size,
            "pretrained": job.backbone_digest,
            "start_from": job.earlier.identity if job.earlier else None,
        }
        return {key: digest(value) for key, value in settings.items()}

    def _start(self, engine: SupervisedTrainer) -> None:
        if distributed.on_first_process((self.job.folder / "last.pt").exists):
            self._load(engine, self.job.folder / "last.pt")
            log.info(f"Resuming after epoch {engine.state.epoch}.")
        self._started = time.monotonic(), engine.state.iteration
        self.job.audit.cache.report()
        log.info(f"Training on {engine.state.device}. Logs and checkpoints: {self.job.folder}")

    def _load(self, engine: SupervisedTrainer, path: Path) -> None:
        state, settings, network = distributed.on_first_process(lambda: _read(path)), self._settings, self.job.network
        if changed := [key for key in settings.keys() & state["settings"] if settings[key] != state["settings"][key]]:
            raise UserError(
                f"the run in {path.parent} differs from this one in: {', '.join(sorted(changed))}. "
                "Repeat its settings and data, or leave out --resume to start a new run."
            )
        self.history, self.best_epoch = state["history"], state["best_epoch"]
        self._validations = state.get("validations", [])  # format 1 kept none
        if self.best_epoch:
            self._best = distributed.on_first_process(lambda: _read(self._best_file()))
        network.load_state_dict(network.state_dict() | state["weights"])
        self.step.scaler.load_state_dict(state["scaler"] or self.step.scaler.state_dict())
        if self.step.average:
            self.step.average.other = [tensor.to(network.device) for tensor in state["unaveraged"]]
        if self.lr_scheduler:
            with warnings.catch_warnings(action="ignore"):  # about stepping the schedule before the optimiser
                for _ in self.history:  # replayed, because --epochs may have grown
                    self.lr_scheduler.step()
        engine.optimizer.load_state_dict(engine.optimizer.state_dict() | {"state": state["optimizer"]})
        engine.state.epoch, engine.state.iteration = len(self.history), len(self.history) * engine.state.epoch_length
        self._stop_if_done(engine)

    def _start_epoch(self, engine: SupervisedTrainer) -> None:
        self.job.batches.start(engine.state.epoch)
        self.step.begin_epoch(engine, self.history[-1] if self.history else None)
        self._began, self._loss, self._exams = time.monotonic(), torch.zeros((), device=engine.state.device), 0
        self._learning_rate = engine.optimizer.param_groups[0]["lr"]
        self._bar = progress(None, _title(engine), total=engine.state.epoch_length, unit="update")

    def _count(self, engine: SupervisedTrainer) -> None:
        if (output := engine.state.output)[0]["counts"]:
            self._loss += output[0]["loss"] * len(output)
            self._exams += len(output)
        self._bar.set_postfix_str(f"{self._time_left(engine)} left in all", refresh=False)
        self._bar.update()
        is_free = engine.state.device.type == "cpu" and distributed.world_size() == 1
        if (is_free or engine.state.iteration % _CHECK_EVERY == 0) and not math.isfinite(self._mean_loss()):
            self._diverge(engine)

    def _time_left(self, engine: SupervisedTrainer) -> str:
        state, (began, first) = engine.state, self._started
        pace = (time.monotonic() - began) / (state.iteration - first)
        return tqdm.format_interval(pace * (state.max_epochs * state.epoch_length - state.iteration))

    def _mean_loss(self) -> float:
        losses, exams = zip(*distributed.gather((self._loss.item(), self._exams)), strict=True)
        return sum(losses) / sum(exams)

    def _finish_epoch(self, engine: SupervisedTrainer) -> None:
        self._bar.close()
        epoch, scores = engine.state.epoch, {"train_loss": self._mean_loss()}
        self.history.append(row := {"epoch": epoch, **scores, "learning_rate": self._learning_rate})
        row |= self.step.notes(engine)
        self._stop_if_done(engine)
        if epoch == engine.state.max_epochs and self.validator.state.epoch != epoch:
            self.validator.run(epoch)
        if self.validator.state.epoch == epoch:
            scores |= {
                key: float(value) for key, value in self.validator.state.metrics.items() if isinstance(value, Real)
            }
        if not all(math.isfinite(scores.get(key, 0)) for key in ("train_loss", "val_loss", "val_auc")):
            self.history.pop()
            self._diverge(engine)
        row |= {key: value for key, value in scores.items() if math.isfinite(value)}
        row["seconds"] = round(time.monotonic() - self._began, 2)
        self._checkpoint(engine, row)
        engine.state.metrics |= scores | {"learning_rate": self._learning_rate}
        figures = "  ".join(f"{key} {value:.4f}" for key, value in scores.items())
        figures += "  (by cross-entropy)" if self.step.starter else ""
        best = "  best" if epoch == self.best_epoch else ""
        log.info(f"{_title(engine)}  {figures}  {row['seconds']:.0f} s, {self._time_left(engine)} left{best}")

    def _checkpoint(self, engine: SupervisedTrainer, row: Mapping[str, float]) -> None:
        network, outdated = self.job.network, self._best_file()
        frozen = {name for name, parameter in network.named_parameters() if not parameter.requires_grad}
        weights = {k: v.to("cpu", copy=True) for k, v in network.state_dict().items() if k not in frozen}
        if "val_auc" in row:
            self._validations.append(self.validation.logits)
        validated = (row for row in self.history if "val_auc" in row)
        if max(validated, key=lambda row: (row["val_auc"], -row["val_loss"]), default=None) is row:
            self.best_epoch, self._best = engine.state.epoch, {"weights": weights, "scores": self.validation.scores}
            _write(self._best_file(), self._best)
        state = {"history": self.history, "best_epoch": self.best_epoch, "validations": self._validations}
        state |= {"settings": self._settings, "weights": weights, "scaler": self.step.scaler.state_dict()}
        state["unaveraged"] = self.step.average.other if self.step.average else []
        _write(self.job.folder / "last.pt", state | {"optimizer": engine.optimizer.state_dict()["state"]})
        if self.best_epoch == engine.state.epoch and distributed.rank() == 0:
            outdated.unlink(missing_ok=True)

    def _stop_if_done(self, engine: SupervisedTrainer) -> None:
        """Under `stop_below`, as the knee paper's Algorithm 1 does, or past fewer epochs than a resumed run has had."""
        is_low = self.history[-1]["train_loss"] < (self.job.settings.stop_below or -math.inf)
        if is_low or engine.state.epoch > engine.state.max_epochs:
            engine.state.max_epochs = engine.state.epoch

    def _best_file(self) -> Path:
        return self.job.folder / f"best-{self.best_epoch}.pt"

    def _save(self, *, may_replace: bool) -> tuple[Model, Path]:
        self.job.network.load_state_dict(self.job.network.state_dict() | self._best["weights"])
        training = Training(best_epoch=self.best_epoch, history=self.history)
        model = publish.finish(self.job, self._best["scores"], self._validations, training)
        return model, publish.save(self.job, model, may_replace=may_replace)

    def _complete(self) -> None:
        model, bundle = distributed.on_first_process(lambda: self._save(may_replace=True))
        distributed.on_first_process(self._retire_earlier_runs)
        publish.announce(self.job, model, bundle)
        if bundle != self.job.target:
            raise UserError(
                f"the new model is unproven, so the one in {self.job.target} is unchanged. The new one is in "
                f"{bundle}. To have it replace the other, repeat the command with --resume true --accept unproven."
            )

    def _retire_earlier_runs(self) -> None:
        """Only the newest run can be resumed. One that never finished keeps its files, which no model holds."""
        (self.job.folder / _FINISHED).touch()
        for folder in (mark.parent for mark in self.job.folder.parent.glob(f"*/{_FINISHED}")):
            if folder.name < self.job.folder.name:
                for checkpoint in [*folder.glob("last.pt"), *folder.glob("best-[0-9]*.pt")]:
                    checkpoint.unlink(missing_ok=True)

    def _diverge(self, engine: SupervisedTrainer) -> None:
        has_model = distributed.on_first_process((self.job.target / "models/model.pt").exists)
        kept = [f"The model in {self.job.target} is unchanged."] if has_model else []
        if self.best_epoch:
            _, bundle = distributed.on_first_process(lambda: self._save(may_replace=False))
            kept.append(f"The best model before that, from epoch {self.best_epoch}, is in {bundle}.")
        raise UserError(
            f"the loss turned NaN or the network ran away in epoch {engine.state.epoch}, so training stopped. "
            f"{' '.join(kept) or 'No model was saved.'} Try a lower --learning_rate."
        )


def _title(engine: SupervisedTrainer) -> str:
    return f"Epoch {engine.state.epoch}/{engine.state.max_epochs}"


def _write(path: Path, state: Mapping[str, Any]) -> None:
    if distributed.rank() == 0:
        with replacing(path) as scratch, scratch.open("wb") as stream:
            torch.save(state, stream)


def _read(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # zipfile, pickle and torch each have their own kinds
        raise UserError(f"{path} is missing or damaged. Leave out --resume to start a new run.") from error
