"""Writing TorchScript and ONNX files, and checking each against the PyTorch network."""

from __future__ import annotations

import io
import json
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
import torch.nn.functional as F

from mskmri.errors import UserError
from mskmri.inference.runtime import DESCRIPTION, runnable
from mskmri.model.trained import Model
from mskmri.networks.classifier import ModuleClassifier, SliceClassifier
from mskmri.networks.onnx_runtime import BACKBONE, OPSET
from mskmri.networks.speed import for_export

TOLERANCE = 1e-4  # of a probability


def slice_counts(model: Model) -> list[int]:
    """At which an export is checked. A user's own network may take only those that it was trained on."""
    is_wrapped = model.description.classifier["_target_"] == "mskmri.ModuleClassifier"
    return sorted(set(model.description.profile["slices"])) if is_wrapped else [1, 3, 11]


def sample_inputs(model: Model, slices: int) -> tuple[torch.Tensor, ...]:
    """A smooth random exam, with one more slice in each further series. A study has one to three."""
    loader, size = model.description.loader, model.description.input_size
    is_study = model.description.reads_whole_study
    lengths = [slices + i for i in range(1 + slices % 3 if is_study else len(loader.get("planes", [model.plane])))]
    coarse = torch.rand(1, sum(lengths), 12, 12, generator=torch.Generator().manual_seed(slices))
    image = F.interpolate(coarse, size, mode="bilinear")[None]
    return (image, torch.tensor([lengths])) if len(lengths) > 1 or is_study else (image,)


def write_torchscript(path: Path, model: Model, embedded: Mapping[str, Any]) -> None:
    """`embedded` maps file names to JSON content, where MONAI and the Deploy SDK look for a bundle's configs."""
    with warnings.catch_warnings(action="ignore"):
        network = for_export(model.network(), script=True)
        try:
            script = torch.jit.script(network)
        except Exception:  # a user's module may be beyond TorchScript. `verify` finds out if its trace is too narrow
            if not isinstance(network, ModuleClassifier):
                raise
            network.module = torch.jit.trace(network.module, sample_inputs(model, slice_counts(model)[0]))
            script = torch.jit.script(network)
        torch.jit.save(script, buffer := io.BytesIO(), {name: json.dumps(value) for name, value in embedded.items()})
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):  # these hold the paths of this machine's source files
                target.writestr(f"{path.stem}/{name.partition('/')[2]}", source.read(name))


class _Assessing(torch.nn.Module):
    """With `marks`, the backbone's input and output are outputs too, which gives them names."""

    def __init__(self, network: Any, marks: bool) -> None:
        super().__init__()
        self.network, self.ends = network, list[torch.Tensor]()
        if marks:
            network.encoder.features = self._features

    def _features(self, slices: torch.Tensor) -> torch.Tensor:
        slices = slices + 0  # a tensor of its own: the tracer would give the name to a later `.float()` of it
        self.ends = [slices, self.network.encoder.maps(slices)]
        return self.ends[1] + 0

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return *self.network.assess(*inputs), *self.ends


def write_onnx(path: Path, model: Model) -> None:
    network, inputs = for_export(model.network(), script=False), sample_inputs(model, max(2, slice_counts(model)[0]))
    names, is_study = ["image", "lengths"][: len(inputs)], model.description.reads_whole_study
    marks = type(network) is SliceClassifier and not network.flips  # its one backbone runs once
    marked = BACKBONE if marks else ()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Assessing(network, marks).eval(),
            inputs,
            path,
            input_names=names,
            output_names=["logits", "unfamiliarity", *marked],
            dynamic_axes={"image": {2: "slices"}}
            | ({"lengths": {1: "series"}} if is_study else {})
            | {name: {0: "slices"} for name in marked},
            opset_version=OPSET,
            dynamo=False,  # a few seconds, where the newer exporter takes a minute for a ViT
        )
    describe_onnx(path, model.description.to_json())


def describe_onnx(path: Path, description: Mapping[str, Any]) -> None:
    """Also moves the backbone's ends from the outputs to where other programs pass over them."""
    graph = onnx.load(path)
    graph.graph.value_info.extend(graph.graph.output[2:])
    del graph.graph.output[2:]
    onnx.helper.set_model_props(graph, {DESCRIPTION: json.dumps(description)})
    onnx.save(graph, path)


def _outputs(
    network: Any, samples: list[tuple[torch.Tensor, ...]], sizes: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    logits, distances = zip(*(network.assess(*inputs) for inputs in samples), strict=True)
    return torch.cat([part.softmax(dim=1) for part in torch.cat(logits).split(sizes, dim=1)], 1), torch.cat(distances)


@torch.no_grad()
def verify(model: Model, paths: list[Path]) -> dict[str, float]:
    """Each file's largest difference in probability from the network as it was trained.

    Raises:
        UserError: one is beyond `TOLERANCE`.
    """
    network, samples = model.network(), [sample_inputs(model, count) for count in slice_counts(model)]
    expected, distances = _outputs(network, samples, model.sizes)
    differences = {}
    for path in paths:
        found, own_distances = _outputs(runnable(model, path), samples, model.sizes)
        differences[path.name] = difference = float((found - expected).abs().max())
        if not difference <= TOLERANCE or not torch.allclose(own_distances, distances, rtol=0.01, atol=0.01):
            raise UserError(f"{path.name} differs from the PyTorch model by {difference:.2g}, so nothing was exported.")
    return differences
