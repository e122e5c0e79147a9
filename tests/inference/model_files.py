from fractions import Fraction

import av
import numpy as np
import torch

import tsm
from tests.models.weights import made_once, randomised
from tsm.checkpoints.model_file import ModelInfo, save_model
from tsm.data.batch import pack
from tsm.data.plans import cut_views
from tsm.data.preprocessing import Preprocessing


@made_once
def fitted_model(num_classes, backbone, size, **options):
    model = randomised(tsm.TSM(num_classes, backbone, 4, fused=False, **options))
    # Statistics that fit keep a deep network's logits small, and sensitive to its input.
    with torch.no_grad():
        for _ in range(20):
            model(torch.randn(2, 4, model.in_channels, size, size))
    return model


def write_model(path, backbone="resnet10t", classes=("a", "b", "c"), size=32, **options):
    """A small network of random weights, for clips of four frames and two seconds."""
    torch.manual_seed(0)
    model = fitted_model(len(classes), backbone, size, **options)
    steps = Preprocessing(
        num_segments=4, size=size, crop_scale=0.875, mean=list(model.mean), std=list(model.std)
    )
    info = ModelInfo(
        architecture=model.architecture, classes=list(classes), preprocessing=steps, clip_seconds=2
    )
    save_model(path, model, info)
    return path


def write_timed_video(path, frames, times):
    """Lossless RGB frames, each shown from its time in seconds; the last for 0.1 s."""
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", rate=10, time_base=Fraction(1, 1000))
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *frames[0].shape[:2], "bgr0"
        for pixels, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def prepared(frames, steps):
    """uint8 frames [N, H, W, 3] as a model takes them."""
    return steps.transform("cpu")(pack(cut_views(torch.as_tensor(frames), steps)))[0][0]


def noise(count, height=30, width=40):
    """Frames that differ in their colour as well as their texture."""
    rng = np.random.default_rng(0)
    colours = rng.integers(128, size=(count, 1, 1, 3))
    return (colours + rng.integers(128, size=(count, height, width, 3))).astype(np.uint8)
