"""From a video to a model's input, as its model file prescribes."""

from os import PathLike

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tsm.checkpoints.model_file import DENSE_SPAN, Preprocessing
from tsm.data.augmentation import View, centre_view
from tsm.data.batch import BatchTransform, Clip, collate
from tsm.data.sampling import sample_segments
from tsm.data.video import open_video
from tsm.errors import ArgumentError, ArgumentTypeError, TSMError

Video = str | PathLike[str] | Tensor | np.ndarray

DENSE_CLIPS = 10


class Preprocessor:
    """Crops, resizes and normalises uint8 frames `[N, H, W, 3]` to `[N, 3, size, size]`."""

    def __init__(self, steps: Preprocessing, device: torch.device) -> None:
        require_rgb(steps)
        self._steps = steps
        self._transform = BatchTransform(device, mean=steps.mean, std=steps.std)

    def __call__(self, frames: Tensor) -> Tensor:
        size = self._steps.size
        view = centre_view(frames.shape[1], frames.shape[2], self._steps.crop_scale)
        if not self._steps.antialias:
            box = crop(frames, view).permute(0, 3, 1, 2)
            frames = interpolate(box, (size, size), mode="bilinear").permute(0, 2, 3, 1)
            view = View(0, 0, size, size)
        clips, _ = self._transform(collate([Clip(frames, view, size).compact()]))
        return clips[0]


def require_rgb(steps: Preprocessing) -> None:
    if len(steps.mean) != 3:
        raise TSMError(
            f"this model takes {len(steps.mean)} channels of optical flow, not RGB frames; "
            "call tsm.load(...).model on your own stacks of flow, or export it"
        )


def crop(frames: Tensor, view: View) -> Tensor:
    """The view of frames `[..., H, W, 3]`."""
    return frames.narrow(-3, view.top, view.height).narrow(-2, view.left, view.width)


def read_clips(video: Video, steps: Preprocessing) -> Tensor:
    """The uint8 frames `[clips, T, H, W, 3]` that stand for a whole video."""
    if isinstance(video, str | PathLike):
        with open_video(video) as reader:
            frames = reader.read(clip_indices(len(reader), steps))
    else:
        check_pixels("video", video, "frames [N, H, W, 3]", dims=4)
        frames = on_host(video[clip_indices(len(video), steps)])
    return frames.unflatten(0, (-1, steps.num_segments))


def clip_indices(num_frames: int, steps: Preprocessing) -> list[int]:
    """Clip after clip. Dense ones start at evenly spaced frames, and wrap round a short video."""
    if steps.sampling == "uniform":
        return sample_segments(num_frames, steps.num_segments)
    last_start, stride = max(num_frames - DENSE_SPAN, 0), max(DENSE_SPAN // steps.num_segments, 1)
    starts = np.linspace(0, last_start, DENSE_CLIPS if last_start else 1, dtype=int)
    offsets = stride * np.arange(steps.num_segments)
    return ((starts[:, None] + offsets) % num_frames).flatten().tolist()


def check_pixels(name: str, pixels: object, layout: str, dims: int) -> None:
    if not isinstance(pixels, Tensor | np.ndarray):
        raise ArgumentTypeError(
            f"{name} must be a tensor or a NumPy array of {layout}, not {type(pixels).__name__}"
        )
    is_uint8 = pixels.dtype == (torch.uint8 if isinstance(pixels, Tensor) else np.uint8)
    if not is_uint8 or pixels.ndim != dims or pixels.shape[-1] != 3 or 0 in pixels.shape:
        raise ArgumentError(
            f"{name} must be uint8 RGB {layout}, not {pixels.dtype} {list(pixels.shape)}"
        )


def on_host(pixels: Tensor | np.ndarray) -> Tensor:
    if isinstance(pixels, Tensor):
        return pixels.cpu()
    # torch takes neither a read-only array nor a reversed one, such as an RGB view of BGR.
    is_plain = pixels.flags.writeable and min(pixels.strides) >= 0
    return torch.from_numpy(pixels if is_plain else pixels.copy())
