"""The slice encoder: any timm backbone, on grey slices."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mskmri.errors import UserError
from mskmri.networks.backbones import ClassTokenBlock, HalfwayBlocks, centre_classifier, create_backbone, freeze_stages

OUTPUTS = ("pooled", "classifier", "patches")


class SliceEncoder(nn.Module):
    """Slices (N, 1, H, W) in [0, 1] -> `features` -> maps (N, C, h, w) -> `embed` -> (N, L, `out_features`).

    Slices are normalised as the backbone's weights expect. A transformer's tokens are a map of (N, C, tokens, 1).

    Args:
        backbone: a timm name, or a factory of a module with timm's `forward_features` and `forward_head`, which is
            called with `pretrained`.
        image_size: the side of a slice. A ViT's position embeddings are resampled to it.
        pretrained: download the weights (True), read them from a file, or start from random ones (False).
        output: "pooled" is the backbone's own pooling, and "classifier" its ImageNet layer on top of that; L is 1.
            "patches" keeps every position of the map, L of them.
        normalisation: (mean, std), each with a value for every channel, in place of the weights' own.
        freeze: train nothing in the backbone.
        frozen_stages: train nothing in this many of a CNN's first stages, or of a ViT's blocks, nor before them.
        freeze_norm: keep BatchNorm's pretrained statistics. Otherwise each exam is normalised by its own.
        halfway: a ViT's patches also hold what its middle block saw. It changes no other backbone or output.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self,
        backbone: str | Callable[..., Any],
        *,
        image_size: int = 224,
        pretrained: bool | str | os.PathLike = True,
        output: str = "pooled",
        normalisation: Sequence[Sequence[float]] | None = None,
        freeze: bool = False,
        frozen_stages: int = 0,
        freeze_norm: bool = True,
        halfway: bool = False,
    ) -> None:
        super().__init__()
        if output not in OUTPUTS:
            raise UserError(f"the encoder's output {output!r} is not one of {', '.join(OUTPUTS)}.")
        options = {} if output == "classifier" else {"num_classes": 0}
        self.backbone: Any = (
            create_backbone(backbone, pretrained, image_size, **options)
            if isinstance(backbone, str)
            else backbone(pretrained=pretrained)
        )
        if output == "classifier" and pretrained:
            centre_classifier(self.backbone)
        config = getattr(self.backbone, "pretrained_cfg", {})
        mean, std = normalisation or (config.get("mean", [0.0]), config.get("std", [1.0]))
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))
        self.image_size, self.fixed_size = image_size, bool(config.get("fixed_input_size"))
        self.patches, self.freeze, self.freeze_norm = output == "patches", freeze, freeze_norm
        self.prefix_tokens = int(getattr(self.backbone, "num_prefix_tokens", 0))
        self.channels_last = getattr(self.backbone, "output_fmt", "") == "NHWC"
        if not self.patches and ClassTokenBlock.fits(self.backbone):
            self.backbone.blocks[-1] = ClassTokenBlock(self.backbone.blocks[-1])
        if halfway and self.patches and type(self.backbone) is VisionTransformer:
            self.backbone.blocks = HalfwayBlocks(*self.backbone.blocks)
        self.backbone.requires_grad_(not freeze)
        if frozen_stages:
            freeze_stages(self.backbone, frozen_stages)
        for parameter in self.backbone.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

        self.eval()
        try:
            with torch.no_grad():
                native = self.backbone.forward_features(self._normalised(torch.zeros(1, 1, image_size, image_size)))
                self.has_tokens = native.dim() == 3
                maps = self._as_maps(native)
                self.out_features = int(self.embed(maps).shape[2])
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"the backbone cannot take slices of {image_size} pixels ({error}). Change --image_size."
            ) from error
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self.freeze)
        if mode and self.freeze_norm:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        return self.embed(self.features(slices))

    def features(self, slices: torch.Tensor) -> torch.Tensor:
        """`mskmri.networks.speed` puts faster ways to the same result in its place."""
        return self.maps(slices)

    def embed(self, maps: torch.Tensor) -> torch.Tensor:
        if self.patches:
            return maps.flatten(2).transpose(1, 2)[:, self.prefix_tokens if self.has_tokens else 0 :]
        if self.has_tokens:
            maps = maps[:, :, :, 0].transpose(1, 2)
        elif self.channels_last:
            maps = maps.permute(0, 2, 3, 1)
        return self.backbone.forward_head(maps).unsqueeze(1)

    def _normalised(self, slices: torch.Tensor) -> torch.Tensor:
        if self.fixed_size and (slices.shape[2] != self.image_size or slices.shape[3] != self.image_size):
            slices = F.interpolate(slices, [self.image_size, self.image_size], mode="bicubic")
        return ((slices - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def _as_maps(self, native: torch.Tensor) -> torch.Tensor:
        if self.has_tokens:
            return native.transpose(1, 2).unsqueeze(3)
        return native.permute(0, 3, 1, 2) if self.channels_last else native

    def maps(self, slices: torch.Tensor) -> torch.Tensor:
        return self._as_maps(self.backbone.forward_features(self._normalised(slices)))
