"""MONAI bundles that classify whole knee and shoulder MRI exams.

Each name here loads on first use, so that importing the package costs nothing.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

__version__ = "0.2.0"

# Dependencies that would otherwise report their use over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_EXPORTS = {
    # For Python
    "interface": "load",
    "errors": "UserError",
    "io.exam": "read_exam",
    "io.series.choice": "SeriesRules",
    # Components
    "transforms.load": "LoadImageExamd LoadImagePlanesd LoadImageStudyd",
    "transforms.slices": (
        "OrientSlices OrientSlicesd ScaleExamIntensity ScaleExamIntensityd ResizeSlices ResizeSlicesd JoinPlanesd "
        "AverageSlices AverageSlicesd"
    ),
    "transforms.augment": "RandSliceAugment RandSliceAugmentd RandSampleSlices RandSampleSlicesd",
    "networks.attention": "TDistributionSliceAttention",
    "networks.heads": "MILMeanPoolHead MaxPoolHead GatedAttentionHead SliceTransformerHead LogSumExpHead LocatingHead",
    "networks.encoder": "SliceEncoder",
    "networks.classifier": "SliceClassifier ModuleClassifier Ensemble for_findings",
    "losses": "PenaltyWeightLoss WeightedCrossEntropyLoss",
    # The bundles' wiring. Stored configs name these, so they stay
    "config.configure": "configure settings",
    "config.context": "bundle_root",
    "devices": "process_device mixed_precision",
    "distributed": "join_process_group leave_process_group",
    "training.job": "TrainingJob",
    "training.step": "PackedStep parameter_groups",
    "training.validation": "Validation",
    "training.run": "Run",
    "model.guard": "Guard",
    "inference.runtime": "open_model",
    "inference.predict": "Predictor",
    "reports.scoring": "ScoringJob",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'mskmri' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mskmri.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
