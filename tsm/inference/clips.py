"""From a video to a model's input, as its model file prescribes."""

from functools import partial
from os import PathLike

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tsm.checkpoints.model_file import Preprocessing
from tsm.config import Average, flow_fields
from tsm.data.augmentation import View, fixed_views
from tsm.data.batch import BatchTransform, Clip, collate
from tsm.data.flow import WrongInputError, negate_x, read_inputs
from tsm.data.sampling import fixed_clips
from tsm.errors import ArgumentError, ArgumentTypeError, TSMError, VideoError
from tsm.video.readers import open_video

Video = str | PathLike[str] | Tensor | np.ndarray


class Preprocessor:
    """Crops, resizes and normalises uint8 frames `[N, H, W, 3]` to `[N, 3, size, size]`."""

    def __init__(self, steps: Preprocessing, device: torch.device) -> None:
        self._steps = steps
        self._transform = BatchTransform(device, mean=steps.mean, std=steps.std)

    def __call__(self, frames: Tensor) -> Tensor:
        clips, _ = self._transform(collate(cut_views(frames, self._steps)))
        return clips[0]


def cut_views(frames: Tensor, steps: Preprocessing, crops: int = 1, label: int = -1) -> list[Clip]:
    """The crops of one clip. Three take in the whole short side."""
    scale, size = steps.crop_scale, steps.size
    if crops == 3:
        scale, size = 1, steps.three_crop_size or size
    clips = []
    for view in fixed_views(frames.shape[1], frames.shape[2], scale, crops):
        pixels = negate_x(frames) if view.mirror and flow_fields(len(steps.mean)) else frames
        if not steps.antialias:
            box = crop(pixels, view).permute(0, 3, 1, 2)
            pixels = interpolate(box, (size, size), mode="bilinear").permute(0, 2, 3, 1)
            view = View(0, 0, size, size, view.mirror)
        clips.append(Clip(pixels, view, size, label).compact())
    return clips


def require_rgb(steps: Preprocessing) -> None:
    if len(steps.mean) != 3:
        raise TSMError(
            f"this model takes {len(steps.mean)} channels of optical flow, not RGB frames; "
            "it can only label or embed a whole folder of flow_x_N and flow_y_N images"
        )


def crop(frames: Tensor, view: View) -> Tensor:
    """The view of frames `[..., H, W, 3]`."""
    return frames.narrow(-3, view.top, view.height).narrow(-2, view.left, view.width)


def read_clips(video: Video, steps: Preprocessing) -> Tensor:
    """The uint8 pictures `[clips, N, H, W, 3]` that stand for a whole video."""
    fields, choose = flow_fields(len(steps.mean)), partial(clip_indices, steps=steps)
    if isinstance(video, str | PathLike):
        with open_video(video) as reader:
            try:
                frames = read_inputs(reader, range(len(reader)), fields, choose)
            except WrongInputError as error:  # of this video alone: the next may be right
                raise VideoError(*error.args) from None
    else:
        require_rgb(steps)
        check_pixels("video", video, "frames [N, H, W, 3]", dims=4)
        frames = on_host(video[choose(len(video))])
    return frames.unflatten(0, (-1, steps.num_segments * max(fields, 1)))


def average_views(logits: Tensor, average: Average) -> Tensor:
    """Over the first dimension. The result's softmax is the video's probabilities either way."""
    return logits.mean(0) if average == "logits" else logits.log_softmax(-1).logsumexp(0)


def clip_indices(num_frames: int, steps: Preprocessing, clips: int | None = None) -> list[int]:
    return fixed_clips(num_frames, steps.num_segments, steps.sampling, clips)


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
