"""From the best epoch to a trained bundle: calibrate, choose the threshold, describe the model and store it."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mskmri.config.context import normalised, plain
from mskmri.console import command, log, workflow_command
from mskmri.datasets.cohort import Cohort
from mskmri.datasets.records import SPLITS, canonical
from mskmri.files import file_sha256, read_json
from mskmri.model.decision import OperatingPoint
from mskmri.model.profile import profile_of
from mskmri.model.saving import save_model
from mskmri.model.trained import Model, without_downloads
from mskmri.networks.classifier import ExamClassifier
from mskmri.training.calibration import fit_calibration
from mskmri.training.validation import auc_of

_NEAR_CHANCE = 0.6


def starting_weights(network: ExamClassifier, earlier: Model | None) -> ExamClassifier:
    """`network`, with the weights of an `earlier` model if there is one."""
    if earlier is not None:
        earlier.load_into(network, earlier.network().state_dict())
    return network


class Publisher:
    """Writes `models/` into `output_dir`, which becomes a whole bundle, or else into `bundle_root`.

    Args:
        declared: the "network", "preprocessing" and "settings" as JSON.
        recipe: the training config's top-level entries. Those that differ from the bundle's train.json are stored.
        table: how the dataset was read, which evaluation repeats for the same table.
        earlier: the model that training started from. What it had seen counts as seen.
    """

    def __init__(
        self,
        network: ExamClassifier,
        cohort: Cohort,
        operating_point: OperatingPoint,
        *,
        bundle_root: str | os.PathLike,
        output_dir: str | os.PathLike | None,
        declared: Mapping[str, Any],
        recipe: Mapping[str, Any],
        table: Mapping[str, Any],
        earlier: Model | None = None,
    ) -> None:
        self.network, self.cohort, self.operating_point, self.earlier = network, cohort, operating_point, earlier
        self.source, self.target = Path(bundle_root), Path(output_dir or bundle_root)
        self.declared, self.recipe, self.table = declared, recipe, table

    def publish(
        self, target: Path, scores: torch.Tensor, labels: torch.Tensor, run: Mapping[str, Any], *, quietly: bool = False
    ) -> None:
        logits = self._calibrate(scores, labels)
        probabilities = logits.softmax(dim=1).numpy()
        decision = self.operating_point.fit(probabilities, labels.numpy())
        model = Model(self._description(run, logits, labels)).with_decision(decision)
        rows = [
            {"exam": e.record.exam, "series": e.record.series, "patient_id": e.record.patient, "split": e.record.split}
            | {"label": self.cohort.classes[e.record.label or 0], "fingerprint": e.facts.fingerprint}
            for e in self.cohort.entries
        ]
        had_model = (target / "models/model.pt").exists()
        save_model(target, self.source, model, self.network, rows, self._dataset())
        if not quietly:
            log.info(self._closing_message(model, run["best_epoch"], had_model))

    @torch.no_grad()
    def _calibrate(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        network, device = self.network.eval(), self.network.calibration.scale.device
        if network.flips or device.type == "cuda":  # validation had no flips, and on a GPU it had fewer bits
            exams = ((self.cohort.cache.pixels(e), torch.tensor([e.facts.lengths])) for e in self.cohort.part("val"))
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                scores = torch.cat([network.averaged_scores(x.transpose(0, 1).to(device).float(), n) for x, n in exams])
        network.fit_combination(scores.cpu(), labels)
        logits = network.combine(scores.to(device)).cpu()
        calibration = fit_calibration(logits, labels)
        network.calibration.load_state_dict(calibration.state_dict())
        return calibration(logits)

    def _description(self, run: Mapping[str, Any], logits: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        cohort, earlier = self.cohort, self.earlier.description if self.earlier else {}
        shipped = read_json(path) if (path := self.source / "configs/train.json").exists() else {}
        seen = {
            split: sorted(
                {e.facts.fingerprint for e in cohort.part(split)}.union(earlier.get("seen", {}).get(split, []))
            )
            for split in ("train", "val")
        }
        return {
            "classes": cohort.classes,
            **without_downloads(dict(self.declared)),
            "preprocessing": self._preprocessing(),
            "recipe": {key: value for key, value in self.recipe.items() if value != normalised(shipped.get(key))},
            "profile": profile_of([entry.facts for entry in cohort.part("train")], earlier.get("profile", {})),
            "training": {
                "exams": {split: cohort.counts(split) for split in SPLITS},
                "patients": {split: len({entry.record.group for entry in cohort.part(split)}) for split in SPLITS},
                "started_from": self.earlier and self.earlier.version,
                **run,
            },
            "validation": validation_summary(logits, labels),
            "seen": seen,
        }

    def _preprocessing(self) -> dict[str, Any]:
        """A model that was trained on named series prefers their contrasts, because a name need not hold elsewhere."""
        preprocessing, exams = copy.deepcopy(self.declared["preprocessing"]), self.cohort.part("train")
        rules = preprocessing.get("transforms", [{}])[0].get("rules")
        if rules and all(entry.record.series for entry in exams):
            used = Counter(entry.facts.contrast for entry in exams if entry.facts.contrast)
            rules["contrasts"] = list(dict.fromkeys([*dict(used.most_common()), *rules.get("contrasts", [])]))
        return preprocessing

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

    def _closing_message(self, model: Model, best_epoch: int, had_model: bool) -> str:
        listing, auc = self.cohort.listing, model.description["validation"]["auc"]
        source = Path(listing.source or "")
        data: list[object] = ["--dataset_dir", source if source.is_dir() else source.parent]
        data += ["--labels", source.name] if listing.layout == "table" and source.name != "labels.csv" else []
        data += [] if self.cohort.part("test") else ["--split", "val"]
        lines = [f"\nSaved epoch {best_epoch} in {self.target / 'models'}, with a validation AUC of {auc:.3f}."]
        if auc < _NEAR_CHANCE:
            lines.append(
                "That is near chance. If train_loss stood still, lower --learning_rate; else train for longer."
            )
        lines.append(f"It predicts {model.decision.describe(model.classes)}.")
        if had_model:
            lines.append(f"The earlier model is kept in {self.target / 'models/previous'}.")
        commands = [
            workflow_command(self.target, "evaluate", *data, "--output_dir", "eval"),
            workflow_command(self.target, "inference", "--dataset_dir", "EXAMS", "--output_dir", "predictions"),
            command("mskmri", "export", self.target),
        ]
        return "\n".join([*lines, "\n  ".join(["Next:", *commands])])


def validation_summary(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
    """Enough to choose another threshold later. The rows are sorted, so that none can be traced to its exam."""
    rows = sorted(zip(labels.tolist(), logits.softmax(dim=1).double().numpy().round(8).tolist(), strict=True))
    return {
        "auc": auc_of(logits, labels),
        "labels": [row[0] for row in rows],
        "probabilities": [row[1] for row in rows],
    }
