import pytest
import timm
import torch
from monai.bundle import ConfigParser
from torch.nn.utils.rnn import pad_sequence

import mskmri
from mskmri.baselines import WeightedSumHead
from mskmri.networks import speed
from mskmri.networks.speed import Speed
from tests.helpers import refusal

HEADS = [
    mskmri.MILMeanPoolHead,
    mskmri.MaxPoolHead,
    mskmri.GatedAttentionHead,
    mskmri.SliceTransformerHead,
    mskmri.LogSumExpHead,
    WeightedSumHead,
]


def classifier(backbone="test_resnet", head=mskmri.MaxPoolHead, size=32, **options):
    torch.manual_seed(0)
    encoder = mskmri.SliceEncoder(backbone, image_size=size, pretrained=False, **options)
    network = mskmri.SliceClassifier(encoder, head, 3, mskmri.TDistributionSliceAttention())
    for parameter in network.head.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return network.eval()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("backbone", "output"), [("test_resnet", "classifier"), ("test_vit", "pooled"), ("test_vit", "patches")]
)
@torch.no_grad()
def test_a_batch_and_a_script_change_no_exams_result(backbone, output, head):
    network = classifier(backbone, head, output=output)
    exams, lengths = [torch.rand(1, 1, count, 32, 32) for count in (17, 61, 1)], torch.tensor([17, 61, 1])
    expected = torch.cat([network(exam) for exam in exams])
    padded = pad_sequence([exam[0, 0] for exam in exams], batch_first=True, padding_value=torch.nan)[:, None]
    torch.testing.assert_close(network(torch.cat(exams, dim=2), lengths), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network(padded, lengths), expected, atol=1e-4, rtol=1e-4)
    if head in HEADS[:2] or output == "patches":
        torch.testing.assert_close(torch.jit.script(network)(padded, lengths), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "test_resnet",
        "test_vit",
        "test_vit3",
        "test_efficientnet",
        "test_convnext",
        "test_mambaout",
        "test_nfnet",
        "tf_efficientnet_lite0",
    ],
)
@torch.no_grad()
def test_the_fast_encoder_equals_timm(name, monkeypatch):
    monkeypatch.setattr(speed, "WORTH_CONVERTING", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)  # they get uneven shares of the slices
    mean, std = torch.tensor([[0.485, 0.456, 0.3], [0.229, 0.3, 0.2]]).view(2, 3, 1, 1)
    normalisation = [values.flatten().tolist() for values in (mean, std)]
    encoder = mskmri.SliceEncoder(
        name, image_size=160, pretrained=False, output="classifier", normalisation=normalisation
    ).eval()
    for module in encoder.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.uniform_(0.5, 1)
    plain = timm.create_model(name).eval()
    plain.load_state_dict(encoder.backbone.state_dict())
    Speed(fixed=True).applied_to(mskmri.SliceClassifier(encoder, mskmri.MaxPoolHead, 2))
    slices = torch.rand(15, 1, 160, 160)
    encoder(slices[:1])
    encoder.backbone.forward_features = None  # so only ONNX Runtime can answer
    torch.testing.assert_close(encoder(slices)[:, 0], plain((slices - mean) / std), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_backbone_that_onnx_cannot_hold_still_runs(monkeypatch):
    monkeypatch.setattr(speed, "WORTH_CONVERTING", 0)
    network, image = classifier(), torch.rand(1, 1, 3, 32, 32)
    network.encoder.backbone.act1.forward = lambda x: torch.from_numpy(x.numpy().clip(0))  # a trace would freeze it
    expected = network(image)
    torch.testing.assert_close(Speed(fixed=True).applied_to(network)(image), expected, atol=1e-4, rtol=1e-4)


def test_folding_batch_norm_in_training_changes_no_gradient():
    networks, image = [classifier().train() for _ in range(2)], torch.rand(1, 1, 3, 32, 32)
    for network in networks:
        torch.manual_seed(1)
        for module in (module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.data.uniform_(0.5, 1)
    Speed().applied_to(networks[0])
    folded, plain = (torch.autograd.grad(own(image)[0, 1], list(own.parameters())) for own in networks)
    torch.testing.assert_close(folded, plain, atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_halfway_patches_are_the_sum_of_timms_own_intermediates():
    encoder = mskmri.SliceEncoder("test_vit", image_size=32, pretrained=False, output="patches", halfway=True).eval()
    plain, slices = timm.create_model("test_vit", img_size=32, num_classes=0).eval(), torch.rand(2, 1, 32, 32)
    plain.load_state_dict(encoder.backbone.state_dict())
    options = {"norm": True, "output_fmt": "NLC", "intermediates_only": True}
    middle, last = plain.forward_intermediates((slices - encoder.mean) / encoder.std, [2, 5], **options)
    torch.testing.assert_close(torch.jit.script(encoder)(slices), plain.norm(middle + last), atol=1e-4, rtol=1e-4)


def test_batch_norm_stays_frozen_in_training():
    network = classifier().train()
    before = {name: buffer.clone() for name, buffer in network.named_buffers()}
    network(torch.rand(1, 1, 4, 32, 32))
    assert all(buffer.equal(before[name]) for name, buffer in network.named_buffers())


def test_local_weights_keep_their_imagenet_softmax(tmp_path):
    source = timm.create_model("test_resnet").eval()
    source.fc.bias.data -= 7
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    encoder = mskmri.SliceEncoder(
        "test_resnet", image_size=32, pretrained=tmp_path / "weights.pth", output="classifier"
    )
    image = torch.rand(1, 3, 32, 32)
    logits = encoder.eval().backbone(image)
    torch.testing.assert_close(logits.softmax(1), source(image).softmax(1))
    assert abs(logits.mean()) < 1e-5
    assert "fit test_vit" in refusal(
        mskmri.SliceEncoder, "test_vit", image_size=32, pretrained=tmp_path / "weights.pth"
    )


def test_components_work_alone_in_any_config():
    parser = ConfigParser(
        {
            "head": {"_target_": "mskmri.MILMeanPoolHead", "in_features": 8, "num_classes": 3},
            "attention": {"_target_": "mskmri.TDistributionSliceAttention"},
            "loss": {"_target_": "mskmri.PenaltyWeightLoss", "num_classes": 3},
        }
    )
    head, attention, loss = (parser.get_parsed_content(key) for key in ("head", "attention", "loss"))
    features = attention(torch.rand(5, 8, 2, 2)).mean(dim=(2, 3))[None]
    torch.testing.assert_close(head.eval()(features), head.mlp(features.mean(dim=1)))
    assert loss(head(features), torch.tensor([[1]])) > 0


@pytest.mark.parametrize(("name", "first_learning"), [("test_resnet", "layer2"), ("test_convnext", "stages.2")])
def test_frozen_stages_are_the_first_ones(name, first_learning):
    encoder = mskmri.SliceEncoder(name, image_size=64, pretrained=False, frozen_stages=2)
    encoder(torch.rand(2, 1, 64, 64)).sum().backward()
    names = [name for name, _ in encoder.backbone.named_parameters()]
    start = next(i for i, name in enumerate(names) if name.startswith(first_learning))
    assert [name for name, own in encoder.backbone.named_parameters() if own.grad is not None] == names[start:]
