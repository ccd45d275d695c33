"""From the best epoch to a trained bundle: calibrate, choose the threshold, describe the model and store it."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mskmri.config.context import normalised
from mskmri.config.migration import training_config
from mskmri.console import command, progress, workflow_command
from mskmri.datasets.cache import Entry
from mskmri.datasets.cohort import Cohort
from mskmri.datasets.records import SPLITS
from mskmri.errors import Cause
from mskmri.files import file_sha256, read_json
from mskmri.model import store
from mskmri.model.building import plain, without_downloads
from mskmri.model.decision import OperatingPoint
from mskmri.model.description import Description, Finding, Training, Validation
from mskmri.model.profile import profile_of, ranked_contrasts
from mskmri.model.proof import LEVEL, p_against_chance
from mskmri.model.saving import save_model
from mskmri.model.trained import Model
from mskmri.networks.classifier import ExamClassifier
from mskmri.networks.familiarity import summaries
from mskmri.spelling import canonical
from mskmri.training.calibration import fit_calibration
from mskmri.training.data import EmbeddingCache
from mskmri.training.familiarity import fit_familiarity
from mskmri.training.validation import auc_of

_MOST_FOR_FAMILIARITY = 1000  # exams; each costs one more pass through the backbone


def starting_weights(network: ExamClassifier, earlier: Model | None) -> ExamClassifier:
    """`network`, with the weights of an `earlier` model if there is one."""
    if earlier is not None:
        earlier.load_into(network, earlier.network().state_dict())
        network.familiarity = None
    return network


class Publisher:
    """Writes `models/` into `output_dir`, which becomes a whole bundle, or else into `bundle_root`.

    Args:
        finding: the name of what the labels say.
        declared: the "network", "preprocessing" and "settings" as JSON.
        recipe: the training config's top-level entries. Those that differ from the bundle's train.json are stored.
        table: how the dataset was read, which evaluation repeats for the same table.
        earlier: the model that training started from. What it had seen counts as seen.
        accept: with "unproven", such a model replaces one that is there.
    """

    def __init__(
        self,
        network: ExamClassifier,
        cohort: Cohort,
        operating_point: OperatingPoint,
        *,
        finding: str,
        bundle_root: str | os.PathLike,
        output_dir: str | os.PathLike | None,
        declared: Mapping[str, Any],
        recipe: Mapping[str, Any],
        table: Mapping[str, Any],
        earlier: Model | None = None,
        embeddings: EmbeddingCache | None = None,
        accept: Collection[str] | None = None,
    ) -> None:
        self.network, self.cohort, self.operating_point, self.earlier = network, cohort, operating_point, earlier
        self.source, self.target = Path(bundle_root), Path(output_dir or bundle_root)
        self.declared, self.recipe, self.table = declared, recipe, table
        self.finding, self.embeddings, self.accept = str(finding), embeddings, accept or ()

    @torch.no_grad()
    def finish(self, scores: torch.Tensor, epochs: Sequence[torch.Tensor], training: Training) -> Model:
        """Fit what the network still lacks, and describe it.

        Args:
            scores: of the validation exams, in the epoch that was kept.
            epochs: their logits in each epoch that this one was chosen from.
        """
        cohort, earlier, network = self.cohort, self.earlier, self.network.eval()
        patients = dict(zip(map(id, cohort.entries), cohort.groups(), strict=True))
        labels = torch.tensor([entry.record.label for entry in cohort.part("val")])
        kept = network.combine(scores.to(network.calibration.scale.device)).cpu()
        owners = [patients[id(entry)] for entry in cohort.part("val")]
        p = p_against_chance(torch.stack([kept, *epochs]).numpy(), labels.numpy(), owners)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits = self._calibrate(scores, labels)
            self._fit_familiarity(patients)
        validation = validation_summary(logits, labels, p)
        calibration = {key: value.tolist() for key, value in network.calibration.state_dict().items()}
        decision = self.operating_point.fit(*validation.arrays())

        training.exams = {split: cohort.counts(split) for split in SPLITS}
        training.patients = {split: len({entry.record.group for entry in cohort.part(split)}) for split in SPLITS}
        training.started_from = earlier.version if earlier else None
        profile = profile_of([e.facts for e in cohort.part("train")], earlier.description.profile if earlier else {})
        meta, shipped = read_json(self.source / "configs/metadata.json"), training_config(self.source)
        description = Description(
            name=meta["name"],
            version=meta["version"],
            findings=[Finding(self.finding, cohort.classes, decision, calibration, validation)],
            settings=self.declared["settings"],
            network=without_downloads(self.declared["network"]),
            preprocessing=self._preprocessing(profile),
            recipe={key: value for key, value in self.recipe.items() if value != normalised(shipped.get(key))},
            profile=profile,
            training=training,
            seen={split: self._seen(split) for split in ("train", "val")},
        )
        return Model(description, None, self._dataset(), list(map(self._split_row, cohort.entries)))

    def save(self, model: Model, aside: Path, *, may_replace: bool = True) -> Path:
        """Into the target or, if a model there must stay, into `aside`. Returns which."""
        may_replace = may_replace and (model.finding.is_proven or Cause.UNPROVEN in self.accept)
        with store.locked(self.target):
            target = aside if not may_replace and (self.target / "models/model.pt").exists() else self.target
            save_model(target, self.source, model, self.network)
        return target

    def _inputs(self, entry: Entry) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Slices, their feature maps, and the lengths."""
        device, lengths = self.network.calibration.scale.device, torch.tensor([entry.facts.lengths])
        slices = self.cohort.cache.pixels(entry).transpose(0, 1).to(device).float()
        maps = self.embeddings.maps(entry).to(device) if self.embeddings else self.network.features(slices, lengths)
        return slices, maps, lengths

    def _calibrate(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        network, device = self.network, self.network.calibration.scale.device
        if network.flips or device.type == "cuda":  # validation had no flips, and on a GPU it had fewer bits
            scores = torch.cat([network.averaged_scores(*self._inputs(entry)) for entry in self.cohort.part("val")])
        network.fit_combination(scores.cpu(), labels)
        logits = network.combine(scores.to(device)).cpu()
        calibration = fit_calibration(logits, labels)
        network.calibration.load_state_dict(calibration.state_dict())
        return calibration(logits)

    def _fit_familiarity(self, patients: Mapping[int, int]) -> None:
        entries = self.cohort.part("train") + self.cohort.part("val")
        entries = entries[:: -(-len(entries) // _MOST_FOR_FAMILIARITY)]
        rows = [summaries(*self._inputs(entry)) for entry in progress(entries, "Learning what is familiar")]
        owners = [patients[id(entry)] for entry in entries for _ in entry.facts.lengths]
        familiarity = fit_familiarity([torch.cat(view).cpu() for view in zip(*rows, strict=True)], owners)
        self.network.familiarity = familiarity.to(self.network.calibration.scale.device)

    def _seen(self, split: str) -> list[str]:
        own = {entry.facts.fingerprint for entry in self.cohort.part(split)}
        return sorted(own | (self.earlier.seen(split) if self.earlier else set()))

    def _preprocessing(self, profile: Mapping[str, Any]) -> dict[str, Any]:
        """From now on the loader prefers the contrasts that the model has learned."""
        preprocessing = copy.deepcopy(self.declared["preprocessing"])
        if rules := preprocessing.get("transforms", [{}])[0].get("rules"):
            named = all(entry.record.series for entry in self.cohort.part("train"))
            rules["contrasts"] = ranked_contrasts(rules.get("contrasts", []), profile, named=named)
        return preprocessing

    def _split_row(self, entry: Entry) -> dict[str, Any]:
        record = entry.record
        names = {"exam": record.exam, "series": record.series, "patient_id": record.patient, "split": record.split}
        return names | {"label": self.cohort.classes[record.label or 0], "fingerprint": entry.facts.fingerprint}

    def _dataset(self) -> dict[str, Any]:
        source = Path(self.cohort.listing.source or "").resolve()
        earlier = self.earlier.dataset.get("patients", {}) if self.earlier else {}
        patients = {
            split: {canonical(e.record.patient) for e in self.cohort.part(split) if e.record.patient}
            for split in ("train", "val")
        }
        return {
            "source": str(source),
            "sha256": file_sha256(source) if source.is_file() else None,
            **plain(self.table),
            "patients": {split: sorted(ids.union(earlier.get(split, []))) for split, ids in patients.items()},
        }

    def closing_message(self, model: Model, bundle: Path) -> str:
        listing, finding = self.cohort.listing, model.finding
        source = Path(listing.source or "")
        data: list[object] = ["--dataset_dir", source if source.is_dir() else source.parent]
        data += ["--labels", source.name] if listing.layout == "table" and source.name != "labels.csv" else []
        data += [] if self.cohort.part("test") else ["--split", "val"]
        data += ["--accept", ",".join(sorted(self.cohort.accepted))] if self.cohort.accepted else []
        lines = [f"\nSaved epoch {model.description.training.best_epoch} in {bundle / 'models'}.", verdict(finding)]
        lines.append(f"Its reports call the finding: {finding.name}. Training takes another name as --finding.")
        if store.earlier_models(bundle):
            lines.append(f"Earlier models are kept in {bundle / 'models/previous'}.")
        commands = [workflow_command(bundle, "evaluate", *data, "--output_dir", "eval")]
        if finding.is_proven:
            commands.append(
                workflow_command(bundle, "inference", "--dataset_dir", "EXAMS", "--output_dir", "predictions")
            )
            commands.append(command("mskmri", "export", bundle))
        return "\n".join([*lines, "\n  ".join(["Next:", *commands])])


def verdict(finding: Finding) -> str:
    """What validation says of a model, with the counts behind it."""
    probabilities, labels = finding.validation.arrays()
    called, lines = finding.decision(probabilities), []
    if finding.is_proven:
        lines.append(f"On {len(labels)} validation exams its AUC is {finding.validation.auc:.3f}.")
    else:
        lines.append(
            f"It is UNPROVEN: on {len(labels)} validation exams, shuffled labels do as well in "
            f"{finding.validation.p_against_chance:.0%} of tries, and proof needs {LEVEL:.1%} or fewer. It can be "
            "evaluated, but scores nothing else without --accept unproven. Add exams or train for longer; if "
            "train_loss stood still, lower --learning_rate."
        )
    lines.append(f"It predicts {finding.rule}. On validation:")
    for number, name in list(enumerate(finding.classes))[len(finding.classes) == 2 :]:
        right = (called == number) == (labels == number)
        rates = [_counted(right[(labels == number) == present]) for present in (True, False)]
        lines.append(f"  {name}: sensitivity {rates[0]}, specificity {rates[1]}")
    return "\n".join(lines)


def _counted(right: np.ndarray) -> str:
    return f"{right.mean():.2f} ({right.sum()} of {len(right)})"


def validation_summary(logits: torch.Tensor, labels: torch.Tensor, p: float) -> Validation:
    rows = sorted(zip(labels.tolist(), logits.softmax(dim=1).double().numpy().round(8).tolist(), strict=True))
    return Validation(auc_of(logits, labels), [row[0] for row in rows], [row[1] for row in rows], p)
