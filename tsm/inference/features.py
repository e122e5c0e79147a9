"""The vectors that a model's classifier would average."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from tsm.errors import TSMError
from tsm.inference.engine import Engine, check_finite
from tsm.inference.windows import Windows
from tsm.models.fast.fused import frame_features
from tsm.models.network import TSM

Per = Literal["video", "clip", "frame"]


class Embedder(nn.Module):
    """Clips to `[B, T, D]`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if not isinstance(model, TSM):
            raise TSMError("only a tsm.TSM has features, not a module of your own")
        self.model = model

    def forward(self, clips: Tensor) -> Tensor:
        model = self.model
        return model.embed(frame_features(model.backbone, model.frames_of(clips), model.fused))


def window_features(windows: Windows, embed: Engine, per: Per) -> dict[str, np.ndarray]:
    starts, stops, vectors = zip(*_rows(windows, embed, per), strict=True)
    return {
        "features": torch.stack(vectors).numpy(),
        "start": windows.edges[list(starts)],
        "end": windows.edges[list(stops)],
    }


def _rows(windows: Windows, embed: Engine, per: Per) -> Iterator[tuple[int, int, Tensor]]:
    """The slots that each vector spans, and the vector."""
    done = 0
    for first, clip in windows.slide(windows.length):
        frames, stop = check_finite(embed(clip)[0].cpu()), first + windows.length
        if per == "clip":
            yield first, stop, frames.mean(0)
            continue
        span = -(-windows.length // len(frames))  # two slots after temporal pooling
        for start, vector in zip(range(first, stop, span), frames, strict=True):
            if (end := min(start + span, stop)) > done:  # the last window overlaps the one before
                yield max(start, done), end, vector
        done = stop
