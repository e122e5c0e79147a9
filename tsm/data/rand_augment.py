"""RandAugment, with one draw for all the frames of a clip."""

from dataclasses import replace

import numpy as np
import torch

from tsm.data.batch import Clip

GREY = 128


def rand_augment(clip: Clip, magnitude: int, rng: np.random.Generator) -> Clip:
    """`clip` must be compact, so that the operations turn about the centre of its view."""
    from torchvision.transforms import v2  # slow to import, and most users of data never need it

    augment = v2.RandAugment(2, magnitude, interpolation=v2.InterpolationMode.BILINEAR, fill=GREY)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        frames = augment(clip.frames.permute(0, 3, 1, 2).contiguous())
    return replace(clip, frames=frames.permute(0, 2, 3, 1))
