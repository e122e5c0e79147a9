import torch

import tsm
from tests.models.weights import randomised
from tsm.checkpoints.model_file import ModelInfo, Preprocessing, save_model


def write_model(path, backbone="resnet10t", classes=("a", "b", "c"), size=32, **options):
    """A small network of random weights, for clips of four frames and two seconds."""
    torch.manual_seed(0)
    model = randomised(tsm.TSM(len(classes), backbone, 4, **options))
    # Statistics that fit keep a deep network's logits small, and sensitive to its input.
    with torch.no_grad():
        for _ in range(20):
            model(torch.randn(2, 4, model.in_channels, size, size))
    steps = Preprocessing(
        num_segments=4, size=size, crop_scale=0.875, mean=list(model.mean), std=list(model.std)
    )
    info = ModelInfo(
        architecture=model.architecture, classes=list(classes), preprocessing=steps, clip_seconds=2
    )
    save_model(path, model, info)
    return path
