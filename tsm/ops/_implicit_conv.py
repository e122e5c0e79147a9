"""`Im2ColConv2d` and its gradients on the GEMM that gathers the columns as it goes."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from tsm.ops import _dispatch
from tsm.ops._gemm import gemm, gemm_over_rows, has_tensor_cores, in_packs
from tsm.ops._gemm_launch import MAX_TAPS, PACK, Window
from tsm.ops._windows import Axis, Geometry, axes


def suits(x: Tensor, weight: Tensor, groups: int) -> bool:
    return (
        _dispatch.has_kernels(x)
        and x.stride(1) == 1
        and has_tensor_cores(x.device, x.dtype)
        and _dispatch.memory_format_of(x) == torch.channels_last
        and weight.shape[1] % PACK == len(weight) // groups % PACK == 0
        and max(weight.shape[2:]) <= MAX_TAPS
        and x.numel() * weight.numel() > 0
    )


def _window(geometry: Geometry) -> Window:
    _, taps, stride, dilation, before, _ = zip(*axes(geometry), strict=True)
    return Window(taps, stride, dilation, before)


def _matrix(weight: Tensor) -> Tensor:
    """`[outputs, taps and channels]`"""
    return in_packs(weight.contiguous(memory_format=torch.channels_last)).movedim(1, 3).flatten(1)


def _by_group(groups: int, *tensors: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if groups == 1:
        return iter([(*tensors, weight)])
    return zip(*(x.chunk(groups, 1) for x in tensors), weight.chunk(groups), strict=True)


def convolve(x: Tensor, weight: Tensor, out: Tensor, geometry: Geometry, groups: int) -> Tensor:
    for source, target, own in _by_group(groups, in_packs(x), out, weight=weight):
        gemm(source, _matrix(own), target, window=_window(geometry))
    return out


def grad_weight(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
    total = torch.empty_like(weight)
    for left, right, own in _by_group(groups, in_packs(grad), in_packs(x), weight=total):
        target = own.movedim(1, 3)
        target.copy_(gemm_over_rows(left, right, _window(geometry)).view_as(target))
    return total


class _Phase(NamedTuple):
    """Pixels a stride apart meet the same taps, so their gradient is a convolution of stride 1."""

    pixels: slice
    taps: slice
    dilation: int
    padding: int


def _phases(axis: Axis) -> Iterator[_Phase]:
    period = axis.stride // math.gcd(axis.stride, axis.dilation)
    for tap in range(min(period, axis.taps)):
        window, first = divmod(tap * axis.dilation - axis.before, axis.stride)
        if first < axis.pixels:
            dilation = -period * axis.dilation // axis.stride
            yield _Phase(
                slice(first, None, axis.stride), slice(tap, None, period), dilation, window
            )


def grad_x(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
    total, sides = torch.empty_like(x, memory_format=torch.channels_last), axes(geometry)
    phases = list(product(*map(_phases, sides)))
    if len(phases) < sides[0].stride * sides[1].stride:  # some pixels may lie in no window
        total.zero_()
    for source, target, own in _by_group(groups, in_packs(grad), total, weight=weight):
        for down, across in phases:
            dilation, padding = (down.dilation, across.dilation), (down.padding, across.padding)
            turned = own.transpose(0, 1)[..., down.taps, across.taps]
            window = Window(turned.shape[2:], (1, 1), dilation, padding)
            gemm(source, _matrix(turned), target[..., down.pixels, across.pixels], window=window)
    promised = torch.empty_like(x, device="meta").stride()
    return total if total.stride() == promised else torch.empty_like(x).copy_(total)
