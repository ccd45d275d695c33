"""Heads pool the embeddings of an exam's slices and score it.

Each takes features (B, S, D) and, if exams differ in length, a mask (B, S) that is true for real slices, and returns
logits (B, K). Padding never changes a result.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn


def without_padding(values: torch.Tensor, mask: torch.Tensor | None, fill: float) -> torch.Tensor:
    return values if mask is None else values.masked_fill(~mask[:, :, None], fill)


def masked_mean(values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None:
        return values.mean(dim=1)
    return without_padding(values, mask, 0.0).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def soft_maximum(scores: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """The log of the mean of the exponentials."""
    scores = without_padding(scores, mask, float("-inf"))
    peak = scores.detach().amax(dim=1, keepdim=True)
    return masked_mean((scores - peak).exp(), mask).log() + peak[:, 0]


class MILMeanPoolHead(nn.Module):
    """The mean over slices, then an MLP: H = (1 / N) sum_j f_j.

    Equation 4 of "Patient-Level Classification of Rotator Cuff Tears on Shoulder MRI Using an Explainable Vision
    Transformer Framework". `hidden` and `dropout` give each hidden layer's width and dropout rate.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        hidden: Sequence[int] = (512, 256),
        dropout: Sequence[float] = (0.5, 0.3),
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.LayerNorm(in_features)]
        for width, rate in zip(hidden, dropout, strict=True):
            layers += [nn.Linear(in_features, width), nn.GELU(), nn.Dropout(rate)]
            in_features = width
        self.mlp = nn.Sequential(*layers, nn.Linear(in_features, num_classes))

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return self.mlp(masked_mean(features, mask))


class RunningCentre(nn.Module):
    """Subtracts a running mean of the training exams' features, which the training step `update`s.

    What all exams share then cannot push them all into one class. Once trained, it is only a bias of the next layer.
    """

    mean: torch.Tensor
    seen: torch.Tensor  # since the last update: the sum of the features, then their count

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("seen", torch.zeros(features + 1), persistent=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if self.training:
            self.seen += F.pad(features.detach().float(), (0, 1), value=1.0).sum(dim=0)
        return features - self.mean

    @torch.jit.unused
    def update(self, weight: float) -> None:
        self.mean.lerp_(self.seen[:-1] / self.seen[-1].clamp(min=1), weight)
        self.seen.zero_()


class MaxPoolHead(nn.Module):
    """The maximum over slices, then a linear layer that starts at zero: the knee paper's head.

    With `one_logit` the first class's logit stays zero, so that two classes have a sigmoid's single output.
    With `centred`, a `RunningCentre` comes before the linear layer.
    """

    def __init__(self, in_features: int, num_classes: int, one_logit: bool = False, centred: bool = False) -> None:
        super().__init__()
        self.one_logit = one_logit
        self.centre = RunningCentre(in_features) if centred else nn.Identity()
        self.linear = nn.Linear(in_features, num_classes - one_logit)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        logits = self.linear(self.centre(without_padding(features, mask, float("-inf")).amax(dim=1)))
        return torch.cat([torch.zeros_like(logits[:, :1]), logits], dim=1) if self.one_logit else logits


class GatedAttentionHead(nn.Module):
    """A learned weighted mean (Ilse et al. 2018): a_j = softmax_j(w . (tanh(V f_j) * sigmoid(U f_j)))."""

    def __init__(self, in_features: int, num_classes: int, hidden: int = 128) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(in_features)
        self.vu = nn.Linear(in_features, 2 * hidden)
        self.w = nn.Linear(hidden, 1, bias=False)
        self.linear = nn.Linear(in_features, num_classes)

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        features = self.norm(without_padding(features, mask, 0.0))
        v, u = self.vu(features).chunk(2, dim=2)
        a = without_padding(self.w(v.tanh() * u.sigmoid()), mask, float("-inf")).softmax(dim=1)
        return self.linear((a * features).sum(dim=1))


class SliceTransformerHead(nn.Module):
    """One transformer layer in which a class token attends to the slices, which carry no position.

    Only the class token's output is used, so only its row of the attention is computed.
    """

    def __init__(self, in_features: int, num_classes: int, width: int = 256, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.token = nn.Parameter(torch.zeros(width))
        self.embed = nn.Sequential(nn.Linear(in_features, width), nn.LayerNorm(width))
        self.scores = nn.Linear(width, heads, bias=False)  # the token's fixed query times each head's keys
        self.values = nn.Linear(width, width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, num_classes))

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        slices = self.embed(without_padding(features, mask, 0.0))
        attention = without_padding(self.scores(slices), mask, float("-inf")).softmax(dim=1)  # (B, S, heads)
        values = self.values(slices).reshape(slices.shape[0], slices.shape[1], self.heads, -1)
        token = self.token + self.project((attention[:, :, :, None] * values).sum(dim=1).flatten(1))
        return self.out(token + self.mlp(token))


class LogSumExpHead(nn.Module):
    """Score each instance, then take a soft maximum: z_k = log mean_j exp(r s_kj), with r the `sharpness`.

    With patches as instances, one small finding can decide the exam, which a mean would drown.
    """

    def __init__(self, in_features: int, num_classes: int, hidden: int = 64, sharpness: float = 3.0) -> None:
        super().__init__()
        self.hidden, self.sharpness = hidden, float(sharpness)
        self.score = nn.Sequential(
            nn.LayerNorm(in_features, elementwise_affine=False),
            nn.Linear(in_features, hidden),
            nn.GELU(),
            nn.Linear(hidden, num_classes),
        )

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return soft_maximum(self.score(features).float() * self.sharpness, mask)


class LocatingHead(nn.Module):
    """`LogSumExpHead` for findings that look alike and differ in where they lie, as medial and lateral tears do.

    A patch j scores s_kj = r (own_kj + shared_j) + 2 log sigmoid(v_kj . place_j) for each class k but a finding's
    first, which has only its own term. Every finding's labels teach the shared term what a lesion looks like. The
    direction v has a part that depends on the patch, because a column means something else in each plane.

    Its features end in the patch's place: slice, row and column, from -1 to 1.

    Args:
        num_classes: of one finding, or of each of several.
    """

    is_abnormal: torch.Tensor

    def __init__(
        self, in_features: int, num_classes: int | Sequence[int], hidden: int = 64, sharpness: float = 3.0
    ) -> None:
        super().__init__()
        sizes = [num_classes] if isinstance(num_classes, int) else num_classes
        self.hidden, self.sharpness = hidden, float(sharpness)
        self.register_buffer("is_abnormal", torch.tensor([float(k > 0) for size in sizes for k in range(size)]))
        self.embed = nn.Sequential(
            nn.LayerNorm(in_features, elementwise_affine=False), nn.Linear(in_features, hidden), nn.GELU()
        )
        self.own, self.shared = nn.Linear(hidden, sum(sizes)), nn.Linear(hidden, 1)
        self.direction = nn.Linear(hidden, 3 * sum(sizes), bias=False)
        self.fixed_direction = nn.Parameter(torch.zeros(3, sum(sizes)))
        self.score = nn.Identity()  # where heatmaps read the patches' scores
        nn.init.zeros_(self.direction.weight)

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        hidden, place = self.embed(features[:, :, :-3]), features[:, :, -3:].float()
        v = self.direction(hidden).float().reshape(hidden.shape[0], hidden.shape[1], 3, -1)
        v = v + 20 * self.fixed_direction  # few parameters, which must grow large in a short run
        along = (v * place[..., None]).sum(dim=2)
        evidence = self.sharpness * self.shared(hidden).float() - 2 * F.softplus(-along)
        return soft_maximum(self.score(self.sharpness * self.own(hidden).float() + evidence * self.is_abnormal), mask)


class HeadForEach(nn.Module):
    """A head, and so a pooling, for each finding. Their logits lie side by side."""

    def __init__(self, heads: Sequence[nn.Module]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return torch.cat([head(features, mask) for head in self.heads], dim=-1)
