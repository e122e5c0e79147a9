"""Packs uint8 clips of any sizes into a batch, and makes that a model's input on its device."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from tsm.config import require
from tsm.data.augmentation import Jitter, View
from tsm.data.flow import stack_fields
from tsm.data.workers import shared_bytes
from tsm.device import choose_device
from tsm.errors import ArgumentError, TSMError
from tsm.ops._transform_clips import BOX, resize, transform_clips

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# A view with over this many times the output's pixels costs more to ship than to resize at once.
MAX_SURPLUS = 3

Label = int | np.ndarray
"""A class's number. Or for each class 1 if it holds, 0 if not and NaN if that is in doubt."""


@dataclass(frozen=True)
class Clip:
    """uint8 frames [T, H, W, 3], and the view of them that is still to be scaled to `size`."""

    frames: Tensor
    view: View
    size: int
    label: Label = -1
    jitter: Jitter = field(default_factory=Jitter)

    def __post_init__(self) -> None:
        # The kernel trusts this.
        frames, (top, left, height, width, _) = self.frames, self.view
        is_rgb = frames.dtype == torch.uint8 and frames.shape[3:] == (3,) and len(frames) > 0
        if not is_rgb:
            require(False, "frames", f"{frames.dtype} {list(frames.shape)}", "uint8 [T, H, W, 3]")
        fits = 0 <= top < top + height <= frames.shape[1]
        fits &= 0 <= left < left + width <= frames.shape[2]
        require(fits, "view", self.view, "within the frames")

    def compact(self) -> "Clip":
        """An equivalent clip, to within a grey level, that is cheap to pass between processes."""
        top, left, height, width, mirror = self.view
        frames = self.frames[:, top : top + height, left : left + width]
        if height * width > MAX_SURPLUS * self.size**2:
            # torch's own copy would start a team of threads in each of a recording's threads.
            frames = torch.from_numpy(np.ascontiguousarray(frames.numpy()))
            frames = resize(frames, self.size).permute(0, 2, 3, 1)
        return replace(
            self, frames=frames, view=View(0, 0, frames.shape[1], frames.shape[2], mirror)
        )


@dataclass(frozen=True)
class Batch:
    """The boxes and then the clips, in one buffer, so that one copy takes them to the device."""

    buffer: Tensor
    boxes: np.ndarray
    num_segments: int
    size: int
    classes: int = 0
    """If a label has a float32 for each class. Those come after the boxes."""

    def __len__(self) -> int:
        return len(self.boxes)

    def pin_memory(self) -> "Batch":
        return replace(self, buffer=self.buffer.pin_memory())

    def unshared(self) -> "Batch":
        """To keep. A worker's shared memory is scarce, and holds a file open."""
        return replace(self, buffer=self.buffer.clone()) if self.buffer.is_shared() else self


def collate(samples: Sequence[Clip | TSMError]) -> Batch | TSMError:
    """The `collate_fn` for a `VideoDataset`. Hand its result to a `BatchTransform`."""
    for sample in samples:
        if isinstance(sample, TSMError):
            return sample
    try:
        return pack(cast(Sequence[Clip], samples))
    except TSMError as error:
        return error


def pack(clips: Sequence[Clip], pinned: bool = False) -> Batch:
    """NumPy copies, as torch would wake its threads for each clip."""
    if len({(len(clip.frames), clip.size) for clip in clips}) != 1:
        raise ArgumentError("the clips of a batch must agree in num_segments and size")
    targets = np.array([c.label for c in clips if isinstance(c.label, np.ndarray)], np.float32)
    head = len(clips) * BOX.itemsize + targets.nbytes
    ends = [*accumulate((clip.frames.numel() for clip in clips), initial=head)]
    if get_worker_info() is None:
        buffer = torch.empty(ends[-1], dtype=torch.uint8, device="cpu", pin_memory=pinned)
    else:
        buffer = shared_bytes(ends[-1])
    boxes, content = np.array(list(map(_box, clips, ends)), BOX), buffer.numpy()
    content[:head] = np.frombuffer(boxes.tobytes() + targets.tobytes(), np.uint8)
    for clip, (start, end) in zip(clips, pairwise(ends), strict=True):
        content[start:end].reshape(clip.frames.shape)[...] = clip.frames.numpy()
    return Batch(buffer, boxes, len(clips[0].frames), clips[0].size, targets.shape[-1])


def _box(clip: Clip, start: int) -> tuple[float, ...]:
    view, row_pitch = clip.view, 3 * clip.frames.shape[2]
    offset = start + view.top * row_pitch + 3 * view.left
    pitches = row_pitch * clip.frames.shape[1], row_pitch
    label = -1 if isinstance(clip.label, np.ndarray) else clip.label
    return *clip.jitter, view.mirror, offset, *pitches, view.height, view.width, label


class BatchTransform:
    """Turns a collated batch into float32 clips [B, T, 3, size, size] and labels [B] on `device`.

    It crops, resizes with antialiasing, mirrors, jitters and normalises there, and never waits for
    the GPU. `mean` and `std` are per RGB channel, on a scale of 0 to 1. For stacks of optical
    flow they have one value, repeated for each channel of a stack. Multi-label data has float32
    labels [B, classes], which are NaN where a class is in doubt.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        *,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        self._fields = len(mean) // 2 if len(mean) % 2 == 0 and len(std) == len(mean) else 0
        if self._fields:
            is_even = len(set(mean)) == len(set(std)) == 1
            require(is_even, "mean and std", (mean, std), "the same for all channels of flow")
            mean, std = [mean[0]] * 3, [std[0]] * 3
        require(len(mean) == 3, "mean", mean, "three numbers")
        require(len(std) == 3 and min(std) > 0, "std", std, "three positive numbers")
        statistics = 255 * torch.tensor([list(mean), list(std)], dtype=torch.float32)
        self.device = choose_device(device)
        self._statistics = statistics.to(self.device)

    def __call__(self, batch: Batch | TSMError) -> tuple[Tensor, Tensor]:
        if isinstance(batch, TSMError):
            raise batch
        buffer = _upload(batch.buffer, self._statistics.device)
        clips = self._clips(buffer, batch)
        if batch.classes:
            targets = buffer[batch.boxes.nbytes :][: 4 * len(batch) * batch.classes]
            return clips, targets.view(torch.float32).view(len(batch), -1).clone()
        # A box ends with its label. The copy lets the buffer go while the labels are kept.
        words = buffer[: batch.boxes.nbytes].view(torch.int64).view(len(batch), -1)
        return clips, words[:, -1].clone(memory_format=torch.contiguous_format)

    def _clips(self, buffer: Tensor, batch: Batch) -> Tensor:
        clips = transform_clips(
            buffer, batch.boxes, batch.num_segments, batch.size, self._statistics
        )
        return stack_fields(clips, self._fields) if self._fields else clips


def _upload(buffer: Tensor, device: torch.device) -> Tensor:
    """A pinned buffer travels on a stream of its own, while the GPU is still at the last step."""
    if device.type != "cuda" or not buffer.is_pinned():
        return buffer.to(device, non_blocking=device.type == "cuda")
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        buffer = buffer.to(device, non_blocking=True)
    computing.wait_stream(copying)
    buffer.record_stream(computing)
    return buffer


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
