"""The one step that checks and repairs command-line overrides, which python-fire and MONAI pass on as they fall."""

from __future__ import annotations

import difflib
import inspect
import json
import math
import os
import re
from collections import UserDict, UserString
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from mskmri.bundle import context
from mskmri.bundle.model import PATH_SETTINGS, Model
from mskmri.console import log
from mskmri.data.geometry import check_plane
from mskmri.data.layouts import own_classes
from mskmri.data.records import canonical, parse_split
from mskmri.errors import UserError, install_excepthook
from mskmri.files import read_json

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
TEXT_SETTINGS = (*PATH_SETTINGS, "series", "classes", "group_by", "operating_class")
_FIXED_BY_TRAINING = ("backbone", "image_size", "plane", "classes")


def _boolean(value: Any) -> bool:
    if str(value).lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[str(value).lower()]


def _number(kind: type, expected: str, fits: Callable[[float], bool]) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        with suppress(ValueError, OverflowError):
            if (number := kind(float(str(value)))) == float(value) and fits(number):
                return number
        raise ValueError(expected)

    return parse


def _text(value: Any) -> Any:
    """MONAI turns `#` into `::` in every string, so text that has one travels as another type."""
    if isinstance(value, bool):
        raise ValueError("a value")
    if isinstance(value, os.PathLike | UserString):
        return value
    text = str(value).replace("::", "#")
    return UserString(text) if "#" in text else text


def _path(value: Any) -> Any:
    path = os.path.expanduser(str(_text(value)))  # noqa: PTH111 - a string, as MONAI users' expressions expect
    return Path(path) if "#" in path or isinstance(value, os.PathLike) else path


def _name(value: Any) -> str:
    return str(value).replace("::", "#").strip(" '\"")


def _names(value: Any) -> tuple[str, ...]:
    """A tuple, because MONAI would run a list's item that starts with `$`."""
    items = value if isinstance(value, list | tuple) else str(value).strip("[]()").split(",")
    return tuple(filter(None, map(_name, items)))


def _classes(value: Any) -> tuple[str, ...]:
    names = _names(value)
    if len(names) < 2 or len(set(map(canonical, names))) < len(names):
        raise ValueError("two or more different names, such as intact,torn")
    return names


def _precision(value: Any) -> str | None:
    if value not in ("bfloat16", "float16", "float32"):
        raise ValueError("bfloat16, float16 or float32")
    return None if value == "float32" else f"$torch.{value}"


def _pairs(value: Any) -> UserDict:
    if not isinstance(value, Mapping):
        items = value if isinstance(value, list | tuple) else str(value).strip("{}").split(",")
        pairs = [re.split("=" if "=" in str(item) else "(?<!:):(?!:)", str(item)) for item in items]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("pairs such as a=b,c=d")
        value = dict(pairs)
    return UserDict({_name(key): _name(target) for key, target in value.items()})


_WHOLE = _number(int, "a whole number from 1 up", lambda number: number >= 1)
_PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(PATH_SETTINGS, _path),
    **dict.fromkeys(("series", "operating_class"), _text),
    **dict.fromkeys(("epochs", "batch_size", "val_interval", "slices_per_pass"), _WHOLE),
    **dict.fromkeys(("label_map", "columns"), _pairs),
    **dict.fromkeys(("seed", "num_workers"), _number(int, "a whole number from 0 up", lambda number: number < 2**32)),
    "image_size": _number(int, "a whole number from 16 to 2048", lambda number: 16 <= number <= 2048),
    **dict.fromkeys(
        ("learning_rate", "stop_below"), _number(float, "a number above 0", lambda number: 0 < number < math.inf)
    ),
    "target_sensitivity": _number(float, "a number above 0 and up to 1", lambda number: 0 < number <= 1),
    "pretrained": lambda value: _BOOLEANS[str(value).lower()] if str(value).lower() in _BOOLEANS else _path(value),
    "plane": lambda value: check_plane(str(value).lower()),
    "precision": _precision,
    "split": lambda value: value if value == "all" else parse_split(str(value)),
    "classes": _classes,
    "group_by": _names,
}


def configure() -> None:
    """Check the calling workflow's settings, and give each its proper type. It is a bundle's first step."""
    parser = context.calling_parser()
    created = context.variables_of(context.SCRIPTS, "create_workflow") or {}
    own_arguments = inspect.signature(ConfigWorkflow).parameters
    overrides = {key: value for key, value in created.get("_args", {}).items() if key not in own_arguments}
    defaults = ConfigParser(ConfigParser.load_config_files(created.get("config_file") or {}))
    if shell := context.variables_of("fire.core", "_Fire"):
        install_excepthook()
        _restore_text(parser, overrides, shell["args"])

    for key in {*parser.get(), *overrides}:
        value = parser[key]
        parse = _PARSERS.get(key) or (_boolean if isinstance(defaults.get(key), bool) else None)
        if key in overrides and str(value).lower() in ("null", "none") and defaults.get(key) is None:
            parser[key] = None
        elif parse and value is not None and not (isinstance(value, str) and value.startswith(("$", "@", "%"))):
            try:
                parser[key] = parse(value)
            except UserError:
                raise
            except ValueError as error:
                raise UserError(f"--{key} needs {error}, and was given {value!r}.") from None

    # A host, which adds keys of its own, comes through neither of these.
    if context.variables_of(context.SCRIPTS, "run") or context.variables_of("mskmri.bundle.workflows", "open_workflow"):
        _refuse_unknown(parser, overrides)
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if processes > 1 and not parser.get("multi_gpu"):
        raise UserError(
            "under torchrun, add configs/multi_gpu.json to --config_file, or each process would work alone."
        )
    if "training" in parser:
        _adapt_training(parser, overrides)


def _restore_text(parser: ConfigParser, overrides: Mapping[str, Any], arguments: Sequence[str]) -> None:
    """python-fire reads `2024_01` as a number and `scans#2` as `scans`. Take such values as they were typed."""
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=True):
        flag, equals, attached = argument.partition("=")
        key, text = flag[2:].replace("-", "_"), attached if equals else following
        if (
            flag.startswith("--")
            and key in TEXT_SETTINGS
            and key in overrides
            and not text.startswith(("--", "'", '"'))
        ):
            parser[key] = text


def _refuse_unknown(parser: ConfigParser, overrides: Mapping[str, Any]) -> None:
    """Refuse what nothing refers to: any such override, and an overlay's key that is nearly a setting."""
    root = Path(parser.get_parsed_content("bundle_root"))
    references = set(re.findall(r"@(\w+)", json.dumps(context.plain(parser.get())))) | {"initialize", "finalize", "run"}
    training = read_json(root / "configs/train.json") if (root / "configs/train.json").exists() else {}
    for key in sorted(parser.get().keys() - references):
        close = difflib.get_close_matches(key, references, n=1, cutoff=0.6 if key in overrides else 0.88)
        if key not in training and (key in overrides or close):
            advice = f"Did you mean --{close[0]}?" if close else "The settings are at the top of the config file."
            raise UserError(f"--{key} is not a setting of this workflow. {advice}")
        if key in _FIXED_BY_TRAINING and key in overrides and (model := Model.in_bundle(root)).is_trained:
            trained = model.classes if key == "classes" else model.settings.get(key)
            if context.plain(parser[key]) != trained:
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
    shipped = context.plain(read_json(root / "configs/train.json")) if (root / "configs/train.json").exists() else {}

    def is_default(key: str) -> bool:
        return key not in overrides and context.plain(parser.get(key)) == context.normalised(shipped.get(key))

    if start := parser.get_parsed_content("start_from"):
        earlier = Model.in_bundle(start).require_trained()
        for key, value in (earlier.recipe | {"classes": tuple(earlier.classes)}).items():
            if is_default(key):
                parser[key] = value
    elif (
        is_default("classes") and not any(parser.get(key) for key in ("labels", "label_map")) and parser["dataset_dir"]
    ):
        folder, classes, task = (parser.get_parsed_content(key) for key in ("dataset_dir", "classes", "task"))
        if names := own_classes(Path(folder), classes, task):
            log.info(f"The classes are the dataset's own: {', '.join(names)}. --classes sets their order.")
            parser["classes"] = tuple(names)


def recipe() -> dict[str, Any]:
    """The calling config's top-level entries, less those that say where or how it runs rather than what it learns."""
    where = (
        *PATH_SETTINGS,
        "_meta_",
        "pretrained",
        "resume",
        "device",
        "num_workers",
        "label_map",
        "columns",
        "series",
    )
    how = ("initialize", "finalize", "multi_gpu", "module", "split_shares", "compile", "precision", "slices_per_pass")
    return {
        key: value for key, value in context.plain(context.calling_parser().get()).items() if key not in where + how
    }
