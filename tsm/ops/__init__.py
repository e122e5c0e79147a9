"""The layers and their functions: CUDA kernels on a GPU, PyTorch references elsewhere."""

from tsm.ops._context_projection import ContextProjection, context_projection
from tsm.ops._conv_shift import ConvShift, conv_shift
from tsm.ops._fill_diagonal import FillDiagonal, fill_diagonal
from tsm.ops._im2col import col2im, im2col
from tsm.ops._im2col_conv import Im2ColConv2d
from tsm.ops._temporal_shift import TemporalShift, temporal_shift

__all__ = [
    "ContextProjection",
    "ConvShift",
    "FillDiagonal",
    "Im2ColConv2d",
    "TemporalShift",
    "col2im",
    "context_projection",
    "conv_shift",
    "fill_diagonal",
    "im2col",
    "temporal_shift",
]
