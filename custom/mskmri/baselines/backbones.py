"""The knee baselines' slice networks, with the part of timm's interface that `SliceEncoder` uses."""

import os

import torch
import torch.nn.functional as F
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from mskmri.errors import UserError
from mskmri.networks.backbones import create_backbone

Pretrained = bool | str | os.PathLike


class _Staged(nn.Module):
    """Five stages in a row, which a pyramid can also read one by one."""

    def __init__(self, stages: list[nn.Module], channels: list[int]) -> None:
        super().__init__()
        self.stages, self.channels = nn.Sequential(*stages), channels
        self.feature_info = [{"module": f"stages.{i}"} for i in range(len(stages))]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.stages(x)

    @torch.jit.export
    def forward_features(self, x: torch.Tensor) -> torch.Tensor:
        return self.stages(x)


class AlexNet(_Staged):
    """MRNet (Bien et al. 2018): AlexNet's convolutions, then the spatial mean."""

    def __init__(self, pretrained: Pretrained = True) -> None:
        network = torchvision.models.alexnet()
        weights = torchvision.models.AlexNet_Weights.IMAGENET1K_V1
        try:
            if pretrained:
                state = weights.get_state_dict() if pretrained is True else torch.load(pretrained, weights_only=True)
                network.load_state_dict(state)
        except Exception as error:  # urllib, pickle and torch each have their own kinds
            raise UserError(
                f"AlexNet's weights cannot be {'downloaded' if pretrained is True else f'read from {pretrained}'} "
                f"({str(error)[:200]}). Fetch {weights.url} and give it as --pretrained FILE."
            ) from error
        layers = list(network.features)
        stages: list[nn.Module] = [nn.Sequential(*layers[a:b]) for a, b in ((0, 3), (3, 6), (6, 8), (8, 10), (10, 13))]
        super().__init__(stages, [64, 192, 384, 256, 256])
        self.pretrained_cfg = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}

    def forward_head(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(dim=(2, 3))


class _BlurPool(nn.Module):
    """A fixed 5 x 5 binomial filter at a stride of 2. Only a map that is smaller than the filter is padded."""

    kernel: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        row = torch.tensor([1.0, 4.0, 6.0, 4.0, 1.0]) / 16
        self.channels = channels
        self.register_buffer("kernel", torch.outer(row, row).repeat(channels, 1, 1, 1), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.conv2d(x, self.kernel, stride=2, padding=2 if int(x.shape[2]) < 5 else 0, groups=self.channels)


def make_convolution(inputs: int, outputs: int, size: int, *, norm: bool, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return nn.Sequential(convolution, nn.GroupNorm(1, outputs) if norm else nn.Identity(), nn.ReLU())


class _Block(nn.Module):
    def __init__(self, channels: int, size: int, repeats: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(make_convolution(channels, channels, size, norm=True) for _ in range(repeats)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.layers(x)


class ELNet(_Staged):
    """ELNet (Tsai et al. 2020) with K = 4, then the spatial maximum. It is always trained from scratch."""

    def __init__(self, pretrained: Pretrained = False, last_pool: bool = True) -> None:
        channels = [16, 32, 64, 64, 64]
        stages = [[make_convolution(1, 16, 7, norm=True, stride=2)]]
        for inputs, outputs, size, repeats in zip(channels, channels[1:], (5, 3, 3, 3), (2, 2, 1, 1), strict=False):
            stages.append([_Block(inputs, size, repeats), make_convolution(inputs, outputs, size, norm=False)])
        for stage, width in zip(stages if last_pool else stages[:-1], channels, strict=False):
            stage.append(_BlurPool(width))
        super().__init__([nn.Sequential(*stage) for stage in stages], channels)
        self.pretrained_cfg = {"mean": (0.25,), "std": (0.25,)}

    def forward_head(self, x: torch.Tensor) -> torch.Tensor:
        return x.amax(dim=(2, 3))


class ResNetSpace(nn.Module):
    """Belton et al. 2021: ResNet-18, whose last maps are multiplied by a spatial softmax that peaks at 1."""

    def __init__(self, pretrained: Pretrained = True) -> None:
        super().__init__()
        self.resnet = create_backbone("resnet18", pretrained, 256)
        self.attention = nn.Conv2d(512, 512, 1)
        self.pretrained_cfg = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
        self.feature_info = [{"module": f"resnet.layer{i}"} for i in range(1, 5)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.forward_features(x)

    def forward_features(self, x: torch.Tensor) -> torch.Tensor:
        maps = self.resnet.forward_features(x)
        scores = self.attention(maps)
        return maps * (scores - scores.amax(dim=(2, 3), keepdim=True)).exp()  # a softmax over its own maximum

    def forward_head(self, x: torch.Tensor) -> torch.Tensor:
        return self.resnet.forward_head(x)

    def get_classifier(self) -> nn.Module:
        return self.resnet.fc
