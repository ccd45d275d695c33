"""A trained model: `model.json`, which describes it, and the weights or exported file that it describes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from mskmri.console import some, workflow_command
from mskmri.datasets.findings import Labels, findings_of
from mskmri.errors import UserError
from mskmri.files import read_csv, read_json
from mskmri.model import store
from mskmri.model.building import (
    add_scripts_to_path,
    build,
    component_name,
    require_repeatable,
    standalone,
    without_downloads,
)
from mskmri.model.decision import Decision
from mskmri.model.description import Description, Finding
from mskmri.model.guard import Guard
from mskmri.model.naming import finding_name
from mskmri.model.proof import LEVEL

RAW_FACTOR = 4  # an input this many times beyond the training exams' values was not preprocessed


def check_bundle(bundle: str | os.PathLike) -> Path:
    root = Path(bundle)
    if not any((root / name).is_file() for name in ("configs/train.json", "models/model.json")):
        raise UserError(f"{root} is not a bundle: it has no configs/train.json. `mskmri init` makes one.")
    add_scripts_to_path(root)
    return root


@dataclass
class Model:
    """What a bundle or an exported file holds.

    Attributes:
        bundle: the folder with its weights, or None where only an exported file is at hand.
        dataset: `dataset.json`: the training table's place, how it was read, and its patients. No export has it.
        split: the rows of `split.csv`. No export has them.
    """

    description: Description
    bundle: Path | None = None
    dataset: dict[str, Any] = field(default_factory=dict)
    split: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def in_bundle(cls, bundle: str | os.PathLike) -> Model:
        """The bundle's model. An untrained bundle has the architecture of its train.json, which cannot score."""
        root = check_bundle(bundle)
        with store.locked(root):
            if (root / "models/model.json").exists():
                return cls._trained(root)
            if (root / "models/model.pt").exists():
                raise UserError(f"{root / 'models/model.json'} is missing, and model.pt cannot be used without it.")
        parser = ConfigParser(read_json(root / "configs/train.json") | {"listing": "$None"})
        parser["encoder::pretrained"] = False
        meta, classes = read_json(root / "configs/metadata.json"), standalone("classes", parser)
        entries = parser.get("findings") or []
        named = findings_of(classes, entries.split(",") if isinstance(entries, str) else entries)
        description = Description(
            name=meta["name"],
            version=meta["version"],
            findings=[Finding(own.column or finding_name(meta["name"], classes), own.classes) for own in named],
            settings={key: standalone(key, parser) for key in ("plane", "task", "backbone", "image_size", "epochs")},
            network=without_downloads(standalone("network_def", parser)),
            preprocessing=standalone("preprocessing", parser),
        )
        return cls(description, root)

    @classmethod
    def _trained(cls, root: Path) -> Model:
        path, dataset, split = (root / "models" / name for name in ("model.json", "dataset.json", "split.csv"))
        try:
            content, facts = read_json(path), read_json(dataset) if dataset.exists() else {}
            model = cls(Description.from_json(content, path), root, facts, read_csv(split) if split.exists() else [])
        except (ValueError, KeyError, TypeError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"{path} or a file beside it is damaged ({error}). Restore it, or train again.") from None
        if "finding" not in content and (column := (facts.get("columns") or {}).get("label")):
            model.finding.name = finding_name(model.description.name, model.classes, model.settings["task"], column)
        return model

    @property
    def is_trained(self) -> bool:
        return bool(self.description.weights_sha256)

    def require_trained(self) -> Model:
        if not self.is_trained:
            line = workflow_command(self.bundle, "train", "--dataset_dir", "DATA")
            raise UserError(
                f"{self.bundle} has no trained weights (models/model.pt); none are shipped. Train it:\n  {line}"
            )
        return self

    @property
    def findings(self) -> list[Finding]:
        return self.description.findings

    @property
    def sizes(self) -> list[int]:
        return [len(finding.classes) for finding in self.findings]

    @property
    def is_proven(self) -> bool:
        """Whether any finding is. Each is one more chance for luck, so they share the level (Bonferroni)."""
        return any((own.validation.p_against_chance or 0) <= LEVEL / len(self.findings) for own in self.findings)

    @property
    def label_columns(self) -> list[Labels]:
        """How a table's labels are read for it."""
        if len(self.findings) == 1:
            return findings_of(self.classes, self.description.recipe.get("findings") or ())
        return [Labels(finding.classes, finding.name) for finding in self.findings]

    @property
    def subject(self) -> str:
        return ", ".join(finding.name for finding in self.findings)

    @property
    def finding(self) -> Finding:
        """The only one, or the first."""
        return self.description.findings[0]

    @property
    def classes(self) -> list[str]:
        return self.finding.classes

    @property
    def decision(self) -> Decision:
        return self.finding.decision

    @property
    def settings(self) -> dict[str, Any]:
        return self.description.settings

    @property
    def plane(self) -> str:
        return self.settings["plane"]

    @property
    def backbone(self) -> str:
        return component_name(self.settings["backbone"])

    @property
    def identity(self) -> str:
        return self.description.identity

    @property
    def version(self) -> str:
        return f"{self.description.title} {self.description.version}+{self.identity}"

    def seen(self, *splits: str) -> set[str]:
        """The fingerprints of the exams in these splits ("train", "val")."""
        return {fingerprint for split in splits for fingerprint in self.description.seen[split]} - {""}

    def splits(self) -> dict[str, str]:
        """The split of each exam that the model knows, by fingerprint."""
        held_out = {own: "test" for row in self.split if row["split"] == "test" for own in row["fingerprint"].split()}
        return held_out | dict.fromkeys(self.seen("val"), "val") | dict.fromkeys(self.seen("train"), "train")

    def limits(self) -> dict[str, Any]:
        """The arguments of its `Guard`, as JSON."""
        contrasts = self.description.rules["contrasts"]
        limits = {"profile": self.description.profile, "contrasts": contrasts, "proven": self.is_proven}
        return limits | {"is_plain": len(self.findings) == 1 and not self.description.reads_whole_study}

    def guard(self, accept: object = None) -> Guard:
        return Guard(**self.limits(), accept=accept)

    def preprocessing(self) -> Any:
        return require_repeatable(build(self.description.preprocessing))

    def network(self) -> Any:
        """The network in evaluation mode on the CPU, with its weights loaded strictly. Nothing is downloaded."""
        if not self.is_trained:
            return build(self.description.network).eval()
        state, is_described = self._weights()
        with torch.random.fork_rng(devices=[]), _SkipRandomFill():
            network = build(self.description.network)
        self.load_into(network, state, assign=True)
        if not is_described:
            raise UserError(
                f"{self.weights_file} does not hold the weights that model.json describes, so the threshold would "
                "not fit them. Copy both files from one training run."
            )
        network.largest_input = RAW_FACTOR * self.description.input_peak
        return network.eval()

    @property
    def weights_file(self) -> Path:
        if self.bundle is None:
            raise UserError("this needs the bundle's PyTorch weights, which an exported file lacks. Give the bundle.")
        return self.bundle / "models/model.pt"

    def _weights(self) -> tuple[dict[str, Any], bool]:
        """The state, and whether it has the description's hash. A run may have saved another model meanwhile."""
        path, wanted = self.weights_file, self.description.weights_sha256
        with store.locked(path.parents[1]):
            for folder in (path.parent, *store.earlier_models(path.parents[1])):
                files = folder / "model.json", folder / "model.pt"
                if all(file.exists() for file in files) and wanted.encode() in files[0].read_bytes():
                    path = files[1]
                    break
            if not self.weights_file.exists():
                raise UserError(f"{self.weights_file} is missing. Restore it, or train again.")
            file = path.open("rb")
        try:
            with file:
                is_described = hashlib.file_digest(file, "sha256").hexdigest() == wanted
                file.seek(0)
                return dict(torch.load(file, map_location="cpu", weights_only=True)), is_described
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
