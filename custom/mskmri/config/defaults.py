"""What an earlier model or the dataset knows better than a bundle's train.json."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mskmri.config.settings import Settings, recipe_of
from mskmri.console import log
from mskmri.datasets.layouts import own_classes
from mskmri.errors import UserError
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
        changes = recipe_of(earlier.description.recipe) | {"classes": earlier.classes, "finding": earlier.finding.name}
    elif settings.dataset_dir and not (settings.labels or settings.label_map or "classes" in given):
        names = own_classes(Path(settings.dataset_dir), settings.classes, settings.task)
        if names:
            log.info(f"The classes are the dataset's own: {', '.join(names)}. --classes sets their order.")
            changes["classes"] = names
    changes = {key: value for key, value in changes.items() if key not in given}
    if settings.findings:
        return changes | _from_findings(settings)
    classes, column = list(changes.get("classes", settings.classes)), (settings.columns or {}).get("label")
    if "finding" not in {*given, *changes} and (column or (classes, settings.task) != (own["classes"], own["task"])):
        changes["finding"] = finding_name(bundle_name, classes, settings.task, column)
    return changes


def _from_findings(settings: Settings) -> dict[str, Any]:
    """`Effusion=no|yes` names the label column, the finding and its classes."""
    if len(settings.findings) > 1:
        raise UserError("--findings takes one finding. Train a model for each.")
    name, _, classes = (part.strip() for part in settings.findings[0].partition("="))
    changes = {"finding": name, "columns": {"label": name, **(settings.columns or {})}}
    return changes | {"classes": classes.split("|")} if classes else changes
