"""Creating timm backbones, with messages that say what to do when that fails."""

import difflib
import os
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from mskmri.errors import UserError


def create_backbone(name: str, pretrained: bool | str | os.PathLike, image_size: int, **options: Any) -> Any:
    """The timm model `name`, with downloaded weights, those of a local file, or random ones."""
    try:
        if not timm.is_model(name):
            close = difflib.get_close_matches(name, timm.list_models())
            raise UserError(f"timm has no backbone {name!r}. Did you mean {' or '.join(close or ['resnet18'])}?")
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UserError(f"timm has no weights called {name!r} ({error}) Check the part after the dot.") from None
    if config.fixed_input_size:
        options["img_size"] = image_size
    if not isinstance(pretrained, bool):
        if not Path(pretrained).is_file():
            raise UserError(f"{pretrained}: no such file. --pretrained is true, false or a file of {name} weights.")
        options["pretrained_cfg_overlay"] = {"file": str(pretrained), "custom_load": Path(pretrained).suffix == ".npz"}
    try:
        with torch.random.fork_rng(devices=[], enabled=not isinstance(pretrained, bool)):
            backbone = timm.create_model(name, pretrained=bool(pretrained), **options)
        if not isinstance(pretrained, bool):  # timm passes over missing keys whenever the classifier is dropped
            pairs = zip(backbone.named_parameters(), timm.create_model(name, **options).parameters(), strict=True)
            if unset := [key for (key, own), random in pairs if own.dim() > 1 and own.std() > 0 and own.equal(random)]:
                raise KeyError(f"it has no {unset[0]}")
        return backbone
    except Exception as error:  # the hub, safetensors, pickle and torch each have their own kinds
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if pretrained is False:
            raise UserError(f"{name} cannot be built for slices of {image_size} pixels ({reason}).") from error
        create_backbone(name, False, image_size, **options)  # raises if the weights are not to blame
        if pretrained is not True:
            raise UserError(f"{pretrained} does not hold weights that fit {name} ({reason}).") from error
        raise UserError(
            f"the pretrained weights of {name} cannot be downloaded ({reason}). On a machine with internet access, "
            f"fetch model.safetensors from {config.hf_hub_id or 'timm/' + name} on Hugging Face, and give that "
            "file as --pretrained FILE."
        ) from error


@torch.no_grad()
def centre_classifier(backbone: Any) -> None:
    """Shift the ImageNet layer so that its outputs sum to zero, which leaves their softmax as it is.

    Many timm weights give logits that are nearly all negative. A slice that is weighted down would then have the
    largest ones, and win the maximum over slices.
    """
    if isinstance(layer := backbone.get_classifier(), nn.Linear):
        for parameter in layer.parameters():
            parameter.sub_(parameter.mean(dim=0))


def freeze_stages(backbone: Any, count: int) -> None:
    """The backward pass then ends there. timm lists a backbone's modules in the order in which they run."""
    stages = [stage["module"] for stage in getattr(backbone, "feature_info", [])]
    if not 0 < count < len(stages):
        raise UserError(f"frozen_stages must be from 0 to one less than the backbone's {len(stages)} stages.")
    last = backbone.get_submodule(stages[count - 1])
    for module in backbone.modules():
        for parameter in module.parameters(recurse=module is last):
            parameter.requires_grad_(False)
        if module is last:
            return


class ClassTokenBlock(nn.Module):
    """A ViT's last block, computed for the class token alone, which is all that the head reads. Keys stay the same."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.norm1, self.attn, self.ls1, self.drop_path1 = block.norm1, block.attn, block.ls1, block.drop_path1
        self.norm2, self.mlp, self.ls2, self.drop_path2 = block.norm2, block.mlp, block.ls2, block.drop_path2

    @staticmethod
    def fits(backbone: Any) -> bool:
        if type(backbone) is not VisionTransformer or backbone.global_pool != "token":
            return False
        block = backbone.blocks[-1]
        return type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None

    def forward(self, x: torch.Tensor, attn_mask: torch.Tensor | None = None, is_causal: bool = False) -> torch.Tensor:
        qkv = self.attn.qkv(self.norm1(x)).reshape(x.shape[0], x.shape[1], 3, self.attn.num_heads, self.attn.head_dim)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        read = F.scaled_dot_product_attention(self.attn.q_norm(q[:, :, :1]), self.attn.k_norm(k), v)
        read = self.attn.proj_drop(self.attn.proj(self.attn.norm(read.transpose(1, 2).flatten(2))))
        x = x[:, :1] + self.drop_path1(self.ls1(read))
        return x + self.drop_path2(self.ls2(self.mlp(self.norm2(x))))


class HalfwayBlocks(nn.Sequential):
    """A ViT's blocks, whose output gains that of the block halfway through, which still holds fine texture."""

    def __init__(self, *blocks: nn.Module) -> None:
        super().__init__(*blocks)
        self.middle = len(self) // 2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        halfway, done = x, 0
        for block in self:
            x, done = block(x), done + 1
            if done == self.middle:
                halfway = x
        return _standardised(x) + _standardised(halfway)


def _standardised(tokens: torch.Tensor) -> torch.Tensor:
    centred = tokens - tokens.mean(dim=-1, keepdim=True)
    return centred * (centred.square().mean(dim=-1, keepdim=True) + 1e-6).rsqrt()
