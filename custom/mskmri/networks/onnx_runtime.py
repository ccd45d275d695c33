"""ONNX Runtime, the fast way on a CPU: for exported files, and for any backbone whose weights no longer change."""

from __future__ import annotations

import io
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mskmri.networks.encoder import SliceEncoder

OPSET = 18
BACKBONE = "slices", "maps"  # in an exported graph, the names of its input and output
_SLOWER = ["BiasGeluFusion"]  # than the two steps that it joins


def session_options(threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # leave the cores to the next exam's reader
    return options


def open_session(graph: Any, options: Any) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"], disabled_optimizers=_SLOWER)


class InChunks:
    """Runs a graph of slices on all cores. Each takes slices of its own, so none waits for another after a layer.

    Args:
        size: the most slices in a chunk. Their activations should stay in a core's cache.
    """

    def __init__(self, session: Any, size: int = 2) -> None:
        self.session, self.input, self.size = session, session.get_inputs()[0].name, size

    def __call__(self, slices: torch.Tensor) -> torch.Tensor:
        threads = min(torch.get_num_threads(), len(slices))
        rounds = math.ceil(len(slices) / (threads * self.size))
        chunks = slices.contiguous().tensor_split(min(len(slices), rounds * threads))
        with ThreadPoolExecutor(threads) as pool:
            return torch.cat(list(pool.map(self._run, chunks)))

    def _run(self, chunk: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.session.run(None, {self.input: chunk.numpy()})[0])


class OnnxNetwork(nn.Module):
    """An exported ONNX file that is called like the PyTorch network. Its backbone, if marked, runs in chunks."""

    def __init__(self, path: Path) -> None:
        import onnx

        super().__init__()
        graph, self.backbone = onnx.load(path), None
        self.metadata = {entry.key: entry.value for entry in graph.metadata_props}
        self.inputs, outputs = ([own.name for own in ends] for ends in (graph.graph.input, graph.graph.output))
        if {own.name for own in graph.graph.value_info}.issuperset(BACKBONE):
            parts = onnx.utils.Extractor(graph)
            backbone = open_session(parts.extract_model(["slices"], ["maps"]).SerializeToString(), session_options(1))
            finds_ranges = any(node.op_type == "DynamicQuantizeLinear" for node in graph.graph.node)
            self.backbone = InChunks(backbone, 1 if finds_ranges else 2)  # or a slice's rounding would vary with others
            graph = parts.extract_model([*self.inputs, "maps"], outputs)
        self.session = open_session(graph.SerializeToString(), session_options(torch.get_num_threads()))

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.assess(*inputs)[0]

    def assess(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        feed = {name: value.cpu().numpy() for name, value in zip(self.inputs, inputs, strict=True)}
        if self.backbone:
            feed["maps"] = self.backbone(torch.from_numpy(feed["image"][0]).transpose(0, 1)).numpy()
        logits, *more = map(torch.from_numpy, self.session.run(None, feed))
        return logits, more[0] if more else torch.zeros(1)  # a file of format 1 has only the logits


class _Maps(nn.Module):
    def __init__(self, encoder: SliceEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        maps = self.encoder.maps(slices)
        self.traced = maps.detach()
        return maps


def converted(encoder: SliceEncoder, sample: torch.Tensor) -> InChunks | None:
    """`encoder.maps` for slices like the one in `sample`. None if its graph cannot be had, or gives other values."""
    module = _Maps(encoder).eval()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            run = InChunks(_session_of(module, sample))
            other, found = run._run(torch.cat([sample.flip(2) + 0.1, sample]))
    except Exception:  # the exporter and the runtime each have their own kinds, and PyTorch can still run it
        return None
    is_same = (found - module.traced[0]).abs().max() <= 1e-3 * module.traced.abs().max()
    return run if is_same and not other.equal(found) else None


def _session_of(module: nn.Module, sample: torch.Tensor) -> Any:
    """The weights are handed over in memory: writing them into the graph would take seconds for a ViT-B."""
    import onnx
    import onnxruntime

    options: dict[str, Any] = {"input_names": ["slices"], "dynamic_axes": {"slices": {0: "count"}}, "dynamo": False}
    options |= {"export_params": False, "do_constant_folding": False, "opset_version": OPSET}
    torch.onnx.export(module, (sample,), content := io.BytesIO(), **options)  # type: ignore[arg-type]
    model, state = onnx.load_from_string(content.getvalue()), module.state_dict()
    weights = {own.name: state[own.name].contiguous().numpy() for own in model.graph.input[1:]}
    del model.graph.input[1:]
    for name, array in weights.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = model.graph.initializer.add(name=name, data_type=kind, dims=array.shape, data_location="EXTERNAL")
        tensor.external_data.add(key="location", value="memory")
    settings, values = session_options(1), list(map(onnxruntime.OrtValue.ortvalue_from_numpy, weights.values()))
    settings.add_external_initializers(list(weights), values)
    session = open_session(model.SerializeToString(), settings)
    session.weights = weights, values  # it reads them for as long as it lives
    return session
