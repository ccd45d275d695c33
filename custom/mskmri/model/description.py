"""`model.json`: all that a prediction needs besides the weights. docs/formats.md lists its keys."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from importlib import metadata
from typing import Any

import numpy as np

from mskmri import __version__
from mskmri.errors import UserError
from mskmri.files import digest
from mskmri.io.series.contrast import FLUID_SENSITIVE
from mskmri.model.building import loader_of, reads_whole_study
from mskmri.model.decision import Decision
from mskmri.model.migration import description_from_format_1
from mskmri.model.naming import OWN_FINDINGS
from mskmri.model.proof import LEVEL

FORMAT_VERSION = 2
_DECISION_KEYS = {"threshold_rule": "rule", "threshold_class": "positive", "threshold": "threshold", "shares": "shares"}


@dataclass
class Validation:
    """Enough to choose another threshold later. The rows are sorted, so that none can be traced to its exam."""

    auc: float
    labels: list[int]
    probabilities: list[list[float]]
    p_against_chance: float | None = None  # format 1 did not test
    no_anatomy_auc: float | None = None  # of the whole training cohort

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.probabilities), np.array(self.labels)


@dataclass
class Finding:
    """One thing that a model assesses."""

    name: str
    classes: list[str]
    decision: Decision = field(default_factory=Decision)
    calibration: dict[str, Any] = field(default_factory=dict)  # a copy of the values in the weights
    validation: Validation = field(default_factory=lambda: Validation(0.5, [], []))

    @property
    def is_proven(self) -> bool:
        return (self.validation.p_against_chance or 0) <= LEVEL

    @property
    def stem(self) -> str:
        """For the name of a file about it."""
        return f"{re.sub(r'[^A-Za-z0-9]+', '_', self.name).strip('_')[:40]}-{digest(self.name)[:4]}"

    @property
    def rule(self) -> str:
        return self.decision.describe(self.classes)

    def to_json(self) -> dict[str, Any]:
        decision = {key: getattr(self.decision, name) for key, name in _DECISION_KEYS.items()}
        rest = {"calibration": self.calibration, "validation": asdict(self.validation)}
        return {"finding": self.name, "classes": self.classes, **decision, **rest}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Finding:
        decision = Decision(**{name: content[key] for key, name in _DECISION_KEYS.items()})
        validation = Validation(**content["validation"])
        return cls(content["finding"], content["classes"], decision, content["calibration"], validation)


@dataclass
class Training:
    exams: dict[str, list[int]] = field(default_factory=dict)  # by split and class
    patients: dict[str, int] = field(default_factory=dict)
    started_from: str | None = None
    best_epoch: int | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    unfamiliarity: float | None = None  # the median of patients that it was not fitted to
    members: int | None = None  # of an ensemble
    identities: list[str] = field(default_factory=list)


def _packages() -> dict[str, str]:
    return {"mskmri": __version__} | {name: metadata.version(name) for name in ("monai", "torch", "timm")}


@dataclass(kw_only=True)
class Description:
    """`network` and `preprocessing` are MONAI configs that stand alone. An untrained model has no `weights_sha256`."""

    format_version: int = FORMAT_VERSION
    name: str  # of the bundle that it was trained with
    version: str
    created: str = field(default_factory=lambda: datetime.date.today().isoformat())
    packages: dict[str, str] = field(default_factory=_packages)
    weights_sha256: str = ""
    findings: list[Finding]
    settings: dict[str, Any]
    network: dict[str, Any]
    preprocessing: dict[str, Any]
    input_size: list[int] = field(default_factory=list)  # a preprocessed slice's rows and columns
    input_peak: float = 1.0  # the largest size of a preprocessed value
    recipe: dict[str, Any] = field(default_factory=dict)
    profile: dict[str, Any] = field(default_factory=dict)
    training: Training = field(default_factory=Training)
    seen: dict[str, list[str]] = field(default_factory=lambda: {"train": [], "val": []})
    int8: dict[str, Any] | None = None  # in an int8 file: what it cost on validation

    def to_json(self) -> dict[str, Any]:
        """A single finding's keys stand at the top."""
        content = {own.name: getattr(self, own.name) for own in fields(self)} | {"training": asdict(self.training)}
        findings = [finding.to_json() for finding in self.findings]
        del content["findings"]
        return content | (findings[0] if len(findings) == 1 else {"findings": findings})

    @classmethod
    def from_json(cls, content: dict[str, Any], source: object) -> Description:
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(f"{source} was written by a later release of mskmri. Upgrade the package.")
        if content["format_version"] == 1:
            content = description_from_format_1(content)
        findings = [Finding.from_json(finding) for finding in content.get("findings", [content])]
        plain = {own.name: content[own.name] for own in fields(cls) if own.name in content}
        plain["findings"], plain["training"] = findings, Training(**content["training"])
        return cls(**plain)

    @property
    def loader(self) -> dict[str, Any]:
        return loader_of(self.preprocessing)

    @property
    def reads_whole_study(self) -> bool:
        return reads_whole_study(self.preprocessing)

    @property
    def classifier(self) -> dict[str, Any]:
        """The config of the network, before its outputs are divided among findings."""
        return self.network["network"] if self.network["_target_"] == "mskmri.for_findings" else self.network

    @property
    def rules(self) -> dict[str, Any]:
        """The fields of the loader's `SeriesRules`."""
        return {"body_part": None, "contrasts": list(FLUID_SENSITIVE)} | (self.loader.get("rules") or {})

    @property
    def identity(self) -> str:
        """Changes with the weights and with each threshold. Every export carries it."""
        points: list[Any] = []
        for decision in (finding.decision for finding in self.findings):
            points += [decision.positive, decision.shares or decision.threshold]
        return digest(self.weights_sha256, *points)[:12]

    @property
    def title(self) -> str:
        """The bundle's name if the model assesses what that name says, and otherwise its joint and findings."""
        names = [finding.name for finding in self.findings]
        if names == [OWN_FINDINGS.get(self.name, (names[0],))[0]]:
            return self.name
        return re.sub(r"\W+", "_", " ".join([self.rules["body_part"] or "", *names]).lower()).strip("_")[:48]
