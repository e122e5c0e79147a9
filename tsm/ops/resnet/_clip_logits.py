"""The mean of a clip's frames and the classifier for inference, in one kernel that starts early."""

import torch
from torch import Tensor, nn

from tsm.ops._runtime import Kernel, ceil_div, divisor, pack_width

_CLASSES_A_BLOCK, _THREADS, _PACK = 4, 512, 4
_MOST_PRODUCTS = 2**22  # each clip reads the weights anew, so a large batch is left to cuBLAS
_KERNEL = Kernel("clip_logits", "clip_logits", [(_CLASSES_A_BLOCK,)])


def clip_logits(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """linear(features.mean(1), weight, bias), of `[B, T, D]`."""
    if bias is None or not _suits(features, weight, bias):
        return nn.functional.linear(features.mean(dim=1), weight, bias)
    (clips, frames, channels), classes = features.shape, len(weight)
    logits, blocks = features.new_empty(clips, classes), ceil_div(classes, _CLASSES_A_BLOCK)
    _KERNEL.launch(
        (_CLASSES_A_BLOCK,),
        clips * blocks,
        *(features, weight, bias, logits, divisor(blocks), frames, channels // _PACK, classes),
        extent=max(features.numel(), _MOST_PRODUCTS),
        threads=_THREADS,
        shared=_THREADS // 32 * _CLASSES_A_BLOCK * logits.itemsize,
        early=True,
    )
    return logits


def _suits(features: Tensor, weight: Tensor, bias: Tensor) -> bool:
    return (
        0 < len(features) * weight.numel() <= _MOST_PRODUCTS
        and weight.shape == (*bias.shape, features.shape[2])
        and all(
            type(x) in (Tensor, nn.Parameter)
            and (x.dtype, x.device) == (torch.float32, features.device)
            and x.is_contiguous()
            for x in (features, weight, bias)
        )
        and all(pack_width(x, x.shape[-1]) == _PACK for x in (features, weight))
    )
