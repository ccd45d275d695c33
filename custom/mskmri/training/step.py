"""One update, or one validation step, from a batch of exams of different lengths."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from monai.data import MetaTensor
from monai.engines import IterationEvents, SupervisedTrainer, Workflow
from torch import nn

from mskmri import distributed
from mskmri.devices import autocast
from mskmri.networks.classifier import ExamClassifier, ModuleClassifier
from mskmri.networks.heads import RunningCentre
from mskmri.networks.speed import slices_that_fit, uses_exam_statistics
from mskmri.training.average import WeightAverage
from mskmri.training.findings import FindingsLoss, as_classes, as_tensor

if TYPE_CHECKING:
    from mskmri.training.job import TrainingJob

_STUCK_ABOVE = 0.75  # of the loss of guessing
_SMALLER_ON_A_CPU = 4  # there, memory that a large pass frees goes back to the system, and is slow to get again
_CENTRE_WEIGHT = 0.03  # of each exam

Batch = Sequence[dict[str, Any]]


class Scores(nn.Module):
    """What the loss sees of an `ExamClassifier`: (B, P, K), before calibration.

    Args:
        embedded: the input is feature maps, not slices.
    """

    def __init__(self, network: ExamClassifier, embedded: bool = False) -> None:
        super().__init__()
        self.network, self.embedded = network, embedded

    def forward(self, packed: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        maps = packed if self.embedded else self.network.features(packed, lengths)
        if isinstance(self.network, ModuleClassifier) or maps.is_meta:
            return self.network.scores(maps, lengths)
        with torch.autocast(maps.device.type, enabled=False):  # a head costs little, and 16 bits would tie its scores
            return self.network.scores(maps.float(), lengths)


def parameter_groups(network: ExamClassifier, learning_rate: float, backbone_factor: float = 1.0) -> list[dict]:
    """The trainable parameters, with the backbone's learning rate at `backbone_factor` times that of the rest."""
    inside = {id(parameter) for encoder in network.encoders() for parameter in encoder.parameters()}
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trainable if id(p) not in inside], "lr": learning_rate},
        {"params": [p for p in trainable if id(p) in inside], "lr": learning_rate * backbone_factor},
    ]


def pack(batch: Batch, device: torch.device, augment: Callable | None = None) -> tuple[torch.Tensor, ...]:
    """The exams' slices or maps one after another, and their labels and lengths, which stay on the CPU."""
    stacks, lengths = [], []
    for item in batch:
        if "maps" in item:
            planes = item["maps"].to(device, non_blocking=True).split(item["lengths"])
        else:
            planes = item["image"].to(device, non_blocking=True).float().split(item["lengths"], dim=1)
            planes = [augment(plane, item, i) for i, plane in enumerate(planes)] if augment else planes
            planes = [plane.transpose(0, 1) for plane in planes]
        planes = [plane for i, plane in enumerate(planes) if i not in item.get("dropped", ())]
        stacks += planes
        lengths.append([len(plane) for plane in planes])
    padded = [own + [0] * (max(map(len, lengths)) - len(own)) for own in lengths]
    labels = as_tensor([item["labels"] for item in batch])
    return torch.cat(stacks) if len(stacks) > 1 else stacks[0], labels, torch.tensor(padded)


def hand_over(engine: Workflow, batch: Batch, logits: torch.Tensor, labels: torch.Tensor, **shared: Any) -> list[dict]:
    """Give the engine a dictionary for each exam, as MONAI's own steps do after decollating."""
    engine.state.output, classes = [], as_classes(labels).squeeze(1).to(logits.device, non_blocking=True)
    for item, pred, label in zip(batch, logits.detach().float(), classes, strict=True):
        meta = {"filename_or_obj": item["name"]}
        image = MetaTensor(item.get("image", torch.empty(0)), meta=meta)
        engine.state.output.append({"image": image, "image_meta_dict": meta, "pred": pred, "label": label, **shared})
    engine.state.batch = [dict(output) for output in engine.state.output]
    engine.fire_event(IterationEvents.MODEL_COMPLETED)
    return engine.state.output


class Step:
    """What `Run` needs of an `iteration_update`, with nothing to keep or to say."""

    scaler = torch.amp.GradScaler(enabled=False)
    average: WeightAverage | None = None
    starter: FindingsLoss | None = None  # followed in place of the loss during this epoch

    def begin_epoch(self, engine: SupervisedTrainer, last: Mapping[str, float] | None) -> None:
        """`last` is the history's latest row."""

    def notes(self, engine: SupervisedTrainer) -> dict[str, float]:
        """For the history of the epoch that has just ended."""
        return {}


class PackedStep(Step):
    """An `iteration_update` that makes one update from one batch, in as many passes as memory calls for.

    Every exam counts the same however the batch is divided, also in a short last batch. Nothing here waits for the
    GPU. The output has each exam's logits as "pred", its "label", and the batch's mean "loss".
    """

    def __init__(self, job: TrainingJob) -> None:
        self.job, self.slices_per_pass = job, job.settings.slices_per_pass
        self.scaler = torch.amp.GradScaler(enabled=job.settings.precision == torch.float16)
        self.loss: FindingsLoss | None = None

    def begin_epoch(self, engine: SupervisedTrainer, last: Mapping[str, float] | None) -> None:
        """A loss gives way to its `starter` in the first epoch, and after any that did little better than guess."""
        starter = getattr(engine.loss_function, "starter", None)
        is_stuck = starter and (last is None or last["train_loss"] > _STUCK_ABOVE * last["loss_of_guessing"])
        self.starter = FindingsLoss(starter, self.job.network.sizes, engine.state.device) if is_stuck else None

    def notes(self, engine: SupervisedTrainer) -> dict[str, float]:
        if not (self.loss and getattr(engine.loss_function, "starter", None)):
            return {}
        labels = as_tensor([entry.record.labels for entry in self.job.audit.part("train")])
        guessing = self.loss(torch.zeros(len(labels), *self._shape, device=engine.state.device), labels).item()
        return {"loss_of_guessing": guessing, "followed_cross_entropy": int(self.starter is not None)}

    @cached_property
    def average(self) -> WeightAverage | None:  # type: ignore[override]
        decay = self.job.settings.average_weights
        return WeightAverage(self.job.network, decay) if decay else None

    def __call__(self, engine: SupervisedTrainer, batch: Batch) -> list[dict]:
        place = (engine.state.iteration - 1) % len(self.job.batches)
        if self.average and place == 0:
            self.average.swap()
        output = self._update(engine, [item | {"dropped": self._dropped(item)} for item in batch])
        if self.average:
            self.average.update(engine.state.iteration)
            if place == len(self.job.batches) - 1:
                self.average.swap()
        return output

    def _update(self, engine: SupervisedTrainer, batch: Batch) -> list[dict]:
        device, network = engine.state.device, self.job.network
        self.loss = self.loss or FindingsLoss(engine.loss_function, network.sizes, device)
        weight = self.job.batches.exam_weight(engine.state.iteration)
        self.job.speed.recompute_above = self.slices_per_pass = self.slices_per_pass or self._slices_that_fit(device)
        engine.network.train()
        engine.optimizer.zero_grad()
        passes, results = list(self._passes(batch, device)), []
        for exams in passes:
            packed, labels, lengths = pack(exams, device, self._augment if self.job.augmentation else None)
            with getattr(engine.network, "no_sync", nullcontext)() if exams is not passes[-1] else nullcontext():
                with autocast(device, self.job.precision):
                    scores = engine.inferer(packed, engine.network, lengths).float()
                loss, self._shape = self.loss(scores, labels) * len(exams), scores.shape[1:]
                followed = self.starter(scores, labels) * len(exams) if self.starter else loss
                self.scaler.scale(followed * weight).backward()
            results.append((network.combine(scores.detach()), labels, loss.detach()[None]))
        engine.fire_event(IterationEvents.BACKWARD_COMPLETED)
        with self._warming_up(engine):
            self.scaler.step(engine.optimizer)
        self.scaler.update()
        self._recentre(engine.state.iteration, counts=weight > 0)
        logits, labels, losses = map(torch.cat, zip(*results, strict=True))
        return hand_over(engine, batch, logits, labels, loss=losses.sum() / len(batch), counts=weight > 0)

    def _recentre(self, iteration: int, counts: bool) -> None:
        """Once for each update, over all its passes and processes."""
        weight = max(1 / iteration, 1 - (1 - _CENTRE_WEIGHT) ** self.job.batches.batch_size)
        for module in self.job.network.modules():
            if isinstance(module, RunningCentre):
                distributed.summed(module.seen.mul_(counts))
                module.update(weight)

    @contextmanager
    def _warming_up(self, engine: SupervisedTrainer) -> Iterator[None]:
        """For the first `warm_up` epochs, the learning rates rise in a line to what the schedule gives.

        While the starter is followed they are at most `start_rate`: a head that knows nothing yet gives only noise as
        a gradient, and large steps along that erase what the backbone has learned.
        """
        limit = self.job.settings.start_rate if self.starter else None
        updates, groups = (self.job.settings.warm_up or 0) * len(self.job.batches), engine.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = min(group["lr"], limit or math.inf) * min(1, engine.state.iteration / max(1, updates))
        yield
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def _dropped(self, item: dict[str, Any]) -> list[int]:
        """The series that this exam goes without in this epoch. It always keeps one."""
        if not (item["is_study"] and self.job.settings.series_dropout):
            return []
        draws = self.job.batches.random(3, item["index"]).random(len(item["lengths"]))
        return [i for i, draw in enumerate(draws) if draw < min(self.job.settings.series_dropout, draws.max())]

    def _augment(self, stack: torch.Tensor, item: dict[str, Any], series: int) -> torch.Tensor:
        """Drawn from the seed, the epoch and the exam, whichever process has it."""
        assert self.job.augmentation is not None
        return self.job.augmentation(stack, int(self.job.batches.random(2, item["index"], series).integers(2**31)))

    def _slices_that_fit(self, device: torch.device) -> int:
        with autocast(device, self.job.precision):
            return slices_that_fit(self.job.network)

    def _passes(self, batch: Batch, device: torch.device) -> Iterator[Batch]:
        limit = 0 if uses_exam_statistics(self.job.network) else self.job.speed.recompute_above
        if device.type == "cpu" and self.job.settings.slices_per_pass is None:
            limit //= _SMALLER_ON_A_CPU
        start = slices = 0
        for end, item in enumerate(batch):
            if end > start and slices + sum(item["lengths"]) > limit:
                yield batch[start:end]
                start, slices = end, 0
            slices += sum(item["lengths"])
        yield batch[start:]
