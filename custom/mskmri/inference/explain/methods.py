"""Each method as hooks on a network, and a reader that turns what they caught into maps."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F

from mskmri.errors import UserError
from mskmri.inference.explain.taps import AttentionTap, Tap, blocks, inputs_of, rollout, stages
from mskmri.networks.heads import LocatingHead, LogSumExpHead

_STAGES = 4  # of a CNN, from the coarsest
_BLOCKS = 3  # of a transformer, from the last

Size = tuple[int, ...]  # of a slice
# Where a finding lies among the outputs -> maps (N, H, W) that are not negative, once the passes are done.
Reader = Callable[[slice], torch.Tensor]


def reader(classifier: Any, method: str, size: Size, hooks: ExitStack) -> Reader:
    encoder = classifier.encoder
    choices = ("gradient", "rollout", "last_attention") if encoder.has_tokens else ("gradient", "gradcam")
    if method not in choices:
        kind = "a transformer" if encoder.has_tokens else "a CNN"
        raise UserError(f"the backbone is {kind}, for which --explain_method is {' or '.join(choices)}.")
    if method == "gradient" and encoder.patches and isinstance(classifier.head, LogSumExpHead | LocatingHead):
        tap = Tap(classifier.head.score, hooks)  # the gradient is each patch's share in the class's soft maximum
        return lambda finding: _from_patches(encoder, size, tap.map(lambda _, g: g[0, :, finding][:, 1:].relu().sum(1)))
    read = (_transformer_reader if encoder.has_tokens else _cnn_reader)(encoder, method, size, hooks)
    has_own_scores = next(classifier.head.parameters(), None) is not None
    return _by_slice_score(read, classifier, hooks) if method == "gradient" and has_own_scores else read


def log_odds(logits: torch.Tensor, finding: slice) -> torch.Tensor:
    """Of any of the finding's classes against its first, the healthy one."""
    return logits[:, finding][:, 1:].logsumexp(dim=1) - logits[:, finding][:, 0]


def _by_slice_score(read: Reader, classifier: Any, hooks: ExitStack) -> Reader:
    """Scale each slice's map by how that slice alone scores, from 0 for the exam's lowest to 1 for its highest.

    A gradient is also large where a finding would count, on slices that do not show one.
    """
    features = inputs_of(classifier.head, hooks)

    def scaled(finding: slice) -> torch.Tensor:
        maps = read(finding)
        count = len(features)
        alone = classifier.head(torch.cat(features).reshape(len(maps), -1, features[0].shape[2]))
        del features[count:]  # the hook has caught that call too
        odds = log_odds(classifier.combine(alone.reshape(len(maps), -1, classifier.num_classes)), finding)
        return maps * (odds - odds.min() + 1e-6)[:, None, None]

    return scaled


def _supporting(channels: int) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The sum over channels of the positive part of activation times gradient (LayerCAM, Jiang et al. 2021)."""
    return lambda activation, gradient: (activation * gradient).relu_().sum(channels)


def _enlarged(maps: torch.Tensor, size: Size | int) -> torch.Tensor:
    return F.interpolate(maps[:, None], size, mode="bicubic")[:, 0].clamp_(min=0)


def _from_patches(encoder: Any, size: Size, values: torch.Tensor) -> torch.Tensor:
    """A value for each patch, in reading order, as maps. A ViT sees nothing beyond its last whole patch."""
    if not encoder.has_tokens:
        return _enlarged(values.reshape(-1, *encoder.maps(values.new_zeros(1, 1, *size)).shape[2:]), size)
    embedding = encoder.backbone.patch_embed
    covered = embedding.grid_size[0] * embedding.patch_size[0]
    maps = F.pad(_enlarged(values.reshape(-1, *embedding.grid_size), covered), (0, encoder.image_size - covered) * 2)
    return maps if maps.shape[1:] == size else _enlarged(maps, size)


def _cnn_reader(encoder: Any, method: str, size: Size, hooks: ExitStack) -> Reader:
    channels = 3 if encoder.channels_last else 1
    positions = (1, 2) if encoder.channels_last else (2, 3)
    taps = [Tap(stage, hooks) for stage in stages(encoder)[-1 if method == "gradcam" else -_STAGES :]]

    def read(_: slice) -> torch.Tensor:
        if method == "gradcam":
            return _enlarged(taps[0].map(lambda a, g: (a * g.mean(positions, keepdim=True)).sum(channels).relu()), size)
        levels = torch.stack([_enlarged(tap.map(_supporting(channels)), size) for tap in taps])
        return (levels / levels.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-30)).prod(dim=0).sqrt()

    return read


def _transformer_reader(encoder: Any, method: str, size: Size, hooks: ExitStack) -> Reader:
    prefix = encoder.prefix_tokens
    if method == "gradient":
        taps = [Tap(block.norm1, hooks) for block in blocks(encoder)[-_BLOCKS:]]
        return lambda _: _from_patches(
            encoder, size, torch.stack([tap.map(_supporting(2)) for tap in taps]).sum(0)[:, prefix:]
        )
    layers = [AttentionTap(block.attn, hooks) for block in blocks(encoder)[-1 if method == "last_attention" else 0 :]]

    def read(_: slice) -> torch.Tensor:
        matrices = [torch.cat(layer.matrices) for layer in layers]
        is_read = torch.arange(matrices[0].shape[1], device=matrices[0].device)
        is_read = is_read == 0 if encoder.backbone.global_pool == "token" and not encoder.patches else is_read >= prefix
        return _from_patches(encoder, size, rollout(matrices, is_read.float().expand(len(matrices[0]), -1))[:, prefix:])

    return read
