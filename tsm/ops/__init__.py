"""The layers and their functions: CUDA kernels on a GPU, PyTorch references elsewhere."""

from tsm.ops._temporal_shift import TemporalShift, temporal_shift

__all__ = ["TemporalShift", "temporal_shift"]
