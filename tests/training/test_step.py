from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mskmri.config.workflows import open_workflow
from mskmri.networks.speed import Speed
from tests.helpers import KNEE, OVERLAYS, SHOULDER, TINY


def trainer_for(bundle, data, *overlays, **overrides):
    settings = TINY[bundle] | {"image_size": 32, "pretrained": False, "train#handlers": [], "epochs": 1} | overrides
    parser = open_workflow(
        bundle, "train", [OVERLAYS / f"{name}.json" for name in overlays], dataset_dir=data, **settings
    ).parser
    return parser.get_parsed_content("train#trainer"), parser.get_parsed_content("network")


def one_step(trainer, batch):
    trainer.state.iteration = 1
    return trainer._process_function(trainer, batch)


@pytest.mark.parametrize("slices_per_pass", [2, 5, 12, 1000])
def test_sixteen_accumulated_exams_equal_one_weighted_batch(graded_data, slices_per_pass):
    still = {"augmentation": "null", "head#dropout": [0, 0], "optimizer": "$torch.optim.SGD(@network.parameters(), 0)"}
    trainer, network = trainer_for(
        SHOULDER,
        graded_data,
        batch_size=16,
        precision="float32",
        slices_per_pass=slices_per_pass,
        **still,
        **{"loss#class_counts": [12, 1, 5]},
    )
    batch = [trainer.data_loader.dataset[i] for i in range(16)]
    one_step(trainer, batch)
    found = [parameter.grad.clone() for parameter in network.parameters()]

    network.zero_grad()
    logits = torch.cat([network(item["image"][None].float()) for item in batch])
    weights, labels = (torch.tensor([12, 1, 5]) / 18) ** -0.5, torch.tensor([item["label"] for item in batch])
    (F.cross_entropy(logits, labels, weights, label_smoothing=0.1, reduction="sum") / 16).backward()
    torch.testing.assert_close(found, [parameter.grad for parameter in network.parameters()], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("bundle", [KNEE, SHOULDER], ids=["knee", "shoulder"])
def test_a_step_reads_no_value_back_from_the_device(bundle, binary_data):
    """On the meta device, which holds no values, every read would raise."""
    plain = {"optimizer": "$torch.optim.SGD(@network.parameters(), 0.1)", "classes": "a,b"}
    trainer, network = trainer_for(
        bundle, binary_data, batch_size=4, slices_per_pass=8, device="meta", precision=None, **plain
    )
    output = one_step(trainer, [trainer.data_loader.dataset[i] for i in range(4)])
    assert output[0]["loss"].is_meta and all(parameter.grad is not None for parameter in network.parameters())


class FakeCard(torch.overrides.TorchFunctionMode):
    """Whatever is put on a card is fake, and what stays on the CPU keeps its values."""

    def __init__(self):
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.backward:  # its engine wants a real card. The test above runs it
            return None
        values = tree_leaves([args, kwargs])
        is_on_card = any(getattr(getattr(own, "device", own), "type", None) == "cuda" for own in values)
        with self.fake if is_on_card else nullcontext():
            return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("overlays", [[], ["convnext", "whole_study"]], ids=["own", "study"])
@pytest.mark.parametrize("bundle", [KNEE, SHOULDER], ids=["knee", "shoulder"])
def test_a_step_mixes_no_devices(bundle, overlays, binary_data):
    """Fake CUDA tensors need no card, and raise as real ones do when they meet a tensor on the CPU."""
    options = {"classes": "a,b", "precision": "float32", "batch_size": 4, "slices_per_pass": 8}
    trainer, network = trainer_for(bundle, binary_data, *overlays, **options)
    batch, trainer.state.device = [trainer.data_loader.dataset[i] for i in range(4)], torch.device("cuda", 0)
    with FakeCard():
        for module in (*network.modules(), *trainer.loss_function.modules()):
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=trainer.state.device)
                setattr(module, name, torch.nn.Parameter(fake) if isinstance(tensor, torch.nn.Parameter) else fake)
        output = one_step(trainer, batch)
        assert output[0]["loss"].is_cuda
        with pytest.raises(RuntimeError, match="device"):
            output[0]["pred"] + torch.ones(2)


@pytest.mark.parametrize("bundle", [KNEE, SHOULDER], ids=["knee", "shoulder"])
def test_bfloat16_autocast_gives_nearly_the_same_loss(bundle, binary_data):
    class Types(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution.default:
                seen.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    losses, seen = [], set()
    for precision in ("float32", "$torch.bfloat16"):
        trainer, _ = trainer_for(bundle, binary_data, classes="a,b", precision=precision, batch_size=4)
        batch = [trainer.data_loader.dataset[i] for i in range(4)]
        with Types():
            losses.append([one_step(trainer, batch)[0]["loss"].item() for _ in range(2)])
    assert losses[1] == pytest.approx(losses[0], rel=0.1) and seen == {torch.float32, torch.bfloat16}


def test_a_3d_network_of_few_slices_gets_its_true_gradient(binary_data):
    own = {"_target_": "monai.networks.nets.resnet10", "n_input_channels": 1, "num_classes": 2, "widen_factor": 0.125}
    gradients = []
    for precision in ("bfloat16", "float32"):
        trainer, network = trainer_for(KNEE, binary_data, network_def=own, precision=precision, image_size=64)
        one_step(trainer, [trainer.data_loader.dataset[0]])
        gradients.append([parameter.grad for parameter in network.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("bundle", [KNEE, SHOULDER], ids=["knee", "shoulder"])
def test_one_compilation_serves_every_slice_count(bundle, binary_data):
    torch._dynamo.reset()
    trainer, network = trainer_for(bundle, binary_data, classes="a,b")
    Speed(compile={"backend": (counter := CompileCounter())}).applied_to(network)
    for indices in ([0], [1], [2], [0, 1, 2]):
        one_step(trainer, [trainer.data_loader.dataset[i] for i in indices])
    assert counter.frame_count == 1
