"""Datasets and a model that are small enough to train in a moment."""

import av
import numpy as np
import torch
from torch import nn

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


class ColourModel(nn.Module):
    """A module of a user's own, which tells clips apart by their mean colour."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.norm = nn.BatchNorm1d(3, momentum=0.5)
        self.dropout = nn.Dropout(0.1)
        self.linear = nn.Linear(3, num_classes)

    def forward(self, clips):
        return self.linear(self.dropout(self.norm(clips.mean(dim=(1, 3, 4)))))


def toy_config(**settings):
    """Keywords are settings with `__` for the dot, as in train__epochs=2."""
    config = {"model.pretrained": False, "model.num_segments": 2, "data.size": 16}
    config |= {"data.workers": 0, "train.epochs": 8, "train.lr": 0.2, "device": "cpu"}
    return config | {name.replace("__", "."): value for name, value in settings.items()}


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=8, options={"qmin": "2", "qmax": "2"})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def write_colours(folder, per_class=5, classes=COLOURS):
    """Two-second videos CLASS/s<N>.mp4 of a noisy colour, in several frame sizes."""
    rng = np.random.default_rng(0)
    for name in classes:
        for n in range(per_class):
            noise = rng.integers(-25, 25, size=(16, 24, 24 + 8 * (n % 4), 3))
            write_video(folder / name / f"s{n}.mp4", (noise + COLOURS[name]).astype(np.uint8))
    return folder


def colour_frames(name):
    return torch.tensor(COLOURS[name], dtype=torch.uint8).expand(4, 20, 30, 3)
