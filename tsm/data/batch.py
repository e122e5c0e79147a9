"""Packs uint8 clips of any sizes into a batch, and makes that a model's input on its device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tsm.data.augmentation import View
from tsm.device import choose_device
from tsm.errors import ArgumentError, TSMError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Frames with over this many times the output's pixels cost more to ship than to resize at once.
MAX_SURPLUS = 4


@dataclass(frozen=True)
class Clip:
    """uint8 frames [T, H, W, 3], and the view of them that is still to be scaled to `size`."""

    frames: Tensor
    view: View
    size: int
    label: int = -1

    def compact(self) -> "Clip":
        """An equivalent clip, to within a grey level, that is cheap to pass between processes."""
        if self.frames.shape[1] * self.frames.shape[2] <= MAX_SURPLUS * self.size**2:
            return self
        frames = _resized_crop(self.frames, self.view, self.size, torch.uint8).permute(0, 2, 3, 1)
        return replace(self, frames=frames, view=View(0, 0, self.size, self.size, self.view.mirror))


@dataclass(frozen=True)
class Batch:
    """Clips laid end to end in one buffer, so that one copy takes them to the device."""

    pixels: Tensor
    labels: Tensor
    shapes: list[torch.Size]
    views: list[View]
    size: int

    def __len__(self) -> int:
        return len(self.views)

    def pin_memory(self) -> "Batch":
        return replace(self, pixels=self.pixels.pin_memory(), labels=self.labels.pin_memory())


def collate(samples: Sequence[Clip | TSMError]) -> Batch | TSMError:
    """The `collate_fn` for a `VideoDataset`. Hand its result to a `BatchTransform`."""
    clips = []
    for sample in samples:
        if isinstance(sample, TSMError):
            return sample
        clips.append(sample)
    if len({(len(clip.frames), clip.size) for clip in clips}) > 1:
        return ArgumentError("the clips of a batch must agree in num_segments and size")
    return Batch(
        pixels=torch.cat([clip.frames.flatten() for clip in clips]),
        labels=torch.tensor([clip.label for clip in clips]),
        shapes=[clip.frames.shape for clip in clips],
        views=[clip.view for clip in clips],
        size=clips[0].size,
    )


class BatchTransform:
    """Turns a collated batch into float32 clips [B, T, 3, size, size] and labels [B] on `device`.

    It crops, resizes with antialiasing, mirrors and normalises there, and never waits for the GPU.
    `mean` and `std` are per RGB channel, on a scale of 0 to 1.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        *,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        self.device = choose_device(device)
        self._mean = 255 * torch.tensor(mean, device=self.device).view(3, 1, 1)
        self._std = 255 * torch.tensor(std, device=self.device).view(3, 1, 1)

    def __call__(self, batch: Batch | TSMError) -> tuple[Tensor, Tensor]:
        if isinstance(batch, TSMError):
            raise batch
        on_cuda = self.device.type == "cuda"
        pixels = batch.pixels.to(self.device, non_blocking=on_cuda)
        labels = batch.labels.to(self.device, non_blocking=on_cuda)
        clips = torch.empty(
            (len(batch) * batch.shapes[0][0], 3, batch.size, batch.size),
            dtype=torch.float32,
            device=self.device,
            memory_format=torch.channels_last if on_cuda else torch.contiguous_format,
        ).unflatten(0, (len(batch), -1))
        sources = pixels.split([shape.numel() for shape in batch.shapes])
        for clip, source, shape, view in zip(
            clips, sources, batch.shapes, batch.views, strict=True
        ):
            frames = _resized_crop(source.view(shape), view, batch.size, torch.float32)
            clip.copy_(frames.flip(-1) if view.mirror else frames)
        return clips.sub_(self._mean).div_(self._std), labels


def _resized_crop(frames: Tensor, view: View, size: int, dtype: torch.dtype) -> Tensor:
    """[T, H, W, 3] -> [T, 3, size, size]"""
    box = frames.narrow(1, view.top, view.height).narrow(2, view.left, view.width)
    box = box.to(dtype).contiguous().permute(0, 3, 1, 2)
    return interpolate(box, (size, size), mode="bilinear", antialias=True)
