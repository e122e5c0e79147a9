"""Crops, resizes, mirrors, jitters and normalises uint8 clips of any sizes, in one launch.

It serves `tsm.data.BatchTransform`, whose `collate` makes sure that each box is inside the buffer.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tsm.ops._dispatch import uses_kernels
from tsm.ops._runtime import THREADS, Kernel, ceil_div, divisor

# The kernel's struct.
BOX = np.dtype(
    [(field, np.float32) for field in ("brightness", "contrast", "saturation")]
    + [("mirror", np.int32)]
    + [(f, np.int64) for f in ("offset", "frame_pitch", "row_pitch", "height", "width", "label")]
)
LUMA = (0.299, 0.587, 0.114)
MID_GREY = 127.5

_KERNEL = Kernel("transform_clips", "transform_clips", [("float",)])


def resize(frames: Tensor, size: int) -> Tensor:
    """[T, H, W, 3] -> [T, 3, size, size]"""
    frames = frames.contiguous().permute(0, 3, 1, 2)
    return interpolate(frames, (size, size), mode="bilinear", antialias=True)


def reference(
    buffer: Tensor, boxes: np.ndarray, num_segments: int, size: int, statistics: Tensor
) -> Tensor:
    clips = _allocate(buffer, len(boxes), num_segments, size, channels_last=buffer.is_cuda)
    for clip, box in zip(clips, boxes.tolist(), strict=True):
        brightness, contrast, saturation, mirror, offset, *pitches, height, width, _ = box
        crop = buffer[offset:].as_strided((num_segments, height, width, 3), (*pitches, 3, 1))
        frames = resize(crop.float(), size)
        if not brightness == contrast == saturation == 1:
            grey = sum(share * frames[:, c : c + 1] for c, share in enumerate(LUMA))
            lit = brightness * (grey + saturation * (frames - grey))
            frames = (MID_GREY + contrast * (lit - MID_GREY)).clamp(0, 255)
        clip.copy_(frames.flip(-1) if mirror else frames)
    mean, std = statistics.view(2, 3, 1, 1)
    return clips.sub_(mean).div_(std)


def _allocate(
    like: Tensor, clips: int, num_segments: int, size: int, channels_last: bool
) -> Tensor:
    return torch.empty(
        (clips * num_segments, 3, size, size),
        dtype=torch.float32,
        device=like.device,
        memory_format=torch.channels_last if channels_last else torch.contiguous_format,
    ).unflatten(0, (clips, num_segments))


def _launch(
    buffer: Tensor, boxes: np.ndarray, num_segments: int, size: int, statistics: Tensor
) -> Tensor:
    clips = _allocate(buffer, len(boxes), num_segments, size, channels_last=True)
    pixels = clips.numel() // 3
    _KERNEL.launch(
        ("float",),
        ceil_div(pixels, THREADS),
        *(buffer, clips, statistics, pixels, divisor(size), divisor(num_segments)),
        extent=max(buffer.numel(), clips.numel()),
    )
    return clips


def transform_clips(
    buffer: Tensor, boxes: np.ndarray, num_segments: int, size: int, statistics: Tensor
) -> Tensor:
    """Returns float32 `[B, num_segments, 3, size, size]`, on CUDA with channels last.

    Args:
        buffer: uint8; the bytes of `boxes`, and then the frames.
        boxes: A `BOX` for each clip, on the host.
        statistics: float32 `[2, 3]`; each channel's mean and standard deviation, in grey levels.
    """
    run = _launch if uses_kernels(buffer) else reference
    return run(buffer, boxes, num_segments, size, statistics)
