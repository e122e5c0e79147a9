"""Temporal shift: some channels of each frame come from the frames before and after it."""

import functools
import math
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tsm.errors import ArgumentError, ArgumentTypeError
from tsm.ops._checks import check_int, check_tensor
from tsm.ops._dispatch import apply, can_launch_directly, define, memory_format_of, uses_kernels
from tsm.ops._runtime import (
    FLOAT_WORD_PACKS,
    PACK_BYTES,
    THREADS,
    WORDS,
    Kernel,
    Variant,
    ceil_div,
    divisor_fields,
    struct,
)

Direction = Literal["past_first", "future_first", "causal"]

# The frame that each of the two channel groups reads, relative to its own.
STEPS = {"past_first": (-1, 1), "future_first": (1, -1), "causal": (-1, 0)}

_KERNEL = Kernel("temporal_shift", "temporal_shift", FLOAT_WORD_PACKS)


@torch.compiler.assume_constant_result
def group_ends(channels: int, shift_ratio: float) -> tuple[int, int]:
    """Where the two moving groups end. The products are float32, as PaddlePaddle's are."""
    width = float(np.float32(shift_ratio) * channels)
    return int(width), int(2 * width)


class Groups(NamedTuple):
    """A shift, worked out for some number of channels. By default nothing moves."""

    num_segments: int = 1
    ends: tuple[int, int] = (0, 0)
    steps: tuple[int, int] = (0, 0)

    @property
    def moving_channels(self) -> int:
        return self.ends[1 if self.steps[1] else 0]


def reference(
    x: Tensor, num_segments: int, shift_ratio: float, first_step: int, second_step: int
) -> Tensor:
    ends = group_ends(guard_scalar(int(x.shape[1])), guard_scalar(shift_ratio))
    return move_groups(x, num_segments, ends, (first_step, second_step))


def move_groups(
    x: Tensor, num_segments: int, ends: tuple[int, int], steps: tuple[int, int]
) -> Tensor:
    clips = x.reshape(x.shape[0] // num_segments, num_segments, *x.shape[1:])

    def moved(group: Tensor, step: int) -> Tensor:
        edge = torch.zeros_like(group[:, :1])
        return torch.cat([edge, group, edge], dim=1).narrow(1, 1 + step, num_segments)

    groups = [
        moved(clips[:, :, : ends[0]], steps[0]),
        moved(clips[:, :, ends[0] : ends[1]], steps[1]),
        clips[:, :, ends[1] :],
    ]
    shifted = torch.cat([group.flatten(0, 1) for group in groups], dim=1)
    return shifted.contiguous(memory_format=memory_format_of(x))


def _allocate(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x, memory_format=memory_format_of(x))


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: torch.Size,
    memory_format: torch.memory_format,
    itemsize: int,
    misalignment: int,
    settings: tuple[Any, ...],
) -> tuple[Variant, int, np.void]:
    """The variant, the blocks and the kernel's `Plan`. Cached, as it costs more than the launch."""
    frames, channels, height, width = shape
    num_segments, shift_ratio, *steps = settings
    channel_length = 1 if memory_format == torch.channels_last else height * width
    row_length = channels * channel_length
    pack = math.gcd(PACK_BYTES, misalignment, row_length * itemsize) // itemsize
    packs = shape.numel() // pack
    ends = [end * channel_length for end in group_ends(channels, shift_ratio)]
    divisors = divisor_fields(packs // frames, row_length // pack, num_segments)
    plan = struct(*divisors, packs, *ends, *steps)
    return (WORDS[itemsize], pack), ceil_div(packs, THREADS), plan


def _launch(x: Tensor, *settings: Any) -> Tensor:
    if x.is_contiguous():
        memory_format, out = torch.contiguous_format, torch.empty_like(x)
    else:
        memory_format, out = memory_format_of(x), _allocate(x)
        x = x.contiguous(memory_format=memory_format)
    if extent := x.numel():
        layout = x.shape, memory_format, x.itemsize, x.data_ptr() % PACK_BYTES
        variant, blocks, plan = _plan(*layout, settings)
        _KERNEL.launch(variant, blocks, x, out, plan, extent=extent)
    return out


_op = define(
    "temporal_shift(Tensor x, SymInt num_segments, float shift_ratio, int first_step, "
    "int second_step) -> Tensor",
    _launch,
    _allocate,
)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *settings: Any) -> Tensor:
        ctx.settings = settings
        return _op(x, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        num_segments, shift_ratio, first_step, second_step = ctx.settings
        grad_x = apply(_Function, _op, grad, num_segments, shift_ratio, -first_step, -second_step)
        return grad_x, None, None, None, None


def check_settings(num_segments: int, shift_ratio: float, direction: str) -> None:
    check_int("num_segments", num_segments, least=1)
    if not isinstance(shift_ratio, (float, Real)):
        raise ArgumentTypeError(f"shift_ratio must be a number, got {shift_ratio!r}")
    if not 0 < shift_ratio < 0.5:
        raise ArgumentError(f"shift_ratio must be above 0 and below 0.5, got {shift_ratio}")
    if not isinstance(direction, str) or direction not in STEPS:
        raise ArgumentError(f"direction must be one of {', '.join(STEPS)}, got {direction!r}")


def as_images(x: Tensor, channel_dim: int) -> Tensor:
    """`[N, C, H, W]`. For tokens `[N, L, D]` that is a channels_last view, `[N, D, L, 1]`."""
    x = x.movedim(channel_dim, 1)
    return x if x.dim() == 4 else x.unsqueeze(-1).flatten(2).unsqueeze(-1)


def from_images(images: Tensor, like: Tensor, channel_dim: int) -> Tensor:
    """Undoes `as_images(like, channel_dim)`."""
    return images.reshape(like.movedim(channel_dim, 1).shape).movedim(1, channel_dim)


def _check_channel_dim(x: Tensor, channel_dim: int | None) -> None:
    if channel_dim is None:
        if x.dim() != 4:
            raise ArgumentError(
                f"x must have 4 dimensions, got shape {tuple(x.shape)}; "
                "for another layout give channel_dim, such as -1 for tokens"
            )
        return
    check_int("channel_dim", channel_dim)
    if not 0 < abs(channel_dim) < x.dim():
        raise ArgumentError(
            f"channel_dim must be a dimension of x other than the first, got {channel_dim} "
            f"for shape {tuple(x.shape)}"
        )


def temporal_shift(
    x: Tensor,
    num_segments: int,
    shift_ratio: float = 0.125,
    direction: Direction = "past_first",
    *,
    channel_dim: int | None = None,
) -> Tensor:
    """Moves two groups of channels by one frame within each clip, and fills the gaps with zeros.

    Args:
        x: `[N * num_segments, C, H, W]`, clip after clip. The result has its memory format.
        num_segments: Frames in a clip.
        shift_ratio: The share of the channels in each group.
        direction: With `past_first` the first group comes from the previous frame and the second
            from the next. `future_first` swaps them; `causal` moves only the first, from the past.
        channel_dim: Where the channels are, in an `x` of any other shape: -1 for tokens
            `[N * num_segments, L, D]` and for `[N * num_segments, H, W, C]`.
    """
    check_tensor("x", x)
    _check_channel_dim(x, channel_dim)
    check_settings(num_segments, shift_ratio, direction)
    if x.shape[0] % num_segments:
        raise ArgumentError(
            f"x has {x.shape[0]} frames, which is not a multiple of num_segments={num_segments}"
        )
    settings = (num_segments, float(shift_ratio), *STEPS[direction])
    if channel_dim is None:
        return _shift_images(x, *settings)
    return from_images(_shift_images(as_images(x, channel_dim), *settings), x, channel_dim)


def _shift_images(x: Tensor, *settings: Any) -> Tensor:
    if not uses_kernels(x):
        return reference(x, *settings)
    return _launch(x, *settings) if can_launch_directly(x) else apply(_Function, _op, x, *settings)


class TemporalShift(nn.Module):
    """`temporal_shift` as a layer. It has no parameters."""

    channel_dim: int | None = None  # for a pickle that lacks it

    def __init__(
        self,
        num_segments: int,
        shift_ratio: float = 0.125,
        direction: Direction = "past_first",
        *,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__()
        check_settings(num_segments, shift_ratio, direction)
        if channel_dim is not None:
            check_int("channel_dim", channel_dim)
            self.channel_dim = int(channel_dim)
        self.num_segments = int(num_segments)
        self.shift_ratio = float(shift_ratio)
        self.direction = direction

    def forward(self, x: Tensor) -> Tensor:
        return temporal_shift(
            x, self.num_segments, self.shift_ratio, self.direction, channel_dim=self.channel_dim
        )

    def extra_repr(self) -> str:
        text = f"{self.num_segments}, shift_ratio={self.shift_ratio}, direction={self.direction!r}"
        return text if self.channel_dim is None else f"{text}, channel_dim={self.channel_dim}"
