"""What an earlier model or the dataset knows better than a bundle's train.json."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mskmri.config.settings import Settings, recipe_of
from mskmri.console import log
from mskmri.datasets.findings import classes_in, findings_of, output_names
from mskmri.datasets.layouts import label_values, own_classes, own_findings
from mskmri.model.naming import finding_name
from mskmri.model.trained import Model


def adapt_training(
    settings: Settings, bundle_name: str, own: Mapping[str, Any], given: Collection[str]
) -> dict[str, Any]:
    """The entries to change.

    Args:
        own: the bundle's train.json.
        given: the entries that the user chose.
    """
    root, changes = Path(settings.bundle_root), dict[str, Any]()
    if not (settings.dataset_dir or settings.labels or {*given} & {*settings.recipe, "columns", "findings"}):
        if (root / "models/model.json").exists():  # `monai.bundle.load` would copy only the weights that happen to fit
            changes["network_def"] = f"$mskmri.open_model({str(root)!r}).network()"
        return changes
    if settings.start_from:
        earlier = Model.in_bundle(settings.start_from).require_trained()
        changes = {"findings": None} | recipe_of(earlier.description.recipe)
        changes |= {"classes": output_names(earlier.label_columns), "finding": earlier.finding.name}
    elif settings.dataset_dir and not (settings.labels or settings.label_map or "classes" in given):
        names = own_classes(Path(settings.dataset_dir), settings.classes, settings.task)
        if names:
            log.info(f"The classes are the dataset's own: {', '.join(names)}. --classes sets their order.")
            changes["classes"] = names
    changes = {key: value for key, value in changes.items() if key not in given}
    named = changes.get("findings", settings.findings)
    if "classes" in given and "findings" not in given:
        named = changes["findings"] = None
    elif not (named or settings.start_from or {"task", "findings"} & {*given}) and settings.dataset_dir:
        loader = settings.recipe["preprocessing"].get("transforms", [{}])[0]
        named = own_findings(Path(settings.dataset_dir), settings.labels, "LoadImageStudyd" in str(loader))
    if named:
        changes |= _for_findings(settings, named, given)
        return changes | (_keeping_sides_apart(settings.recipe | changes, given) if len(named) > 1 else {})
    classes, column = list(changes.get("classes", settings.classes)), (settings.columns or {}).get("label")
    if "finding" not in {*given, *changes} and (column or (classes, settings.task) != (own["classes"], own["task"])):
        changes["finding"] = finding_name(bundle_name, classes, settings.task, column)
    return changes


def _for_findings(settings: Settings, named: Sequence[str], given: Collection[str]) -> dict[str, Any]:
    """Each finding gets its classes, and `classes` names all of the network's outputs."""
    has_classes = "classes" in given and len(named) == 1
    if not has_classes and any("=" not in entry for entry in named):
        values = label_values(settings.dataset_dir, settings.labels, [entry.partition("=")[0] for entry in named])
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
