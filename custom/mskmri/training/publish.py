"""From the best epoch to a trained bundle: calibrate, choose the threshold, describe the model and store it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from mskmri.config.migration import own_config
from mskmri.console import command, log, progress, workflow_command
from mskmri.datasets.cache import Entry
from mskmri.datasets.records import SPLITS
from mskmri.datasets.shortcuts import Shortcuts
from mskmri.devices import exact_float32
from mskmri.errors import Cause
from mskmri.files import read_json
from mskmri.model import store
from mskmri.model.building import component_name, without_downloads
from mskmri.model.description import Description, Finding, Training, Validation
from mskmri.model.profile import profile_of, ranked_contrasts
from mskmri.model.proof import p_against_chance
from mskmri.model.saving import is_template, save_model
from mskmri.model.trained import Model
from mskmri.model.verdicts import verdicts
from mskmri.networks.familiarity import summaries
from mskmri.training.calibration import fit_calibration
from mskmri.training.familiarity import fit_familiarity
from mskmri.training.findings import UNKNOWN, as_classes, as_tensor, auc_of, known
from mskmri.training.job import TrainingJob
from mskmri.training.provenance import dataset_facts, split_rows

_MOST_FOR_FAMILIARITY = 1000  # exams; each costs one more pass through the backbone
_HEADLINE = ("plane", "task", "backbone", "image_size", "freeze_backbone", "epochs", "learning_rate", "seed")


@torch.no_grad()
def finish(job: TrainingJob, scores: torch.Tensor, epochs: Sequence[torch.Tensor], training: Training) -> Model:
    """Fit what the job's network still lacks, and describe it.

    Args:
        scores: of the validation exams, in the epoch that was kept.
        epochs: their logits in each epoch that this one was chosen from.
    """
    cohort, network, val = job.audit, job.network.eval(), job.audit.part("val")
    labels, sizes, findings = as_tensor([entry.record.labels for entry in val]), network.sizes, []
    tried = torch.stack([network.combine(scores.to(network.device)).cpu(), *epochs])
    job.speed.fixed = True
    with exact_float32():
        logits = _final_logits(job, scores, labels)
        training.unfamiliarity = _fit_familiarity(job)
    for i, (own, classes, rows) in enumerate(known(torch.cat([logits[None], tried]), labels, sizes)):
        p = p_against_chance(own[1:].numpy(), classes.numpy(), [val[row].group for row in rows])
        calibration = fit_calibration(own[0], classes)
        network.calibrations()[i].load_state_dict(calibration.state_dict())
        validation = validation_summary(calibration(own[0]), classes, p, cohort.shortcuts[i])
        values = {key: value.tolist() for key, value in calibration.state_dict().items()}
        name = job.findings[i].column if len(sizes) > 1 else job.settings.finding
        decision = job.operating_points[i].fit(*validation.arrays())
        findings.append(Finding(str(name), job.findings[i].classes, decision, values, validation))
    return Model(_description(job, findings, training), None, dataset_facts(job), split_rows(job))


def save(job: TrainingJob, model: Model, *, may_replace: bool) -> Path:
    """Into the job's target or, if a model there must stay, into the run's folder. Returns which."""
    may_replace = may_replace and (model.is_proven or Cause.UNPROVEN in job.settings.accept)
    with store.locked(job.target):
        target = job.folder / "bundle" if not may_replace and (job.target / "models/model.pt").exists() else job.target
        config = None if is_template(target) else own_config(job.source) | model.description.recipe
        save_model(target, job.source, model, job.network, config)
    return target


def _inputs(job: TrainingJob, entry: Entry) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Slices, their feature maps, and the lengths."""
    device, lengths = job.network.device, torch.tensor([entry.facts.lengths])
    slices = job.audit.cache.pixels(entry).transpose(0, 1).to(device).float()
    return slices, job.network.features(slices, lengths), lengths


def _final_logits(job: TrainingJob, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Of the validation exams, as inference would give them before calibration."""
    network = job.network
    had_fewer_bits = job.embeddings or job.settings.precision or network.device.type == "cuda"
    if network.flips or had_fewer_bits:
        scores = torch.cat([network.averaged_scores(*_inputs(job, entry)) for entry in job.audit.part("val")])
    classes = as_classes(labels[:, 0])
    network.fit_combination(scores.cpu()[classes != UNKNOWN], classes[classes != UNKNOWN])
    return network.combine(scores.to(network.device)).cpu()


def _fit_familiarity(job: TrainingJob) -> float:
    entries = job.audit.part("train") + job.audit.part("val")
    entries = entries[:: math.ceil(len(entries) / _MOST_FOR_FAMILIARITY)]
    summarise = job.embeddings.summaries if job.embeddings else lambda entry: summaries(*_inputs(job, entry))
    rows = list(map(summarise, progress(entries, "Learning what is familiar")))
    patients = [entry.group for entry in entries for _ in entry.facts.lengths]
    familiarity, typical = fit_familiarity([torch.cat(view).cpu() for view in zip(*rows, strict=True)], patients)
    job.network.familiarity = familiarity.to(job.network.device)
    return typical


def _description(job: TrainingJob, findings: list[Finding], training: Training) -> Description:
    cohort, earlier, declared = job.audit, job.earlier, job.settings.declared
    training.exams = {split: cohort.counts(split) for split in SPLITS}
    training.patients = {split: len({entry.record.group for entry in cohort.part(split)}) for split in SPLITS}
    training.started_from = earlier.version if earlier else None
    exams = cohort.part("train")
    profile = profile_of(
        [own for e in exams for own in e.facts.each_series], earlier.description.profile if earlier else {}
    )
    network, meta = without_downloads(declared("network_def")), read_json(job.source / "configs/metadata.json")
    settings = {key: declared(key) for key in _HEADLINE} | {"batch_size": job.batches.batch_size}
    for key in ("loss", "optimizer"):
        settings[key] = component_name(job.settings.recipe[key])
    if job.is_wrapped:
        settings["backbone"] = component_name(network)
        network = {"_target_": "mskmri.ModuleClassifier", "module": network, "num_classes": job.network.num_classes}
    if len(findings) > 1:
        network = {"_target_": "mskmri.for_findings", "network": network, "sizes": job.network.sizes}
    seen = {split: {own for e in cohort.part(split) for own in e.facts.fingerprints} for split in ("train", "val")}
    description = Description(
        name=meta["name"],
        version=meta["version"],
        findings=findings,
        settings=settings,
        network=network,
        preprocessing=declared("preprocessing"),
        input_size=exams[0].facts.size,
        input_peak=max(entry.facts.peak for entry in exams),
        recipe=job.settings.recipe,
        profile=profile,
        training=training,
        seen={split: sorted(own.union(earlier.seen(split) if earlier else ())) for split, own in seen.items()},
    )
    if rules := description.loader.get("rules"):  # from now on it prefers the contrasts that the model has learned
        named = all(entry.record.series for entry in exams)
        rules["contrasts"] = ranked_contrasts(rules.get("contrasts", []), profile, named=named)
    return description


def announce(job: TrainingJob, model: Model, bundle: Path) -> None:
    cohort, source = job.audit, Path(job.listing.source or "")
    data: list[object] = ["--dataset_dir", job.settings.dataset_dir or source.parent]
    if job.settings.labels:
        data += ["--labels", job.settings.labels if job.settings.dataset_dir else source.name]
    if not cohort.part("test"):
        data += ["--split", "val"]
    if cohort.accepted:
        data += ["--accept", ",".join(sorted(cohort.accepted))]
    lines = [f"\nSaved epoch {model.description.training.best_epoch} in {bundle / 'models'}.", verdicts(model)]
    if len(model.findings) == 1:
        lines.append(f"Its reports call the finding: {model.finding.name}. Training takes another name as --finding.")
    if cohort.left_out:
        lines.append(f"{len(cohort.left_out)} exams were left out. {bundle / 'models/split.csv'} has the reasons.")
    if any((folder / "model.pt").exists() for folder in store.earlier_models(bundle)):
        lines.append(f"Earlier models, and any exports of them, are kept in {bundle / 'models/previous'}.")
    commands = [workflow_command(bundle, "evaluate", *data, "--output_dir", "eval")]
    if model.is_proven:
        commands.append(workflow_command(bundle, "inference", "--dataset_dir", "EXAMS", "--output_dir", "predictions"))
        commands.append(command("mskmri", "export", bundle))
    log.info("\n".join([*lines, "\n  ".join(["Next:", *commands])]))


def validation_summary(logits: torch.Tensor, labels: torch.Tensor, p: float, shortcuts: Shortcuts | None) -> Validation:
    rows = sorted(zip(labels.tolist(), logits.softmax(dim=1).double().numpy().round(8).tolist(), strict=True))
    no_anatomy = shortcuts.auc if shortcuts else None
    return Validation(auc_of(logits, labels), [row[0] for row in rows], [row[1] for row in rows], p, no_anatomy)
