"""A bundle's first step: bring its config into today's format, check it, and give each setting its type."""

from __future__ import annotations

import os
import re
from collections import UserDict, UserString
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from mskmri.config import checks, values
from mskmri.config.context import Call, current_call
from mskmri.config.defaults import adapt_training
from mskmri.config.migration import as_parsed, migrated, own_config
from mskmri.config.settings import SETTINGS, TRAIN, Settings, parsed, recipe_of, workflow_of
from mskmri.config.workflows import find_overlay
from mskmri.errors import UserError, install_excepthook
from mskmri.files import read_json
from mskmri.model.building import add_scripts_to_path, plain, standalone

_CAN_BE_OFF = ("findings", "average_weights", "start_rate", "warm_up", "series_dropout", "stop_below")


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
        checks.refuse_unused(given, own, call, root)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not parser.get("multi_gpu"):
        raise UserError("under torchrun, add configs/multi_gpu.json to --config_file, or each process works alone.")
    if workflow is not TRAIN:
        checks.refuse_rewired_scoring(call, given)
    else:
        checks.refuse_rewired_training(parser, given, own)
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
        can_be_off = key in _CAN_BE_OFF or isinstance(own.get(key), dict | None)
        if key in given and can_be_off and _means_off(key, value, parser):
            parser[key] = None
        elif key in SETTINGS:
            parser[key] = _typed(key, value)
        elif key in given and value in ("true", "false"):  # python-fire knows only True and False
            parser[key] = value == "true"


def _means_off(key: str, value: Any, parser: ConfigParser) -> bool:
    """A class may be called none."""
    if key == "operating_class" and value == "none":
        return "none" not in re.findall(r"\w+", f"{parser.get('classes')} {parser.get('findings') or ''}")
    return str(value).lower() in ("null", "none")


def _typed(key: str, value: Any) -> Any:
    """MONAI would turn `#` into `::` in a string, a list or a dictionary, so such values travel as other types."""
    if key not in SETTINGS or (isinstance(value, str) and value.startswith(("$", "@", "%"))):
        return value
    if isinstance(typed := parsed(key, value), str) and "#" in typed:
        return Path(typed) if SETTINGS[key].parse is values.path else UserString(typed)
    if isinstance(value, os.PathLike):  # a path from Python is never an expression
        return Path(typed)
    return UserDict(typed) if SETTINGS[key].parse is values.pairs and typed else typed
