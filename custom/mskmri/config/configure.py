"""A bundle's first step: bring its config into today's format, check it, and give each setting its type."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections import UserDict, UserString
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from mskmri.config import values
from mskmri.config.context import Call, current_call
from mskmri.config.defaults import adapt_training
from mskmri.config.migration import as_parsed, migrated, own_config
from mskmri.config.settings import SETTINGS, TRAIN, WIRING, Kept, Settings, parsed, recipe_of, workflow_of
from mskmri.config.workflows import find_overlay
from mskmri.errors import UserError, install_excepthook
from mskmri.files import read_json
from mskmri.model.building import add_scripts_to_path, component_name, plain, standalone
from mskmri.model.trained import Model

_CAN_BE_OFF = ("findings", "average_weights", "start_rate", "warm_up", "series_dropout", "stop_below")
_ELSEWHERE = {
    "preprocessing": "the top-level preprocessing",
    "deterministic_transforms": "the top-level preprocessing",
    "random_transforms": "the top-level augmentation",
    "key_metric": "validate#additional_metrics",
    "additional_metrics": "validate#additional_metrics",
}


def configure() -> None:
    call = current_call()
    parser, root = call.parser, Path(values.text(call.parser.get_parsed_content("bundle_root")))
    if call.words is not None:
        install_excepthook()
        call.overrides |= _as_typed(call.words, call.overrides)
    is_format_1 = "format" not in parser
    parser.set(migrated(parser.get(), parser.get("_meta_::name", "")))
    workflow = workflow_of(parser.get())
    own = own_config(root, str(workflow.name).lower())
    given = _given(call, own)
    if is_format_1 and parser.get("operating_point") == "accuracy" and "operating_point" not in given:
        parser["operating_point"] = "youden"  # that release's default gave up on a rare class
    _apply(parser, given, own, root)
    parser["bundle_root"] = _typed("bundle_root", root)  # a later call may come from outside the workflow
    add_scripts_to_path(root)
    if call.files:  # a host adds entries of its own
        _refuse_unused(given, own, call, root)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not parser.get("multi_gpu"):
        raise UserError("under torchrun, add configs/multi_gpu.json to --config_file, or each process works alone.")
    if workflow is not TRAIN:
        _refuse_rewired_scoring(call, given)
    else:
        _refuse_rewired_training(parser, given, own)
        chosen = {name for key in given for name in (key.replace("#", "::"), re.split("#|::", key)[0])}
        for key, value in adapt_training(_settings_of(parser), parser["_meta_::name"], own, chosen).items():
            parser[key] = _typed(key, value)


def settings() -> Settings:
    """The calling config's settings."""
    return _settings_of(current_call().parser)


def _settings_of(parser: ConfigParser) -> Settings:
    workflow = workflow_of(parser.get())
    keys = [key for key, setting in SETTINGS.items() if workflow in setting.workflows and key in parser]
    found = {key: parsed(key, parser.get_parsed_content(key)) for key in keys}
    found = {key: value for key, value in found.items() if value is not None}
    return Settings(workflow, partial(standalone, parser=parser), recipe_of(plain(parser.get())), **found)


def _as_typed(words: Sequence[str], overrides: Mapping[str, Any]) -> dict[str, str]:
    """python-fire reads `2024_01` as a number and `scans#2` as `scans`, and keeps the last of two equal flags."""
    typed: dict[str, str] = {}
    for word, following in pairwise([*words, "--"]):
        flag, equals, attached = word.partition("=")
        key, text = flag[2:].replace("-", "_"), attached if equals else following
        if flag.startswith("--") and key in overrides and key in SETTINGS and SETTINGS[key].parse in values.TEXTUAL:
            if key in typed and SETTINGS[key].parse is values.pairs:
                raise UserError(f"{flag} is given twice. Give all its pairs at once, as in {flag} a=b,c=d.")
            typed[key] = overrides[key] if text.startswith(("--", "'", '"')) else text
    return typed


def _given(call: Call, own: Mapping[str, Any]) -> dict[str, Any]:
    """What overlays and overrides say. A host does not tell, so there it is whatever differs from the bundle's file."""
    if not call.files:
        return {
            key: value for key, value in call.parser.get().items() if key != "_meta_" and plain(value) != own.get(key)
        }
    overlays = [ConfigParser.load_config_file(file) for file in call.files[1:]]
    given = {key: value for overlay in overlays for key, value in overlay.items()} | call.overrides
    return {key: value for key, value in given.items() if not key.startswith("+")}


def _apply(parser: ConfigParser, given: Mapping[str, Any], own: Mapping[str, Any], root: Path) -> None:
    """Lay the overlay that another `extends` beneath what was given, and type the values."""
    base = {}
    if extended := parser.get().pop("extends", None):
        base = as_parsed(read_json(find_overlay(extended, root)))
    parser.update(base | {key: value for key, value in given.items() if re.split("#|::", key)[0] in {*base, *SETTINGS}})
    for key in {*parser.get(), *given}:
        value = parser.get(key)
        if (
            key in given
            and str(value).lower() in ("null", "none")
            and (key in _CAN_BE_OFF or isinstance(own.get(key), dict | None))
        ):
            parser[key] = None
        elif key in SETTINGS:
            parser[key] = _typed(key, value)
        elif key in given and value in ("true", "false"):  # python-fire knows only True and False
            parser[key] = value == "true"


def _typed(key: str, value: Any) -> Any:
    """MONAI would turn `#` into `::` in a string, a list or a dictionary, so such values travel as other types."""
    if key not in SETTINGS or (isinstance(value, str) and value.startswith(("$", "@", "%"))):
        return value
    if isinstance(typed := parsed(key, value), str) and "#" in typed:
        return Path(typed) if SETTINGS[key].parse is values.path else UserString(typed)
    if isinstance(value, os.PathLike):  # a path from Python is never an expression
        return Path(typed)
    return UserDict(typed) if SETTINGS[key].parse is values.pairs and typed else typed


def _refuse_rewired_training(parser: ConfigParser, given: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse what is usual in other bundles, and would here be ignored or lose the model."""
    for section, entry, *_ in (re.split("#|::", f"{key}#") for key in given):
        if section == "train" and entry in _ELSEWHERE:
            raise UserError(f"train#{entry} would have no effect. Use {_ELSEWHERE[entry]}.")
    if own and parser["network"] != own["network"]:
        raise UserError("the entry network is wiring. Give your network as network_def.")
    if component_name(parser.get("validate::key_metric::val_auc")) != "Validation":
        raise UserError("validate#key_metric chooses the epoch. Add your metric to validate#additional_metrics.")


def _refuse_rewired_scoring(call: Call, given: Mapping[str, Any]) -> None:
    for key in given.keys() & {"key_metric", "additional_metrics"}:
        if f"@{key}" not in str(call.parser.get()):
            raise UserError(f"{key} would have no effect. Give metrics as evaluator#key_val_metric.")
    has_own_network = call.files and given.keys() & {"network", "network_def"}  # a host sets these for itself
    if has_own_network or "CheckpointLoader" in map(component_name, call.parser["handlers"] or ()):
        raise UserError("a model carries its own network and weights. Give another bundle's config, or --model.")


def _refuse_unused(given: Mapping[str, Any], own: Mapping[str, Any], call: Call, root: Path) -> None:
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
    is_threshold = key in ("operating_point", "operating_class", "target_sensitivity")
    advice = "Change it with `mskmri threshold`" if is_threshold else "Leave it out, or train again"
    stored = SETTINGS[key].kept is not Kept.NO if key in SETTINGS else True
    advice = advice if stored else "Leave it out"
    cause = (
        f"the model was trained with {key} {trained}, and carries that itself" if stored else "only training uses it"
    )
    raise UserError(f"--{key} would have no effect here: {cause}. {advice}.")
