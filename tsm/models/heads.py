"""Heads that let a clip's frames inform each other: `[B, T, D]` features in and out.

Each but `timing` starts as the identity, so it can be added to a trained model.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tsm.errors import ArgumentError
from tsm.ops import ContextProjection, ConvShift, FillDiagonal

_WINDOW = 3
# With this gain the timing head learns far faster than the classifier, and so nearly as one linear
# layer would, which is stable over a wide range of rates.
_TIMING_GAIN = 20
_LOOKS = 0.5  # the weight of how a clip looks, beside how it changes
_MEAN_BATCHES = 100


def _zero_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class ContextHead(nn.Module):
    """Adds a linear function of each frame and its neighbours, with learned padding at the ends."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.windows = ContextProjection(features, _WINDOW, trainable_padding=True)
        self.out = _zero_linear(_WINDOW * features, features)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(self.windows(x))


class AdaptiveHead(nn.Module):
    """Adds each channel filtered over time, with taps predicted from its course in this clip."""

    def __init__(self, num_segments: int) -> None:
        super().__init__()
        hidden = 2 * num_segments
        self.taps = nn.Sequential(
            nn.Linear(num_segments, hidden), nn.ReLU(), _zero_linear(hidden, _WINDOW), nn.Tanh()
        )
        self.filter = ConvShift()

    def forward(self, x: Tensor) -> Tensor:
        courses, reach = x.transpose(1, 2), _WINDOW // 2
        padded = nn.functional.pad(courses, (reach, reach))  # or the end would wrap to the start
        return x + self.filter(padded, self.taps(courses))[..., reach:-reach].transpose(1, 2)


class AttentionHead(nn.Module):
    """Adds what each frame gathers by attending to the other frames."""

    def __init__(self, features: int, num_segments: int, heads: int = 4, width: int = 32) -> None:
        super().__init__()
        if num_segments < 2:
            raise ArgumentError(
                f"the attention head needs num_segments of 2 or more, got {num_segments}"
            )
        self.heads, self.width = heads, width
        self.norm = nn.LayerNorm(features)
        self.project = nn.Linear(features, 3 * heads * width)
        self.exclude_self = FillDiagonal(dim1=-2, dim2=-1)
        self.out = _zero_linear(heads * width, features)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.project(self.norm(x)).unflatten(2, (3, self.heads, self.width))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        scores = self.exclude_self(query @ key.mT / math.sqrt(self.width), -math.inf)
        return x + self.out((scores.softmax(dim=-1) @ value).transpose(1, 2).flatten(2))


class TimingHead(nn.Module):
    """Replaces the frames with one linear function of when each channel is above or below its mean.

    The other heads treat all times alike, and leave it to the backbone to learn the action. This
    one is for a frozen backbone and SGD.
    """

    centre: Tensor
    batches: Tensor

    def __init__(self, features: int, num_segments: int) -> None:
        super().__init__()
        width = (2 * num_segments + 1) * features
        self.out = _zero_linear(width, features)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        frames = nn.functional.layer_norm(x, (self.out.out_features,)).transpose(1, 2)
        change = frames - (looks := frames.mean(2, keepdim=True))
        swings = torch.cat([change, -change], 1).relu()
        blurred = nn.functional.avg_pool1d(swings, _WINDOW, 1, _WINDOW // 2)
        clips = torch.cat([blurred.flatten(1), _LOOKS * looks.flatten(1)], 1)
        if self.training and len(clips):  # a batch's own mean, as in BatchNorm, is too noisy
            share = 1 / self.batches.add_(1).clamp(max=_MEAN_BATCHES)
            self.centre += share * (clips.detach().mean(0) - self.centre)
        return _TIMING_GAIN * self.out(clips - self.centre)[:, None].expand_as(x)


def create_heads(names: Sequence[str], features: int, num_segments: int) -> nn.Sequential:
    """The named heads in that order. Their weights go by name, so adding one renames none."""
    builders = {
        "context": lambda: ContextHead(features),
        "adaptive": lambda: AdaptiveHead(num_segments),
        "attention": lambda: AttentionHead(features, num_segments),
        "timing": lambda: TimingHead(features, num_segments),
    }
    if any(name not in builders for name in names) or len(set(names)) < len(names):
        raise ArgumentError(
            f"heads must be a list of {', '.join(builders)}, each at most once, got {names!r}"
        )
    return nn.Sequential(OrderedDict((name, builders[name]()) for name in names))
