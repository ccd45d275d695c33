"""The one step that checks and repairs command-line overrides, which python-fire and MONAI pass on as they fall."""

from __future__ import annotations

import difflib
import inspect
import json
import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow
from monai.utils import ensure_tuple

from mskmri.config import context
from mskmri.config.migration import migrated, training_config
from mskmri.config.values import PARSERS, boolean
from mskmri.console import log
from mskmri.datasets.layouts import own_classes
from mskmri.errors import UserError, install_excepthook
from mskmri.model.building import plain
from mskmri.model.naming import OWN_FINDINGS, finding_name
from mskmri.model.trained import PATH_SETTINGS, Model

_TEXT_SETTINGS = (
    *PATH_SETTINGS,
    "series",
    "classes",
    "group_by",
    "operating_class",
    "finding",
    "findings",
    "columns",
    "label_map",
)
_NOT_IN_RECIPE = (
    *PATH_SETTINGS,
    *("label_map", "columns", "findings", "accept", "series", "split_shares", "pretrained"),
    *("resume", "device", "num_workers", "compile", "precision", "slices_per_pass"),
    *("_meta_", "initialize", "finalize", "multi_gpu", "module"),
)
_PAIRS = ("columns", "label_map")
_FIXED_BY_TRAINING = ("backbone", "image_size", "plane", "classes")


def configure() -> None:
    """Check the calling workflow's settings, and give each its proper type. It is a bundle's first step."""
    parser = context.calling_parser()
    created = context.variables_of(context.SCRIPTS, "create_workflow") or {}
    own_arguments = inspect.signature(ConfigWorkflow).parameters
    overrides = {key: value for key, value in created.get("_args", {}).items() if key not in own_arguments}
    defaults = ConfigParser(ConfigParser.load_config_files(created.get("config_file") or {}))
    explicit = {*overrides, *ConfigParser.load_config_files(list(ensure_tuple(created.get("config_file")))[1:] or {})}
    parser.set(migrated(parser.get(), parser.get("_meta_::name", ""), explicit))
    if shell := context.variables_of("fire.core", "_Fire"):
        install_excepthook()
        _restore_text(parser, overrides, shell["args"])

    for key in {*parser.get(), *overrides}:
        value = parser[key]
        if key in overrides and str(value).lower() in ("null", "none") and isinstance(defaults.get(key), dict | None):
            parser[key] = None
        elif value is not None and not (isinstance(value, str) and value.startswith(("$", "@", "%"))):
            parser[key] = _parsed(key, value, defaults.get(key))

    # A host, which adds keys of its own, comes through neither of these.
    if context.variables_of(context.SCRIPTS, "run") or context.variables_of("mskmri.config.workflows", "open_workflow"):
        _refuse_unknown(parser, overrides)
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if processes > 1 and not parser.get("multi_gpu"):
        raise UserError(
            "under torchrun, add configs/multi_gpu.json to --config_file, or each process would work alone."
        )
    if "training" in parser:
        _adapt_training(parser, overrides)


def _parsed(key: str, value: Any, default: Any = None) -> Any:
    parse = PARSERS.get(key) or (boolean if isinstance(default, bool) else None)
    try:
        return parse(value) if parse else value
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"--{key} needs {error}, and was given {value!r}.") from None


def _restore_text(parser: ConfigParser, overrides: Mapping[str, Any], arguments: Sequence[str]) -> None:
    """python-fire reads `2024_01` as a number and `scans#2` as `scans`. Take such values as they were typed."""
    for argument, following in pairwise([*arguments, "--"]):
        flag, equals, attached = argument.partition("=")
        key, text = flag[2:].replace("-", "_"), attached if equals else following
        is_bare_text = flag.startswith("--") and not text.startswith(("--", "'", '"'))
        if flag.startswith("--") and sum(word.partition("=")[0] == flag for word in arguments) > 1 and key in _PAIRS:
            raise UserError(f"{flag} is given twice. Give all its pairs at once, as in {flag} a=b,c=d.")
        if is_bare_text and key in _TEXT_SETTINGS and key in overrides:
            parser[key] = text


def _refuse_unknown(parser: ConfigParser, overrides: Mapping[str, Any]) -> None:
    """Refuse what nothing refers to: any such override, and an overlay's key that is nearly a setting."""
    root = Path(parser.get_parsed_content("bundle_root"))
    references = set(re.findall(r"@(\w+)", json.dumps(plain(parser.get())))) | {
        "initialize",
        "finalize",
        "run",
        "format",
    }
    training = training_config(root)
    for key in sorted(parser.get().keys() - references):
        close = difflib.get_close_matches(key, references, n=1, cutoff=0.6 if key in overrides else 0.88)
        if key not in training and (key in overrides or close):
            advice = f"Did you mean --{close[0]}?" if close else "The settings are at the top of the config file."
            raise UserError(f"--{key} is not a setting of this workflow. {advice}")
        if key in _FIXED_BY_TRAINING and key in overrides and (model := Model.in_bundle(root)).is_trained:
            trained = model.classes if key == "classes" else model.settings.get(key)
            if plain(parser[key]) != trained:
                raise UserError(
                    f"the model was trained with {key} {trained}, and carries that itself. Leave out --{key}."
                )


def _adapt_training(parser: ConfigParser, overrides: Mapping[str, Any]) -> None:
    """Fill in what the trained model or the dataset knows better than the bundle's defaults."""
    root = Path(parser.get_parsed_content("bundle_root"))
    if context.variables_of(context.SCRIPTS, "load"):  # it would copy the weights that fit the defaults, and no others
        if not any(key.startswith("network_def") for key in overrides):
            parser["network_def"] = {"_target_": "mskmri.trained_network", "bundle": root}
        return
    shipped = training_config(root)

    def is_default(key: str) -> bool:
        return key not in overrides and plain(parser.get(key)) == context.normalised(shipped.get(key))

    if findings := parser.get_parsed_content("findings"):
        _take_finding(parser, findings)
    if start := parser.get_parsed_content("start_from"):
        earlier = Model.in_bundle(start).require_trained()
        for key, value in (
            earlier.description.recipe | {"classes": tuple(earlier.classes), "finding": earlier.finding.name}
        ).items():
            if is_default(key):
                parser[key] = value
    elif (
        is_default("classes") and not any(parser.get(key) for key in ("labels", "label_map")) and parser["dataset_dir"]
    ):
        folder, classes, task = (parser.get_parsed_content(key) for key in ("dataset_dir", "classes", "task"))
        if names := own_classes(Path(folder), classes, task):
            log.info(f"The classes are the dataset's own: {', '.join(names)}. --classes sets their order.")
            parser["classes"] = _parsed("classes", names)
    if is_default("finding") and parser["finding"] == OWN_FINDINGS.get(name := parser["_meta_::name"], [None])[0]:
        classes, task, columns = (parser.get_parsed_content(key) for key in ("classes", "task", "columns"))
        parser["finding"] = _parsed("finding", finding_name(name, classes, task, (columns or {}).get("label")))


def _take_finding(parser: ConfigParser, findings: Sequence[str]) -> None:
    """`Effusion=no|yes` names the label column, the finding and its classes."""
    if len(findings) > 1:
        raise UserError("--findings takes one finding. Train a model for each.")
    name, _, classes = (part.strip() for part in findings[0].partition("="))
    parser["finding"] = _parsed("finding", name)
    parser["columns"] = _parsed("columns", {"label": name, **(parser.get_parsed_content("columns") or {})})
    if classes:
        parser["classes"] = _parsed("classes", classes.split("|"))


def recipe() -> dict[str, Any]:
    """The calling config's top-level entries, less those that say where or how it runs rather than what it learns."""
    config = plain(context.calling_parser().get())
    return {key: value for key, value in config.items() if key not in _NOT_IN_RECIPE}
