"""MONAI bundles that classify whole knee and shoulder MRI exams.

Each name here loads on first use, so that importing the package costs nothing.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

__version__ = "0.1.0"

# Dependencies that would otherwise report their use over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_EXPORTS = {
    "errors": "UserError",
    "distributed": "join_process_group leave_process_group process_device",
    "data.exam": "read_exam",
    "data.series": "SeriesRules",
    "data.layouts": "list_dataset list_unlabelled",
    "data.prepared": "ExamDataset",
    "data.loading": "exam_loader",
    "data.cache": "ExamCache",
    "data.cohort": "Cohort fit_for_training",
    "transforms.load": "LoadImageExamd LoadImagePlanesd",
    "transforms.slices": (
        "OrientSlices OrientSlicesd ScaleExamIntensity ScaleExamIntensityd ResizeSlices ResizeSlicesd JoinPlanesd"
    ),
    "transforms.augment": "RandSliceAugment",
    "networks.attention": "TDistributionSliceAttention",
    "networks.heads": "MILMeanPoolHead MaxPoolHead GatedAttentionHead SliceTransformerHead LogSumExpHead",
    "networks.encoder": "SliceEncoder",
    "networks.classifier": "SliceClassifier Ensemble",
    "losses": "PenaltyWeightLoss WeightedCrossEntropyLoss",
    "bundle.context": "bundle_root declared",
    "bundle.overrides": "configure recipe",
    "bundle.decision": "OperatingPoint",
    "bundle.model": "Model trained_network",
    "bundle.store": "require_writable",
    "training.data": "CachedExams EmbeddingCache EmbedExams ExamBatches SeedEpochs",
    "training.step": "PackedStep Scores mixed_precision pack parameter_groups",
    "training.validation": "ValidationAUC",
    "training.publish": "Publisher starting_weights",
    "training.run": "Run",
    "training.progress": "Progress",
    "evaluation.predict": "Predictor",
    "evaluation.selection": "list_for_evaluation Overlap",
    "evaluation.table": "PredictionWriter",
    "evaluation.results": "EvaluationWriter",
    "explain.explainer": "Explainer",
    "explain.writer": "HeatmapWriter",
    "export.runtime": "open_model runnable",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'mskmri' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mskmri.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
