"""Refusing overrides that would be ignored, or would lose the model."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from mskmri.config.context import Call
from mskmri.config.migration import own_config
from mskmri.config.settings import SETTINGS, TRAIN, WIRING, Kept, workflow_of
from mskmri.errors import UserError
from mskmri.model.building import component_name, plain
from mskmri.model.decision import OPERATING_POINT
from mskmri.model.trained import Model

_ELSEWHERE = {
    "preprocessing": "the top-level preprocessing",
    "deterministic_transforms": "the top-level preprocessing",
    "random_transforms": "the top-level augmentation",
    "key_metric": "validate#additional_metrics",
    "additional_metrics": "validate#additional_metrics",
}


def refuse_rewired_training(parser: ConfigParser, given: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse what is usual in other bundles, and would here be ignored or lose the model."""
    for section, entry, *_ in (re.split("#|::", f"{key}#") for key in given):
        if section == "train" and entry in _ELSEWHERE:
            raise UserError(f"train#{entry} would have no effect. Use {_ELSEWHERE[entry]}.")
    if own and parser["network"] != own["network"]:
        raise UserError("the entry network is wiring. Give your network as network_def.")
    if component_name(parser.get("validate::key_metric::val_auc")) != "Validation":
        raise UserError("validate#key_metric chooses the epoch. Add your metric to validate#additional_metrics.")


def refuse_rewired_scoring(call: Call, given: Mapping[str, Any]) -> None:
    for key in given.keys() & {"key_metric", "additional_metrics"}:
        if f"@{key}" not in str(call.parser.get()):
            raise UserError(f"{key} would have no effect. Give metrics as evaluator#key_val_metric.")
    if "allow_overlap" in given and "split" not in call.parser:
        raise UserError("--allow_overlap is a setting of evaluation, and would have no effect here. Leave it out.")
    has_own_network = call.files and given.keys() & {"network", "network_def"}  # a host sets these for itself
    if has_own_network or "CheckpointLoader" in map(component_name, call.parser["handlers"] or ()):
        raise UserError("a model carries its own network and weights. Give another bundle's config, or --model.")


def refuse_unused(given: Mapping[str, Any], own: Mapping[str, Any], call: Call, root: Path) -> None:
    """Refuse an override that nothing would read, and an overlay's entry that is nearly a setting or is training's."""
    parser, overrides, workflow = call.parser, call.overrides, workflow_of(call.parser.get())
    used = {key for key, setting in SETTINGS.items() if workflow in setting.workflows} | WIRING
    used |= {*re.findall(r"@(\w+)", json.dumps(plain(parser.get()))), "predictor", *own}
    training = own_config(root) if workflow is not TRAIN and given.keys() - used else {}
    for key in sorted((given.keys() & parser.get().keys()) - used):
        close = difflib.get_close_matches(key, used - WIRING, n=1, cutoff=0.6 if key in overrides else 0.88)
        if key in training:
            _require_as_trained(key, plain(parser[key]), training, Model.in_bundle(root))
        elif key in SETTINGS or key in overrides or close:
            advice = f"Did you mean --{close[0]}?" if close else "The settings are at the top of the config file."
            raise UserError(f"--{key} is not a setting of this workflow. {advice}")


def _require_as_trained(key: str, value: Any, training: Mapping[str, Any], model: Model) -> None:
    """A training setting may be repeated at inference, as long as it changes nothing."""
    as_declared = {**training, **model.description.recipe}[key]
    trained = {**model.settings, "classes": model.classes}.get(key, as_declared)
    if not model.is_trained or value in (as_declared, trained):
        return
    is_threshold = key in OPERATING_POINT
    advice = "Change it with `mskmri threshold`" if is_threshold else "Leave it out, or train again"
    stored = SETTINGS[key].kept is not Kept.NO if key in SETTINGS else True
    advice = advice if stored else "Leave it out"
    cause = (
        f"the model was trained with {key} {trained}, and carries that itself" if stored else "only training uses it"
    )
    raise UserError(f"--{key} would have no effect here: {cause}. {advice}.")
