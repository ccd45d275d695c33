"""What a train.json's engines work on: the dataset, the starting weights, and the run's folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mskmri import distributed
from mskmri.config.settings import Settings
from mskmri.console import log
from mskmri.datasets.cache import ExamCache
from mskmri.datasets.cohort import Cohort, fit_for_training
from mskmri.datasets.findings import Labels, findings_of, output_names
from mskmri.datasets.layouts import list_dataset
from mskmri.datasets.loading import exam_loader
from mskmri.errors import UserError
from mskmri.files import remove_scratch
from mskmri.model import store
from mskmri.model.building import reads_whole_study, require_repeatable
from mskmri.model.decision import operating_points
from mskmri.model.trained import Model
from mskmri.networks.classifier import ExamClassifier, ModuleClassifier, for_findings
from mskmri.networks.speed import Speed
from mskmri.training.data import Augmentation, CachedExams, ExamBatches
from mskmri.training.embeddings import EmbeddingCache, frozen_digest
from mskmri.training.step import Scores

_VALIDATION_BATCH = 8


class TrainingJob:
    """Each part is made when it is first wanted, so the quick things fail before any exam is read."""

    network: ExamClassifier
    held_out: Collection[str] = ()  # see `Cohort`

    def __init__(self, settings: Settings, preprocessing: Callable, augmentation: Callable | None = None) -> None:
        self.settings, self.preprocessing = settings, require_repeatable(preprocessing)
        self.augmentation = Augmentation(augmentation) if augmentation else None
        self.source, self.target = Path(settings.bundle_root), Path(settings.output_dir or settings.bundle_root)
        self.earlier = Model.in_bundle(settings.start_from) if settings.start_from else None
        self.findings = findings_of(settings.classes, settings.findings)
        if self.earlier:
            _require_same_findings(self.findings, self.earlier)
        self.operating_points = operating_points(
            [finding.classes for finding in self.findings],
            settings.operating_point,
            settings.operating_class,
            settings.target_sensitivity,
        )
        layout: dict[str, Any] = settings.table | {
            "labels": settings.labels,
            "plane": settings.plane,
            "task": settings.task,
            "whole_study": reads_whole_study(settings.declared("preprocessing")),
        }
        self.listing = list_dataset(settings.dataset_dir, self.findings, cache_dir=settings.cache_dir, **layout)
        self.speed = Speed(compile=settings.compile)

    @cached_property
    def audit(self) -> Cohort:
        """The cohort, with whatever problems it has."""
        settings = self.settings
        cache = ExamCache(self.preprocessing, settings.declared("preprocessing"), settings.cache_dir, self.is_embedded)
        earlier = self.earlier.splits() if self.earlier else {}
        splitting: dict[str, Any] = {"seed": settings.seed, "shares": settings.split_shares, "earlier": earlier}
        splitting["held_out"] = self.held_out
        return Cohort(
            self.listing, cache, self.findings, accept=settings.accept, skip=settings.skip_unusable, **splitting
        )

    def starting_network(self, module: nn.Module) -> ExamClassifier:
        """`module` as a classifier on the device, with the weights of `start_from` if there are any."""
        self.is_wrapped = not isinstance(module, ExamClassifier)
        network = module if isinstance(module, ExamClassifier) else ModuleClassifier(module, len(self.settings.classes))
        for_findings(network, [len(finding.classes) for finding in self.findings])
        if self.settings.freeze_backbone and not network.encoders():
            raise UserError("--freeze_backbone needs a network that is built on mskmri.SliceEncoder.")
        if self.earlier:
            self.earlier.load_into(network, self.earlier.network().state_dict())
        network.familiarity = None
        self.network = self.speed.applied_to(network.to(self.settings.device))
        return self.network

    def cohort_for(self, network: Any) -> Cohort:
        """The cohort, if it can be trained on, and if the network takes its shortest exam."""
        cohort = fit_for_training(self.audit)
        if self.is_wrapped and cohort.entries:
            image = cohort.cache.pixels(min(cohort.entries, key=lambda entry: entry.facts.slices))[None]
            network.eval().try_on(image.float().to(network.device))
        return cohort

    @property
    def precision(self) -> torch.dtype | None:
        """A user's own network may convolve across few slices, whose gradient a CPU gets wrong in 16 bits."""
        return None if self.is_wrapped and self.network.device.type == "cpu" else self.settings.precision

    @cached_property
    def backbone_digest(self) -> str:
        return frozen_digest(self.network)

    @property
    def is_embedded(self) -> bool:
        """A frozen backbone needs to see each exam only once, unless augmentation changes it."""
        return self.settings.freeze_backbone and self.augmentation is None

    @cached_property
    def embeddings(self) -> EmbeddingCache | None:
        return EmbeddingCache(self.audit.cache, self.network, self.backbone_digest) if self.is_embedded else None

    def scores(self, network: ExamClassifier) -> Scores:
        return Scores(network, self.is_embedded)

    def dataset(self, cohort: Cohort, split: str) -> CachedExams:
        if self.embeddings:
            self.embeddings.fill(cohort.part(split), keep_pixels=split == "val")  # for the final, exact scores
        return CachedExams(cohort.part(split), cohort.cache, self.embeddings)

    def loader(self, dataset: Any, *, shuffle: bool) -> torch.utils.data.DataLoader:
        """Its batches are lists of items."""
        batches = ExamBatches(len(dataset), _VALIDATION_BATCH)
        if shuffle:
            batches = self.batches = ExamBatches(len(dataset), self.settings.batch_size, self.settings.seed)
        return exam_loader(dataset, batches=batches, device=self.settings.device, num_workers=self.settings.num_workers)

    @cached_property
    def folder(self) -> Path:
        """The newest run's, to resume, or else a new one. A run that is killed early is still the newest."""
        self.listing.checked()
        return distributed.on_first_process(self._choose_folder)

    def start(self, handlers: Sequence[Any]) -> None:
        """Before the trainer runs."""
        if not any(getattr(handler, "job", None) is self for handler in handlers):
            raise UserError(
                'train#handlers has lost mskmri.Run, which saves the model. Add yours as "+train#handlers".'
            )

    def _choose_folder(self) -> Path:
        store.require_room(self.target, self.source)
        remove_scratch(self.target, "models/.*", "runs/*/.*")
        runs = [path for path in self.target.glob("runs/*") if re.fullmatch(r"\d{8}-\d{6}-\d{6}", path.name)]
        folder = max(runs) if self.settings.resume and runs else self.target / "runs" / store.stamp()
        folder.mkdir(parents=True, exist_ok=True)
        if self.settings.resume and not (folder / "last.pt").exists():
            log.info(f"The newest run in {folder.parent} has finished no epoch, so training starts at the beginning.")
        return folder

    @property
    def log_dir(self) -> str | None:
        """None in all processes but the first, and while the config is only being inspected."""
        return str(self.folder) if self.listing.records and distributed.rank() == 0 else None


def _require_same_findings(findings: Sequence[Labels], earlier: Model) -> None:
    """Weights are copied by their place, so in another order each finding would start from another's head."""
    if len(findings) + len(earlier.findings) > 2 and output_names(findings) != output_names(earlier.label_columns):
        raise UserError(
            f"{earlier.bundle} is for {earlier.subject}. --start_from needs the same findings and classes, in that "
            "order. Leave out --findings, or --start_from."
        )
