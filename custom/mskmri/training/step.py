"""One update, or one validation step, from a batch of exams of different lengths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from monai.data import MetaTensor
from monai.engines import IterationEvents, SupervisedTrainer, Workflow
from torch import nn

from mskmri.networks.classifier import ExamClassifier
from mskmri.networks.speed import slices_that_fit, uses_exam_statistics

if TYPE_CHECKING:
    from mskmri.training.job import TrainingJob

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
        return self.network.scores(packed if self.embedded else self.network.features(packed, lengths), lengths)


def parameter_groups(network: ExamClassifier, learning_rate: float, backbone_factor: float = 1.0) -> list[dict]:
    """The trainable parameters, with the backbone's learning rate at `backbone_factor` times that of the rest."""
    inside = {id(parameter) for encoder in network.encoders() for parameter in encoder.parameters()}
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trainable if id(p) not in inside], "lr": learning_rate},
        {"params": [p for p in trainable if id(p) in inside], "lr": learning_rate * backbone_factor},
    ]


def mixed_precision(device: torch.device | str) -> torch.dtype | None:
    """bfloat16 on a card that has it, float16 on an older one, and none on a CPU."""
    if torch.device(device).type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def autocast(device: torch.device, precision: torch.dtype | None) -> Any:
    return nullcontext() if precision in (None, torch.float32) else torch.autocast(device.type, precision)


def summed_loss(loss: Callable, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The mean over exams of the sum over a network's P outputs."""
    return loss(scores.flatten(0, 1), labels[:, None].expand(scores.shape[:2]).flatten()).mean() * scores.shape[1]


def pack(batch: Batch, device: torch.device, augment: Callable | None = None) -> tuple[torch.Tensor, ...]:
    """The exams' slices or maps one after another, their labels, and their lengths, which stay on the CPU."""
    stacks, lengths = [], []
    for item in batch:
        if "maps" in item:
            planes = item["maps"].to(device, non_blocking=True).split(item["lengths"])
        else:
            planes = item["image"].to(device, non_blocking=True).float().split(item["lengths"], dim=1)
            planes = [(augment(plane, item) if augment else plane).transpose(0, 1) for plane in planes]
        stacks += planes
        lengths.append([len(plane) for plane in planes])
    labels = torch.tensor([item["label"] for item in batch]).to(device, non_blocking=True)
    return torch.cat(stacks) if len(stacks) > 1 else stacks[0], labels, torch.tensor(lengths)


def hand_over(engine: Workflow, batch: Batch, logits: torch.Tensor, labels: torch.Tensor, **shared: Any) -> list[dict]:
    """Give the engine a dictionary for each exam, as MONAI's own steps do after decollating."""
    engine.state.output = []
    for item, pred, label in zip(batch, logits.detach().float(), labels, strict=True):
        meta = {"filename_or_obj": item["name"]}
        image = MetaTensor(item.get("image", torch.empty(0)), meta=meta)
        engine.state.output.append({"image": image, "image_meta_dict": meta, "pred": pred, "label": label, **shared})
    engine.state.batch = [dict(output) for output in engine.state.output]
    engine.fire_event(IterationEvents.MODEL_COMPLETED)
    return engine.state.output


class PackedStep:
    """An `iteration_update` that makes one update from one batch, in as many passes as memory calls for.

    Every exam counts the same however the batch is divided, also in a short last batch. Nothing here waits for the
    GPU. The output has each exam's logits as "pred", its "label", and the batch's mean "loss".
    """

    def __init__(self, job: TrainingJob) -> None:
        self.job, self.precision, self.slices_per_pass = job, job.settings.precision, job.settings.slices_per_pass
        self.scaler = torch.amp.GradScaler(enabled=self.precision == torch.float16)

    def __call__(self, engine: SupervisedTrainer, batch: Batch) -> list[dict]:
        device, network = engine.state.device, self.job.network
        weight = self.job.batches.exam_weight(engine.state.iteration)
        if self.slices_per_pass is None:
            with autocast(device, self.precision):
                self.slices_per_pass = slices_that_fit(network)
        self.job.speed.recompute_above = self.slices_per_pass
        engine.network.train()
        engine.optimizer.zero_grad()
        passes, results = list(self._passes(batch, 0 if uses_exam_statistics(network) else self.slices_per_pass)), []
        for exams in passes:
            packed, labels, lengths = pack(exams, device, self._augment if self.job.augmentation else None)
            with getattr(engine.network, "no_sync", nullcontext)() if exams is not passes[-1] else nullcontext():
                with autocast(device, self.precision):
                    scores = engine.inferer(packed, engine.network, lengths).float()
                loss = summed_loss(engine.loss_function, scores, labels) * len(exams)
                self.scaler.scale(loss * weight).backward()
            results.append((network.combine(scores.detach()), labels, loss.detach()[None]))
        engine.fire_event(IterationEvents.BACKWARD_COMPLETED)
        self.scaler.step(engine.optimizer)
        self.scaler.update()
        logits, labels, losses = map(torch.cat, zip(*results, strict=True))
        return hand_over(engine, batch, logits, labels, loss=losses.sum() / len(batch), counts=weight > 0)

    def _augment(self, stack: torch.Tensor, item: dict[str, Any]) -> torch.Tensor:
        """Drawn from the seed, the epoch and the exam, whichever process has it."""
        assert self.job.augmentation is not None
        return self.job.augmentation(stack, int(self.job.batches.random(2, item["index"]).integers(2**31)))

    @staticmethod
    def _passes(batch: Batch, limit: int) -> Iterator[Batch]:
        start = slices = 0
        for end, item in enumerate(batch):
            if end > start and slices + sum(item["lengths"]) > limit:
                yield batch[start:end]
                start, slices = end, 0
            slices += sum(item["lengths"])
        yield batch[start:]
