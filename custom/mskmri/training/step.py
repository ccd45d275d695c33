"""One update from a batch of exams of different lengths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from monai.engines import IterationEvents, SupervisedTrainer
from torch import nn

from mskmri.networks.classifier import ExamClassifier
from mskmri.training.data import ExamBatches
from mskmri.transforms.augment import RandSliceAugment

_CPU_ACTIVATION_BYTES = 4 * 2**30
_GPU_ACTIVATION_SHARE = 0.5  # of the card; the rest is for weights, optimiser state and workspace

Batch = Sequence[dict[str, Any]]


class Scores(nn.Module):
    """What the loss sees of an `ExamClassifier`: (B, P, K), before calibration.

    Args:
        embedded: the input is feature maps, not slices.
        compile: `torch.compile` the backbone.
    """

    def __init__(self, network: ExamClassifier, embedded: bool = False, compile: bool = False) -> None:
        super().__init__()
        self.network, self.embedded = network, embedded
        for encoder in network.encoders() if compile else ():
            encoder.compile_backbone()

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


def summed_loss(loss: Callable, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The mean over exams of the sum over a network's P outputs."""
    return loss(scores.flatten(0, 1), labels[:, None].expand(scores.shape[:2]).flatten()).mean() * scores.shape[1]


def pack(batch: Batch, device: torch.device, non_blocking: bool = True, augment: Callable | None = None) -> tuple:
    """A `prepare_batch`: the exams end to end, their labels, and their lengths, which stay on the CPU."""
    stacks: list[torch.Tensor] = []
    for item in batch:
        image = item["image"].to(device, non_blocking=non_blocking)
        stacks += augment(image, item) if augment else [image.float()]
    labels = torch.tensor([item["label"] for item in batch]).to(device, non_blocking=non_blocking)
    lengths = torch.tensor([item["lengths"] for item in batch])
    return torch.cat(stacks) if len(stacks) > 1 else stacks[0], labels, (lengths,), {}


class PackedStep:
    """An `iteration_update` that makes one update from one batch, in as many passes as memory calls for.

    Every exam counts the same however the batch is divided, also in a short last batch. Nothing here waits for the
    GPU. `engine.state.output` has the batch's summed "loss" and the number of "exams".

    Args:
        network: the classifier inside the engine's `Scores`.
        augmentation: drawn for each exam from the seed, the epoch and the exam, whichever process has it.
        precision: the autocast type, if any.
        slices_per_pass: by default, from the memory that one slice takes. A longer exam is recomputed in chunks in
            the backward pass.
    """

    def __init__(
        self,
        network: ExamClassifier,
        batches: ExamBatches,
        *,
        augmentation: RandSliceAugment | None = None,
        precision: torch.dtype | None = None,
        slices_per_pass: int | None = None,
    ) -> None:
        self.network, self.batches, self.augmentation = network, batches, augmentation
        self.precision, self.slices_per_pass = precision, slices_per_pass
        self.scaler = torch.amp.GradScaler(enabled=precision == torch.float16)

    def __call__(self, engine: SupervisedTrainer, batch: Batch) -> dict[str, Any]:
        device, weight = engine.state.device, self.batches.exam_weight(engine.state.iteration)
        self.slices_per_pass = self.slices_per_pass or self._fitting_slices(device)
        for encoder in self.network.encoders():
            encoder.recompute_above = self.slices_per_pass
        engine.network.train()
        engine.optimizer.zero_grad()
        passes = list(self._passes(batch))
        total = torch.zeros((), device=device)
        for exams in passes:
            packed, labels, lengths, _ = pack(exams, device, augment=self.augmentation and self._augment)
            with getattr(engine.network, "no_sync", nullcontext)() if exams is not passes[-1] else nullcontext():
                with self._autocast(device):
                    scores = engine.inferer(packed, engine.network, *lengths)
                loss = summed_loss(engine.loss_function, scores.float(), labels) * len(exams)
                self.scaler.scale(loss * weight).backward()
            total += loss.detach() * (weight > 0)
        engine.state.output = {"loss": total, "exams": len(batch) * (weight > 0)}
        engine.fire_event(IterationEvents.BACKWARD_COMPLETED)
        self.scaler.step(engine.optimizer)
        self.scaler.update()
        engine.fire_event(IterationEvents.MODEL_COMPLETED)
        return engine.state.output

    def _autocast(self, device: torch.device) -> Any:
        return torch.autocast(device.type, self.precision) if self.precision else nullcontext()

    def _augment(self, image: torch.Tensor, item: dict[str, Any]) -> list[torch.Tensor]:
        assert self.augmentation is not None
        random = self.batches.random(2, item["index"])
        return [
            self.augmentation(plane.transpose(0, 1), random).transpose(0, 1) for plane in image.split(item["lengths"])
        ]

    def _passes(self, batch: Batch) -> Iterator[Batch]:
        limit = self.slices_per_pass or 0
        if any(encoder.uses_exam_statistics() for encoder in self.network.encoders()):
            limit = 0
        start = slices = 0
        for end, item in enumerate(batch):
            if end > start and slices + len(item["image"]) > limit:
                yield batch[start:end]
                start, slices = end, 0
            slices += len(item["image"])
        yield batch[start:]

    def _fitting_slices(self, device: torch.device) -> int:
        """From the bytes that the backward pass keeps of one slice."""
        encoder = self.network.encoders()[0].eval()
        weights = {parameter.numel() for parameter in encoder.parameters()}
        kept: dict[int, torch.Tensor] = {}

        def keep(tensor: torch.Tensor) -> None:
            if tensor.numel() not in weights or tensor.shape[0] == 1:  # not a weight, or autocast's copy of one
                kept[tensor.data_ptr()] = tensor

        with self._autocast(device), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
            if not encoder.freeze:
                encoder.embed(encoder.maps(torch.zeros(1, 1, encoder.image_size, encoder.image_size, device=device)))
        per_slice = max(2**22, sum(tensor.nbytes for tensor in kept.values()))
        kept.clear()
        if device.type != "cuda":
            return max(1, _CPU_ACTIVATION_BYTES // per_slice)
        return max(1, int(torch.cuda.get_device_properties(device).total_memory * _GPU_ACTIVATION_SHARE / per_slice))
