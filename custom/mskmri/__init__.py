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
    "errors": "UserError",
    "distributed": "join_process_group leave_process_group process_device",
    "io.exam": "read_exam",
    "io.series.choice": "SeriesRules",
    "datasets.layouts": "list_dataset list_unlabelled",
    "datasets.prepared": "ExamDataset",
    "datasets.loading": "exam_loader",
    "datasets.cache": "ExamCache",
    "datasets.cohort": "Cohort fit_for_training",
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
    "config.context": "bundle_root declared",
    "config.overrides": "configure recipe",
    "model.decision": "OperatingPoint",
    "model.trained": "Model trained_network",
    "model.guard": "Guard",
    "training.data": "CachedExams EmbeddingCache EmbedExams ExamBatches SeedEpochs",
    "training.step": "PackedStep Scores mixed_precision pack parameter_groups",
    "training.validation": "ValidationAUC",
    "training.publish": "Publisher starting_weights",
    "training.run": "Run run_folder",
    "training.progress": "Progress",
    "inference.predict": "Predictor",
    "inference.selection": "list_for_evaluation Overlap",
    "reports.table": "PredictionWriter",
    "reports.results": "EvaluationWriter",
    "inference.explain.explainer": "Explainer",
    "reports.heatmaps": "HeatmapWriter",
    "inference.runtime": "open_model runnable",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'mskmri' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mskmri.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
