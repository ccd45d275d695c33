"""A trained model: `model.json`, which describes it, and the weights or exported file that it describes."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ComponentLocator, ConfigParser

from mskmri.config.context import declared
from mskmri.console import some, workflow_command
from mskmri.errors import UserError
from mskmri.files import digest, file_sha256, read_csv, read_json
from mskmri.model import store
from mskmri.model.decision import Decision

FORMAT_VERSION = 1
PATH_SETTINGS = ("bundle_root", "dataset_dir", "labels", "output_dir", "cache_dir", "model", "start_from")
_shared_locator = cache(ComponentLocator)  # each new one scans all of MONAI


def build(config: Any) -> Any:
    """Instantiate a config that stands alone."""
    parser = ConfigParser({"item": copy.deepcopy(config)})
    parser.locator = _shared_locator()
    return parser.get_parsed_content("item")


def without_downloads(config: Any) -> Any:
    if isinstance(config, dict):
        return {key: False if key == "pretrained" else without_downloads(value) for key, value in config.items()}
    return [without_downloads(item) for item in config] if isinstance(config, list) else config


def check_bundle(bundle: str | os.PathLike) -> Path:
    root = Path(bundle)
    if not any((root / name).is_file() for name in ("configs/train.json", "models/model.json")):
        raise UserError(f"{root} is not a bundle: it has no configs/train.json. `mskmri init` makes one.")
    return root


@dataclass
class Model:
    """`description` is the content of `model.json`; docs/formats.md lists its keys.

    Attributes:
        bundle: the folder with its weights, or None where only an exported file is at hand.
    """

    description: dict[str, Any]
    bundle: Path | None = None

    @classmethod
    def in_bundle(cls, bundle: str | os.PathLike) -> Model:
        """The bundle's model. An untrained bundle has the architecture of its train.json, which cannot score."""
        root = check_bundle(bundle)
        store.settle(root / "models")
        if (path := root / "models/model.json").exists():
            try:
                return cls.described_by(read_json(path), path, root)
            except (ValueError, KeyError, TypeError) as error:
                if isinstance(error, UserError):
                    raise
                raise UserError(f"{path} is damaged ({error}). Restore it, or train again.") from None
        if (root / "models/model.pt").exists():
            raise UserError(f"{path} is missing, and model.pt cannot be used without it. Copy the two together.")
        parser = ConfigParser(read_json(root / "configs/train.json") | {"dataset_dir": None, "labels": None})
        settings = {key: declared(key, parser) for key in ("plane", "task", "backbone", "image_size", "epochs")}
        parts = {"classes": declared("classes", parser), "preprocessing": declared("preprocessing", parser)}
        return cls(parts | {"settings": settings, "network": without_downloads(declared("network_def", parser))}, root)

    @classmethod
    def described_by(cls, description: dict[str, Any], source: Path, bundle: Path | None = None) -> Model:
        if description["format_version"] > FORMAT_VERSION:
            raise UserError(f"{source} was written by a later release of mskmri. Upgrade the package.")
        return cls(description, bundle)

    @property
    def is_trained(self) -> bool:
        return "weights_sha256" in self.description

    def require_trained(self) -> Model:
        if not self.is_trained:
            line = workflow_command(self.bundle, "train", "--dataset_dir", "DATA")
            raise UserError(
                f"{self.bundle} has no trained weights (models/model.pt); none are shipped. Train it:\n  {line}"
            )
        return self

    @property
    def classes(self) -> list[str]:
        return self.description["classes"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.description["settings"]

    @property
    def plane(self) -> str:
        return self.settings["plane"]

    @property
    def backbone(self) -> str:
        backbone = self.settings["backbone"]
        return backbone if isinstance(backbone, str) else backbone["_target_"].rpartition(".")[2]

    @property
    def recipe(self) -> dict[str, Any]:
        """The entries of the training config that differed from the bundle's train.json."""
        return self.description.get("recipe", {})

    @property
    def dataset(self) -> dict[str, Any]:
        """`dataset.json`: the training table's place, how it was read, and its patients. No export has it."""
        path = Path(self.bundle or "", "models/dataset.json")
        return read_json(path) if self.bundle and path.exists() else {}

    @property
    def split(self) -> list[dict[str, str]]:
        """The rows of `split.csv`. No export has them."""
        path = Path(self.bundle or "", "models/split.csv")
        return read_csv(path) if self.bundle and path.exists() else []

    def seen(self, *splits: str) -> set[str]:
        """The fingerprints of the exams in these splits ("train", "val")."""
        return {fingerprint for split in splits for fingerprint in self.description["seen"][split]} - {""}

    def splits(self) -> dict[str, str]:
        """The split of each exam that the model knows, by fingerprint."""
        held_out = {row["fingerprint"]: "test" for row in self.split if row["split"] == "test"}
        return held_out | dict.fromkeys(self.seen("val"), "val") | dict.fromkeys(self.seen("train"), "train")

    @property
    def decision(self) -> Decision:
        return Decision(*(self.description[key] for key in ("threshold_rule", "threshold_class", "threshold")))

    def with_decision(self, decision: Decision) -> Model:
        keys = {"threshold_rule": decision.rule, "threshold_class": decision.positive, "threshold": decision.threshold}
        return Model(self.description | keys, self.bundle)

    @property
    def identity(self) -> str:
        """Changes with the weights and with the threshold. Every export carries it."""
        return digest(self.description["weights_sha256"], self.decision.positive, self.decision.threshold)[:12]

    @property
    def version(self) -> str:
        return f"{self.description['name']} {self.description['version']}+{self.identity}"

    def preprocessing(self) -> Any:
        return build(self.description["preprocessing"])

    def network(self) -> Any:
        """The network in evaluation mode on the CPU, with its weights loaded strictly. Nothing is downloaded."""
        if not self.is_trained:
            return build(self.description["network"]).eval()
        state = self.weights()
        with torch.random.fork_rng(devices=[]), _SkipRandomFill():
            network = build(self.description["network"])
        self.load_into(network, state, assign=True)
        if file_sha256(self.weights_file) != self.description["weights_sha256"]:
            raise UserError(
                f"{self.weights_file} does not hold the weights that model.json describes, so the threshold would "
                "not fit them. Copy both files from one training run."
            )
        return network.eval()

    @property
    def weights_file(self) -> Path:
        if self.bundle is None:
            raise UserError("this needs the bundle's PyTorch weights, which an exported file lacks. Give the bundle.")
        return self.bundle / "models/model.pt"

    def weights(self) -> dict[str, Any]:
        if not (path := self.weights_file).exists():
            raise UserError(f"{self.bundle} has no trained weights: {path} is missing. Restore it, or train again.")
        try:
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # zipfile, pickle and torch each have their own kinds
            raise UserError(f"{path} is damaged, or is not a file of weights. Restore it, or train again.") from error

    def load_into(self, network: torch.nn.Module, state: Mapping[str, Any], *, assign: bool = False) -> None:
        try:
            network.load_state_dict(state, assign=assign)
        except RuntimeError as error:
            own = network.state_dict()
            differing = [
                k for k in {**own, **state} if getattr(own.get(k), "shape", 0) != getattr(state.get(k), "shape", 0)
            ]
            raise UserError(
                f"the weights in {self.weights_file} do not fit the network: {some(differing, 3)} differ. "
                "Use model.pt with the model.json, backbone and classes that it was trained with."
            ) from error


class _SkipRandomFill(torch.overrides.TorchFunctionMode):
    """Drawing a ViT-B's initial weights takes a second, and trained ones replace them at once."""

    _FILLS = frozenset({"uniform_", "normal_", "erfinv_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_"})

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in self._FILLS:
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return func(*args, **kwargs)


def trained_network(bundle: str | os.PathLike) -> Any:
    return Model.in_bundle(bundle).network()
