"""Two 1x1 convolutions for inference, with a block's end and the next block's shift between."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tsm.errors import ArgumentError
from tsm.ops._gemm import empty_nhwc
from tsm.ops._gemm_launch import (
    DTYPES,
    STEP,
    Layout,
    as_panels,
    card_of,
    in_line_order,
    layout_of,
    shift_fields,
)
from tsm.ops._runtime import SCALARS, Kernel, ceil_div, divisor_fields, struct
from tsm.ops._temporal_shift import Groups

_ROWS, _WIDTHS, _MAX_INPUTS = 128, (64, 128, 256), 256
_MAX_SEGMENTS = 32  # with more, too many of a block's rows may stay empty

Layer = tuple[Tensor, Tensor]
"""Dense weights `[outputs, inputs]`, and a float32 bias."""


def _shared_bytes(inputs: int, outputs: int) -> int:
    return 2 * (_ROWS * inputs + 2 * STEP * (_ROWS + outputs + inputs)) + 2 * 4 * STEP + 8


_KERNEL = Kernel(
    "gemm_chain",
    "gemm_chain",
    [(SCALARS[dtype], width) for dtype in DTYPES for width in _WIDTHS],
    _shared_bytes(_MAX_INPUTS, max(_WIDTHS)),
    headers=("tensor_cores", "columns"),
)


class GemmChain:
    """relu(next_layer(shift(wide))), where wide = relu(layer(x) + skip)."""

    def __init__(self, layer: Layer, next_layer: Layer) -> None:
        self._weights, self._biases = zip(layer, next_layer, strict=True)

    @functools.cached_property
    def _stages(self) -> Tensor:
        weight, next_weight = self._weights
        own = as_panels(in_line_order(weight)).flatten(1)
        following = as_panels(in_line_order(next_weight)).transpose(0, 1).flatten(1)
        stages = torch.cat([pad(own, (0, 0, 0, 1)), pad(following, (0, 0, 1, 0))], dim=1)
        return stages.to(weight.device)

    @staticmethod
    def fits(weight: Tensor, next_weight: Tensor) -> bool:
        (channels, inputs), (outputs, taken) = weight.shape, next_weight.shape
        return (
            outputs in _WIDTHS
            and inputs <= _MAX_INPUTS
            and channels == taken
            and card_of(weight.device).holds(_shared_bytes(inputs, outputs))
        )

    @staticmethod
    def pays(x: Tensor, shift: Groups) -> bool:
        """Whether its blocks fill the card."""
        blocks = x.numel() // x.shape[1] / _ROWS
        return shift.num_segments <= _MAX_SEGMENTS and blocks >= card_of(x.device).processors

    def __call__(
        self, x: Tensor, skip: Tensor, shift: Groups, halved: bool
    ) -> tuple[Tensor, Tensor]:
        """The result, and `wide` or, if `halved`, every second line and pixel of it.

        If the first layer has more inputs than x has channels, `skip` holds the others.
        """
        (channels, inputs), (outputs, _) = (weight.shape for weight in self._weights)
        size = tuple(ceil_div(side, 1 + halved) for side in x.shape[2:])
        wide, out = empty_nhwc(x, channels, size), empty_nhwc(x, outputs)
        layouts = tuple(map(layout_of, (x, skip, wide, out)))
        blocks, plan = _plan(layouts, (channels, inputs), shift, halved)
        _KERNEL.launch(
            (SCALARS[x.dtype], outputs),
            blocks,
            *(x, skip, self._stages, *self._biases, wide, out, plan),
            extent=max(layout.extent for layout in layouts),
            threads=256,
            shared=_shared_bytes(inputs, outputs),
            early=True,
        )
        return out, wide


@functools.lru_cache(maxsize=1024)
def _plan(
    layouts: tuple[Layout, ...], weight: tuple[int, int], shift: Groups, halved: bool
) -> tuple[int, np.void]:
    (frames, channels, height, width), (outputs, inputs) = layouts[0].shape, weight
    skip = frames, inputs - channels or outputs, height, width
    if layouts[1].shape != skip or any(n % STEP for n in (channels, *weight)):
        raise ArgumentError(
            f"a block's layers do not fit: weights {list(weight)} meet the input "
            f"{list(layouts[0].shape)} and the skip {list(layouts[1].shape)}"
        )
    places, places_a_block = (
        frames // shift.num_segments * height * width,
        _ROWS // shift.num_segments,
    )
    plan = struct(
        *divisor_fields(shift.num_segments, height * width, width),
        *(places, places_a_block, channels // STEP, (inputs - channels) // STEP, outputs // STEP),
        *(halved, *(field for layout in layouts for field in layout.fields), *shift_fields(shift)),
    )
    return ceil_div(places, places_a_block), plan
