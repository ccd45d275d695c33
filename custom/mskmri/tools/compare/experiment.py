"""Training and scoring a row on each split, without repeating what an earlier call finished."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from mskmri import __version__
from mskmri.config.settings import Kept, keys_kept, parsed
from mskmri.config.workflows import find_overlay, open_workflow, run_workflow
from mskmri.console import log, some
from mskmri.datasets.cache import Entry
from mskmri.datasets.cohort import Cohort, fit_for_training
from mskmri.datasets.findings import with_map
from mskmri.datasets.splits import stratified_split
from mskmri.errors import Cause, UserError
from mskmri.files import digest, file_sha256, read_json, write_json
from mskmri.inference.predict import Prediction
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder
from mskmri.reports.analysis import Analysis, outcomes_of
from mskmri.reports.metrics import Outcomes
from mskmri.tools.compare.pooled import predictions_of
from mskmri.tools.compare.rows import Row
from mskmri.tools.export.graphs import sample_inputs

Split = dict[str, list[Entry]]  # "train", "val" and "test"
READING = ("labels", "findings", "split_shares", *keys_kept(Kept.TABLE))  # they are spent once the splits are fixed
_ANALYSIS = ("group_by", "readers")
_CARRYING_OUT = ("device", "num_workers", "slices_per_pass", "cache_dir", "compile")  # these change no result
_VALIDATION_SHARE = 0.15  # of each fold's training patients, for its best epoch, calibration and threshold


class Experiment:
    """One cohort and its splits, on which any number of rows are trained and scored."""

    def __init__(
        self, dataset_dir: Path, bundle: Path, first: Row, folds: int | None, split: str, overrides: Mapping[str, Any]
    ) -> None:
        if folds is not None and folds < 2:
            raise UserError("--folds needs 2 or more.")
        asked = {key: parsed(key, overrides.get(key)) or () for key in _ANALYSIS}
        overrides = {key: value for key, value in overrides.items() if key not in _ANALYSIS}
        own = {key: value for key, value in first.settings.items() if key != "series"}
        workflow = open_workflow(bundle, "train", first.overlays, dataset_dir=dataset_dir, **(overrides | own))
        self.bundle, self.folds, self.job = bundle, folds, workflow.parser.get_parsed_content("job")
        listing, settings = self.job.listing.checked(), self.job.settings
        self.cohort = cohort = fit_for_training(self.job.audit)
        self.splits = _folds(cohort, folds, settings.seed) if folds else [_given(cohort, split)]
        self.settings = {key: value for key, value in overrides.items() if key not in READING}
        self.settings |= {"classes": settings.classes, "finding": settings.finding}
        self.settings |= {"findings": settings.findings} if settings.findings else {}
        self.settings["accept"] = (*settings.accept, Cause.UNPROVEN.value)
        scored = [entry.record for part in self.splits for entry in part["test"]]
        exams = replace(listing, records=scored, split="out of fold", elsewhere=len(listing.records) - len(scored))
        if any(asked.values()) and not folds:
            raise UserError("--group_by and --readers need --folds here. For one split, evaluate a row's bundle.")
        self.analysis = Analysis(exams, with_map(cohort.findings, settings.label_map), **asked)

    def run(self, row: Row, output: OutputFolder, place: str) -> tuple[list[dict], dict[Path, list[Prediction]]]:
        """What each run cost, and each trained bundle's predictions. They lie in the folder `place` of `output`."""
        runs, predictions = [], {}
        for i, part in enumerate(self.splits, 1):
            folder = output.claim(f"{place}/{f'fold{i}' if self.folds else 'split'}")
            log.info(f"\n{row.name}{f', {folder.name}' if self.folds else ''}")
            with only_from("run", "experiment"):
                settings = row.defaults | self.settings | row.settings
                runs.append(self._run(row, folder, part, settings))
            predictions[folder] = predictions_of(folder, part["test"])
        return runs, predictions

    def _datalist(self, split: Split, plane: str, series: str | None) -> dict[str, list[dict[str, Any]]]:
        def item(entry: Entry) -> dict[str, Any]:
            record = replace(entry.record, series=series or entry.record.series)
            if record.image.parent.name == self.job.settings.plane:  # a row may read another plane, as of MRNet's
                record.image = record.image.parent.with_name(plane) / record.image.name
            return record.as_row(self.cohort.findings)

        return {name: [item(entry) for entry in entries] for name, entries in split.items()}

    def _run(self, row: Row, folder: Path, split: Split, settings: Mapping[str, Any]) -> dict:
        config = ConfigParser.load_config_files([self.bundle / "configs/train.json", *row.overlays]) | settings
        datalist = self._datalist(split, parsed("plane", config["plane"]), row.settings.get("series"))
        training = {name: datalist[name] for name in ("train", "val")}
        base = read_json(find_overlay(config["extends"], self.bundle)) if config.get("extends") else {}
        recipe = {key: value for key, value in config.items() if key not in _CARRYING_OUT}
        pixels = [entry.facts.fingerprint for name in training for entry in split[name]]
        trained_key = digest(__version__, base, recipe, _starting_weights(config, split), training, pixels)
        scored_key = digest(trained_key, datalist["test"], [entry.facts.fingerprint for entry in split["test"]])
        state = read_json(path) if (path := folder / "progress.json").exists() else {}

        if state.get("trained") != trained_key:
            resume = state.get("started") == trained_key
            if not resume:
                _remove_checkpoints(folder)
            write_json(path, {"started": trained_key})
            write_json(table := folder / "training.json", training)
            began = time.monotonic()
            run_workflow(
                self.bundle, "train", row.overlays, labels=table, output_dir=folder, **{**settings, "resume": resume}
            )
            state = {"trained": trained_key, "seconds": time.monotonic() - began} | _cost(folder, split["train"])
            write_json(path, state)
            _remove_checkpoints(folder)  # a table's worth of them would fill the disk
        if state.get("scored") != scored_key:
            # Every row scores every exam, so that the differences stay paired.
            write_json(table := folder / "scored.json", {"test": datalist["test"]})
            options: dict[str, Any] = {"report": False, "allow_overlap": True, "accept": "all"}
            options |= {"device": settings["device"]} if "device" in settings else {}
            run_workflow(folder, "evaluate", labels=table, output_dir=folder / "eval", **options)
            metrics = read_json(folder / "eval/metrics.json")
            aucs = {name: own.get("auc") for name, own in metrics.get("findings", {}).items()}
            write_json(path, state := state | {"scored": scored_key, "auc": metrics["auc"], "aucs": aucs})
        else:
            log.info("Finished earlier.")
        return state

    def outcomes(self, predictions: Mapping[Path, Sequence[Prediction]]) -> list[Outcomes]:
        """For each finding."""
        each = [(p, list(p.answers.values())) for own in predictions.values() for p in own]
        return [
            outcomes_of([(p, answers[i]) for p, answers in each if answers[i].label is not None], finding.classes)
            for i, finding in enumerate(self.cohort.findings)
        ]


@contextmanager
def only_from(*modules: str) -> Iterator[None]:
    """Leave out each run's own summary and advice."""

    def is_wanted(message: logging.LogRecord) -> bool:
        return message.module in modules

    log.addFilter(is_wanted)
    try:
        yield
    finally:
        log.removeFilter(is_wanted)


def _given(cohort: Cohort, split: str) -> Split:
    if not cohort.part(split):
        raise UserError("the dataset has no test split. Give --folds, or --split val.")
    return {"train": cohort.part("train"), "val": cohort.part("val"), "test": cohort.part(split)}


def _folds(cohort: Cohort, count: int, seed: int) -> list[Split]:
    """A test split that the dataset itself gives stays out."""
    pool = [entry for entry in cohort.entries if entry.record.split != "test" or not cohort.is_split]

    def divided(entries: list[Entry], shares: Mapping[Any, float]) -> dict[Any, list[Entry]]:
        parts = stratified_split([e.record.classes for e in entries], [e.group for e in entries], shares, seed)
        return {name: [entry for entry, part in zip(entries, parts, strict=True) if part == name] for name in shares}

    folds, splits = divided(pool, dict.fromkeys(range(count), 1.0)), []
    for held_out, test in folds.items():
        rest = [member for fold, members in folds.items() if fold != held_out for member in members]
        parts = divided(rest, {"train": 1 - _VALIDATION_SHARE, "val": _VALIDATION_SHARE}) | {"test": test}
        if any(
            len({own for e in members for own in e.record.classes}) < len(cohort.classes) for members in parts.values()
        ):
            raise UserError(f"there are too few patients to have every class in each part of {count} folds. Use fewer.")
        splits.append(parts)
    return splits


def _starting_weights(config: Mapping[str, Any], split: Split) -> str | None:
    """What tells them from others of the same name.

    Raises:
        UserError: they have learned from an exam that is to be scored.
    """
    if not (bundle := parsed("start_from", config.get("start_from"))):
        file = parsed("pretrained", config.get("pretrained"))
        return file_sha256(Path(file)) if isinstance(file, str) and Path(file).is_file() else None
    earlier = Model.in_bundle(bundle)
    seen = earlier.seen("train") if split["test"] == split["val"] else earlier.seen("train", "val")
    if known := [entry.record.where for entry in split["test"] if not seen.isdisjoint(entry.facts.fingerprints)]:
        raise UserError(
            f"the model in {bundle} has already seen {len(known)} of the exams to be scored ({some(known, 3)}). "
            "Start from a model of other exams, or leave out start_from."
        )
    return earlier.identity


def _remove_checkpoints(folder: Path) -> None:
    for checkpoint in folder.glob("runs/*/*.pt"):
        checkpoint.unlink()


def count_flops(network: torch.nn.Module, *inputs: torch.Tensor) -> int:
    """A multiplication and an addition are two. The counter knows only the unfused attention."""
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network.requires_grad_(False)(*inputs)
    return counter.get_total_flops()


def _cost(folder: Path, exams: Sequence[Entry]) -> dict[str, float]:
    model = Model.in_bundle(folder)
    network, history = model.network(), model.description.training.history
    return {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "flops": count_flops(network, *sample_inputs(model, int(np.median([entry.facts.slices for entry in exams])))),
        "epoch_seconds": float(np.median([epoch["seconds"] for epoch in history])),
    }
