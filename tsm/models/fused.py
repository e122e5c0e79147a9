"""Runs a backbone on the fastest path that suits it."""

import torch
from torch import Tensor, nn

from tsm.ops._dispatch import has_kernels


def frame_features(backbone: nn.Module, frames: Tensor, fused: bool) -> Tensor:
    """What `backbone(frames)` returns."""
    if frames.is_cuda:
        frames = frames.contiguous(memory_format=torch.channels_last)
    return backbone(frames)


def describe_path(backbone: nn.Module, device: torch.device | str, fused: bool) -> str:
    path = "CUDA kernels" if has_kernels(torch.empty(0, device=device)) else "PyTorch references"
    return f"layers run as {path}"
