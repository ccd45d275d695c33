"""What an earlier model or the dataset knows better than a bundle's train.json."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mskmri.config.settings import Settings, recipe_of
from mskmri.console import log
from mskmri.datasets.findings import classes_in, findings_of, output_names
from mskmri.datasets.layouts import label_values, own_classes, own_findings
from mskmri.errors import UserError
from mskmri.model.building import reads_whole_study
from mskmri.model.naming import finding_name
from mskmri.model.trained import Model
from mskmri.spelling import canonical


def adapt_training(
    settings: Settings, bundle_name: str, own: Mapping[str, Any], given: Collection[str]
) -> dict[str, Any]:
    """The entries to change.

    Args:
        own: the bundle's train.json.
        given: the entries that the user chose.
    """
    root = Path(settings.bundle_root)
    is_run = settings.dataset_dir or settings.labels or {*given} & {*settings.recipe, "columns", "findings"}
    if not is_run:  # `monai.bundle.load` builds network_def, and would copy only the weights that happen to fit
        is_trained = (root / "models/model.json").exists()
        return {"network_def": f"$mskmri.open_model({str(root)!r}).network()"} if is_trained else {}
    known = _from_start(settings.start_from) if settings.start_from else _from_folders(settings, given)
    known |= _same_test_split(settings, given)
    changes = {key: value for key, value in known.items() if key not in given}
    if "classes" in given and "findings" not in given:
        changes["findings"] = None
    elif named := changes.get("findings", settings.findings) or _own_findings(settings, given):
        changes |= _for_findings(settings, named, given)
        return changes | (_keeping_sides_apart(settings.recipe | changes, given) if len(named) > 1 else {})
    classes, column = list(changes.get("classes", settings.classes)), (settings.columns or {}).get("label")
    if "finding" not in {*given, *changes} and (column or (classes, settings.task) != (own["classes"], own["task"])):
        changes["finding"] = finding_name(bundle_name, classes, settings.task, column)
    return changes


def _from_start(bundle: str) -> dict[str, Any]:
    earlier = Model.in_bundle(bundle).require_trained()
    names = {"classes": output_names(earlier.label_columns), "finding": earlier.finding.name}
    return {"findings": None} | recipe_of(earlier.description.recipe) | names


def _from_folders(settings: Settings, given: Collection[str]) -> dict[str, Any]:
    if not settings.dataset_dir or settings.labels or settings.label_map or "classes" in given:
        return {}
    if not (names := own_classes(Path(settings.dataset_dir), settings.classes, settings.task)):
        return {}
    log.info(f"The classes are the dataset's own: {', '.join(names)}. --classes sets their order.")
    return {"classes": names}


def _same_test_split(settings: Settings, given: Collection[str]) -> dict[str, Any]:
    """A site that an earlier model held out stays held out, of any table that has it beside others."""
    bundle = Path(settings.start_from or settings.bundle_root)
    if settings.test_on or "test_on" in given or not (bundle / "models/model.json").exists():
        return {}
    if not (earlier := Model.in_bundle(bundle).dataset.get("test_on")):
        return {}
    try:
        columns = label_values(settings.dataset_dir, settings.labels, list(earlier))
    except UserError:  # it has no such column
        return {}
    test_on = {}
    for (column, wanted), cells in zip(earlier.items(), columns, strict=True):
        present = set(map(canonical, cells))
        values = [value for value in wanted.split("|") if canonical(value) in present]
        if not 0 < len(values) < len(present):
            return {}
        test_on[column] = "|".join(values)
    held_out = ",".join(f"{column}={value}" for column, value in test_on.items())
    log.info(f"As for the model in {bundle}, the test split is {held_out}. --test_on null trains on it.")
    return {"test_on": test_on}


def _own_findings(settings: Settings, given: Collection[str]) -> list[str]:
    if not settings.dataset_dir or settings.start_from or "task" in given or "findings" in given:
        return []
    whole_study = reads_whole_study(settings.declared("preprocessing"))
    return own_findings(Path(settings.dataset_dir), settings.labels, whole_study)


def _for_findings(settings: Settings, named: Sequence[str], given: Collection[str]) -> dict[str, Any]:
    """Each finding gets its classes, and `classes` names all of the network's outputs."""
    has_classes = "classes" in given and len(named) == 1
    if not has_classes and any("=" not in entry for entry in named):
        columns = [entry.partition("=")[0] for entry in named]
        if len(named) == 1 and settings.columns and "label" in settings.columns:
            columns = [settings.columns["label"]]
        values = label_values(settings.dataset_dir, settings.labels, columns)
        named = list(named)
        for i, (entry, cells) in enumerate(zip(named, values, strict=True)):
            if "=" not in entry:
                named[i] += "=" + "|".join(classes_in(entry, cells, settings.classes, settings.label_map))
    findings = findings_of(settings.classes, named)
    changes: dict[str, Any] = {"findings": [own.entry for own in findings]}
    changes["classes"] = output_names(findings)
    if "finding" not in given and not (settings.start_from and "findings" not in given):
        changes["finding"] = ", ".join(str(own.column) for own in findings)
    return changes


def _keeping_sides_apart(recipe: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """Findings may differ only in being medial or lateral, so joints are mirrored to one side, and never at random."""
    changes: dict[str, Any] = {}
    for id, config in _components(recipe):
        target = config["_target_"]
        if target in ("mskmri.RandSliceAugment", "mskmri.RandSliceAugmentd"):
            changes |= {f"{id}::{key}": 0 for key in ("flip", "reverse") if config.get(key, 0.5) == 0.5}
        elif target == "mskmri.OrientSlicesd" and "mirror" not in config:
            changes[f"{id}::mirror"] = True
    return {key: value for key, value in changes.items() if key not in given}


def _components(config: Any, id: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(config, dict) and "_target_" in config:
        yield id, config
    if isinstance(config, dict | list):
        for key, item in config.items() if isinstance(config, dict) else enumerate(config):
            yield from _components(item, f"{id}::{key}".lstrip(":"))
