"""Optical flow travels as pictures, x in red and y in green, and is stacked on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from tsm.errors import TSMError
from tsm.video.video import Video


class WrongInputError(TSMError):
    """Flow for an RGB model, or the reverse. No `VideoError`, which a dataset would skip."""


def read_inputs(
    video: Video, span: range, fields: int, choose: Callable[[int], list[int]]
) -> Tensor:
    """The RGB frames that `choose` picks from a number of them, or `fields` of flow from each."""
    if fields and (flow := video.flow()):
        video, span = flow, range(len(flow))  # a folder has no times, so the span is all of it
    if video.is_flow != bool(fields):
        wanted = "folders of flow_x_N and flow_y_N images" if fields else "RGB, not optical flow"
        raise WrongInputError(
            f"{video.path}: the model takes {wanted}; model.in_channels decides that"
        )
    depth, last = max(fields, 1), len(span) - 1
    starts = choose(max(len(span) - depth + 1, 1))
    return video.read(span[min(start + i, last)] for start in starts for i in range(depth))


def negate_x(fields: Tensor) -> Tensor:
    """What moves to the left moves to the right in a mirror."""
    return torch.cat([255 - fields[..., :1], fields[..., 1:]], dim=-1)


def stack_fields(clips: Tensor, fields: int) -> Tensor:
    """[B, T * fields, 3, H, W] -> [B, T, 2 * fields, H, W], as x, y, x, y..."""
    return clips[:, :, :2].unflatten(1, (-1, fields)).flatten(2, 3)


def played_backwards(clips: Tensor) -> Tensor:
    """Of a model's input or its features. Flow also changes its order in a stack, and its sign."""
    if clips.dim() == 3 or clips.shape[2] == 3:
        return clips.flip(1)
    return -clips.unflatten(2, (-1, 2)).flip(1, 2).flatten(2, 3)
