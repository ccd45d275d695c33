"""A bundle that is being served, and that takes up a new model once that can be loaded."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from mskmri.apps.watch.audit import Audit, Kind
from mskmri.console import log
from mskmri.errors import user_error_behind
from mskmri.files import state_of
from mskmri.interface import load
from mskmri.model.description import Finding


class Slot:
    """Its `name` is its path as given, so that a link can be pointed at another bundle."""

    def __init__(self, path: Path, accept: Sequence[str], audit: Audit) -> None:
        self.path, self.name, self.accept, self.audit = path, str(path.absolute()), accept or None, audit
        self.trouble, self._stamp = "", self._written()
        self._load()

    def _written(self) -> list:
        stamps = []
        for file in (self.path, self.path / "models/model.json", self.path / "models/model.pt"):
            with suppress(OSError):
                if file.is_file():
                    stamps.append((file.resolve(), state_of(file)))
        return stamps

    def _load(self) -> None:
        self.served = load(self.path, accept=self.accept)
        model = self.served.model
        findings = {finding.name: _on_validation(finding) for finding in model.findings}
        unfamiliarity = model.description.training.unfamiliarity
        self.audit.add(
            Kind.MODEL, bundle=self.name, model=model.version, findings=findings, unfamiliarity=unfamiliarity
        )
        log.info(f"Serving {model.version}, from {self.path}.")

    def renew(self) -> None:
        """A model that is half copied, damaged or unproven leaves the one that is serving."""
        if (stamp := self._written()) != self._stamp:
            self.trouble, self._stamp = "", stamp
            try:
                self._load()
            except Exception as error:  # whatever is wrong with the new files
                self.trouble = f"The new model in {self.path} is not used: {user_error_behind(error) or error}"


def _on_validation(finding: Finding) -> dict[str, float]:
    probabilities, labels = finding.validation.arrays()
    return {
        "exams": len(labels),
        "auc": finding.validation.auc,
        "called": float(np.mean(finding.decision(probabilities) > 0)),
    }
