"""The table of settings: each one's type, which workflows use it, and where a trained bundle keeps it.

A config's other top-level entries are `WIRING`, or else components such as the loss, which are kept in the recipe.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import Enum, Flag, auto
from typing import Any, NamedTuple

from mskmri.config import values
from mskmri.config.values import anything, boolean, count, name, names, pairs, path, positive, text, whole
from mskmri.errors import Cause, UserError


class Workflow(Flag):
    TRAIN = auto()
    EVALUATE = auto()
    INFERENCE = auto()


class Kept(Enum):
    NO = "nowhere: it says where or how a run goes"
    RECIPE = "in model.json and train.json. A resumed run must repeat it"
    FREE = "in model.json and train.json. A resumed run may change it"
    TABLE = "in dataset.json, so that evaluation reads the training table as training did"


class Setting(NamedTuple):
    parse: Callable[[Any], Any]
    workflows: Workflow
    kept: Kept


TRAIN, EVALUATE = Workflow.TRAIN, Workflow.EVALUATE
SCORING = EVALUATE | Workflow.INFERENCE
EVERY = TRAIN | SCORING
WIRING = {
    "imports", "format", "extends", "_desc_", "_meta_", "initialize", "run", "training", "finalize", "multi_gpu",
    "settings", "job", "listing", "cohort", "network", "scores", "module", "train", "validate",
}  # fmt: skip


def _setting(parse: Callable, workflows: Workflow, kept: Kept = Kept.NO, default: Any = None) -> Any:
    return field(default=default, metadata={"setting": Setting(parse, workflows, kept)})


@dataclass
class Settings:
    """One workflow's values. The bundles' configs give the defaults; those here serve configs that lack a setting.

    Attributes:
        declared: gives an entry of the config as JSON that stands alone.
        recipe: the entries that a trained model keeps, as the config has them.
    """

    workflow: Workflow
    declared: Callable[[str], Any]
    recipe: dict[str, Any]

    bundle_root: str = _setting(path, EVERY, default=".")
    dataset_dir: str | None = _setting(path, EVERY)
    labels: str | None = _setting(path, EVERY)
    output_dir: str | None = _setting(path, EVERY)
    cache_dir: str | None = _setting(path, EVERY)
    device: Any = _setting(values.device, EVERY, default="cpu")
    num_workers: int | None = _setting(whole, EVERY)
    accept: tuple[str, ...] = _setting(Cause.named, EVERY, default=())
    columns: dict[str, str] | None = _setting(pairs, EVERY, Kept.TABLE)
    label_map: dict[str, str] | None = _setting(pairs, EVERY, Kept.TABLE)
    series: str | None = _setting(text, EVERY, Kept.TABLE)
    test_on: dict[str, str] | None = _setting(pairs, TRAIN | EVALUATE, Kept.TABLE)

    findings: tuple[str, ...] = _setting(names, TRAIN, Kept.RECIPE, ())
    finding: str = _setting(name, TRAIN, Kept.FREE, "")
    classes: tuple[str, ...] = _setting(values.classes, TRAIN, Kept.RECIPE, ())
    task: str = _setting(text, TRAIN, Kept.RECIPE, "acl")
    plane: str = _setting(values.plane, TRAIN, Kept.RECIPE)
    split_shares: dict[str, float] = _setting(values.shares, TRAIN)
    skip_unusable: bool = _setting(boolean, TRAIN, default=False)
    pretrained: bool | str = _setting(values.weights, TRAIN)
    start_from: str | None = _setting(path, TRAIN)
    image_size: int = _setting(values.pixels, TRAIN, Kept.RECIPE)
    freeze_backbone: bool = _setting(boolean, TRAIN, Kept.RECIPE)
    freeze_norm: bool = _setting(boolean, TRAIN, Kept.RECIPE)
    flips: bool = _setting(boolean, TRAIN, Kept.RECIPE)
    epochs: int = _setting(count, TRAIN, Kept.FREE)
    learning_rate: float = _setting(positive, TRAIN, Kept.RECIPE)
    start_rate: float | None = _setting(positive, TRAIN, Kept.RECIPE)
    warm_up: float | None = _setting(positive, TRAIN, Kept.RECIPE)
    average_weights: float | None = _setting(values.share, TRAIN, Kept.RECIPE)
    series_dropout: float | None = _setting(values.share, TRAIN, Kept.RECIPE)
    batch_size: int = _setting(count, TRAIN, Kept.RECIPE)
    seed: int = _setting(whole, TRAIN, Kept.RECIPE)
    val_interval: int = _setting(count, TRAIN, Kept.RECIPE)
    stop_below: float | None = _setting(positive, TRAIN, Kept.FREE)
    operating_point: str = _setting(text, TRAIN, Kept.FREE)
    operating_class: str | None = _setting(name, TRAIN, Kept.FREE)
    target_sensitivity: float = _setting(values.share, TRAIN, Kept.FREE)
    resume: bool = _setting(boolean, TRAIN, default=False)
    precision: Any = _setting(values.precision, TRAIN)
    compile: bool = _setting(boolean, TRAIN, default=False)
    slices_per_pass: int | None = _setting(count, TRAIN)

    model: str | None = _setting(path, SCORING)
    explain: bool = _setting(boolean, SCORING, default=False)
    explain_method: str = _setting(text, SCORING, default="gradient")
    split: str = _setting(values.split, EVALUATE, default="test")
    group_by: tuple[str, ...] = _setting(names, EVALUATE, default=())
    readers: tuple[str, ...] = _setting(names, EVALUATE, default=())
    allow_overlap: bool = _setting(boolean, EVALUATE, default=False)
    report: bool = _setting(boolean, EVALUATE, default=True)

    @property
    def table(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys_kept(Kept.TABLE)}


SETTINGS: dict[str, Setting] = {own.name: own.metadata["setting"] for own in fields(Settings) if own.metadata}
PATHS = [key for key, setting in SETTINGS.items() if setting.parse is path]


def keys_kept(*places: Kept) -> list[str]:
    return [key for key, setting in SETTINGS.items() if setting.kept in places]


def parsed(key: str, value: Any) -> Any:
    """`value` in the type of the setting `key`. For an entry that is not in the table, text is JSON if it can be."""
    if key not in SETTINGS or value is None:
        return anything(value)
    try:
        return SETTINGS[key].parse(value)
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"--{key} needs {error}, and was given {value!r}.") from None


def recipe_of(config: dict[str, Any]) -> dict[str, Any]:
    left_out = {*WIRING, *keys_kept(Kept.NO, Kept.TABLE)}
    return {key: value for key, value in config.items() if key not in left_out}


def workflow_of(config: Any) -> Workflow:
    return TRAIN if "training" in config else EVALUATE if "allow_overlap" in config else Workflow.INFERENCE


def from_text(key: str, word: str) -> Any:
    """A command line's word as an override. MONAI would drop a null, and the bundle parses the table's settings."""
    return word if word == "null" or key in SETTINGS else anything(word)
