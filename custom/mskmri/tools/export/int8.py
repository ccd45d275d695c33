"""Int8 export: ranges from training exams, and the cost measured on validation exams."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime.quantization as quantization
import torch

from mskmri.console import progress
from mskmri.datasets.prepared import PreparedExam, Refusal, prepare
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.inference.runtime import runnable
from mskmri.inference.selection import list_for_evaluation
from mskmri.model.trained import Model
from mskmri.networks.onnx_runtime import BACKBONE
from mskmri.training.findings import as_tensor, mean_auc

_CALIBRATION_EXAMS = 32
_CALIBRATION_SLICES = 8  # from each plane of each, because calibration keeps every layer's output
# Seven-bit weights cannot overflow on processors without VNNI, so the file gives the same answers on all.
_WEIGHTS: dict[str, Any] = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}


def splits_of(model: Model, dataset_dir: Path, labels: Path | None) -> tuple[list[Record], list[Record]]:
    train, val = (list_for_evaluation(model, dataset_dir, labels, name).checked() for name in ("train", "val"))
    if val.split != "val" or len({own for record in val.records for own in record.classes}) < sum(model.sizes):
        raise UserError(
            f"{val.source} has no val split with every class. Give the dataset that the model was trained on."
        )
    return [record for record in train.records if not record.fault], [r for r in val.records if not r.fault]


def _prepared(model: Model, records: Sequence[Record], title: str) -> Iterator[PreparedExam]:
    preprocessing = model.preprocessing()
    for record in progress(records, title):
        if isinstance(exam := prepare(preprocessing, record), Refusal):
            raise UserError(f"{record.image}: {exam.reason}")
        yield exam


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, model: Model, records: Sequence[Record]) -> None:
        self.exams = _prepared(model, records[:: math.ceil(len(records) / _CALIBRATION_EXAMS)], "Calibrating")

    def get_next(self) -> dict[str, np.ndarray] | None:
        if (exam := next(self.exams, None)) is None:
            return None
        planes = exam.image.split(exam.facts.lengths, 1)
        planes = [plane[:, :: math.ceil(plane.shape[1] / _CALIBRATION_SLICES)] for plane in planes]
        lengths = {"lengths": np.array([[plane.shape[1] for plane in planes]])} if len(exam.inputs) > 1 else {}
        return {"image": torch.cat(planes, dim=1)[None].numpy(), **lengths}


def _convolutional_nodes(graph: Any) -> list[str]:
    """The convolutions, and what lies between them and can stay in eight bits."""
    names, outputs = [], set[str]()
    for node in graph.node:
        if node.op_type == "Conv" or (node.op_type in ("Relu", "Add", "MaxPool") and outputs.issuperset(node.input)):
            names.append(node.name)
            outputs.update(node.output)
    return names


def quantise(source: Path, target: Path, model: Model, train: Sequence[Record]) -> None:
    """A CNN gets fixed ranges from `train`. A transformer or a ConvNeXt finds its own as it runs."""
    logging.disable(logging.WARNING)  # advice about its own options
    try:
        exact = onnx.load(source)
        graph = exact.graph
        graph.output.extend(own for own in graph.value_info if own.name in BACKBONE)  # outputs keep their names
        del graph.value_info[:]
        if nodes := [node.name for node in graph.node if node.op_type == "MatMul" and "/blocks" in node.name]:
            quantization.quantize_dynamic(exact, target, ["MatMul"], nodes_to_quantize=nodes, **_WEIGHTS)
        else:
            quantization.quantize_static(
                exact,
                target,
                _Samples(model, train),
                op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
                nodes_to_quantize=_convolutional_nodes(graph),
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"CalibMovingAverage": True},
                **_WEIGHTS,
            )
    finally:
        logging.disable(logging.NOTSET)


@torch.no_grad()
def measure(path: Path, model: Model, val: Sequence[Record]) -> dict[str, Any]:
    networks = runnable(model), runnable(model, path)
    rows = [[network.assess(*exam.inputs) for network in networks] for exam in _prepared(model, val, "Validating")]
    exact, rounded = (torch.cat([row[i][0] for row in rows]) for i in (0, 1))
    distances = torch.tensor([[unfamiliarity.max() for _, unfamiliarity in row] for row in rows])
    labels = as_tensor([record.labels for record in val])
    before, after = (
        [own.softmax(dim=1).numpy() for own in logits.split(model.sizes, 1)] for logits in (exact, rounded)
    )
    pairs = list(zip(model.findings, before, after, strict=True))
    return {
        "exams": len(val),
        "auc_float": mean_auc(exact, labels, model.sizes),
        "auc": mean_auc(rounded, labels, model.sizes),
        "largest_change": max(float(np.abs(p - q).max()) for _, p, q in pairs),
        "flipped_decisions": sum(int((own.decision(p) != own.decision(q)).sum()) for own, p, q in pairs),
        "newly_unfamiliar": int(((distances[:, 0] <= 1) & (distances[:, 1] > 1)).sum()),
    }
