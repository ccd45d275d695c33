"""What a practised user would reach for: bfloat16 and channels last to train, ONNX Runtime or OpenVINO to predict."""

import sys
import time
import warnings

import timm
import torch

from mskmri.devices import autocast, mixed_precision

sys.modules["openvino_telemetry"] = None  # OpenVINO then takes its own stub, which reports nothing


def epochs(network, train, val, device="cpu", compile=False, **options):
    """Yields each epoch's seconds and validation logits. The exams are (slices, label), already on the device."""
    device, precision = torch.device(device), mixed_precision(device)
    network.to(device, memory_format=torch.channels_last)
    loss, optimizer = network.recipe([1, 1], **options)
    loss.to(device)
    if compile:
        network.backbone.forward_features = torch.compile(network.backbone.forward_features)
    while True:
        began = time.perf_counter()
        network.train()
        for count, i in enumerate(torch.randperm(len(train)).tolist(), 1):
            with autocast(device, precision):
                value = loss(network(train[i][0]), train[i][1])
            (value / network.update_size).backward()
            if count % network.update_size == 0 or count == len(train):
                optimizer.step()
                optimizer.zero_grad()
        network.eval()
        with torch.no_grad(), autocast(device, precision):
            logits = torch.cat([network(slices) for slices, _ in val]).float().cpu()
        yield time.perf_counter() - began, logits


def in_memory(exams, device="cpu"):
    pairs = (exams[i] for i in range(len(exams)))
    return [(x.to(device, memory_format=torch.channels_last), torch.tensor([y], device=device)) for x, y in pairs]


class _Backbone(torch.nn.Module):
    def __init__(self, name, size):
        super().__init__()
        self.backbone = timm.create_model(name, pretrained=True, **({"img_size": size} if "vit" in name else {}))

    def forward(self, slices):
        return self.backbone.forward_features(slices)


def runtimes(name, count, size, folder):
    """By name, an action that runs timm's backbone alone on `count` slices, two at a time."""
    import onnxruntime
    import openvino

    path, slices = folder / "peer.onnx", torch.rand(count, 3, size, size)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(_Backbone(name, size).eval(), (slices[:2],), path, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whichever is timed next
    session, core, cores = (
        onnxruntime.InferenceSession(path, options),
        openvino.Core(),
        {"INFERENCE_NUM_THREADS": threads},
    )
    runs = {
        "ONNX Runtime": lambda pair: session.run(None, {"x": pair}),
        "OpenVINO, float32": core.compile_model(path, "CPU", cores | {"INFERENCE_PRECISION_HINT": "f32"}),
        "OpenVINO, default": core.compile_model(path, "CPU", cores),
    }
    pairs = [pair.numpy() for pair in slices.split(2)]
    return {key: lambda run=run: list(map(run, pairs)) for key, run in runs.items()}
