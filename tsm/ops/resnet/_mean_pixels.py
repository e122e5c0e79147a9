"""A ResNet's global average pool for inference, in one kernel that starts early."""

import torch
from torch import Tensor

from tsm.ops._gemm_launch import DTYPES, PACK
from tsm.ops._runtime import SCALARS, THREADS, Kernel, ceil_div, divisor

_THREADS_A_PACK = 8
_KERNEL = Kernel("mean_pixels", "mean_pixels", [(SCALARS[dtype],) for dtype in DTYPES])


def mean_pixels(x: Tensor) -> Tensor:
    """float32 `[N, C]`, of a packed NHWC tensor in half precision."""
    means = x.new_empty(x.shape[:2], dtype=torch.float32)
    packs = means.numel() // PACK
    _KERNEL.launch(
        (SCALARS[x.dtype],),
        ceil_div(packs * _THREADS_A_PACK, THREADS),
        *(x, means, packs, divisor(x.shape[1] // PACK), x.shape[2] * x.shape[3]),
        extent=x.numel(),
        early=True,
    )
    return means
