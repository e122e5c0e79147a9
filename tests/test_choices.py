"""The Python API refuses a choice that it does not know, and names the argument."""

from functools import partial
from pathlib import Path

import pytest
import torch

import tsm
from tests.toys import ColourModel
from tsm.data import BatchTransform, VideoDataset, open_video

FIXTURES = Path(__file__).parent / "fixtures"
load = partial(tsm.load, FIXTURES / "run_v1", model=ColourModel())
dataset = partial(VideoDataset, FIXTURES / "prepared_v1")
network = partial(tsm.TSM, 2, backbone="resnet10t")
CHOICES = [
    (dataset, "split sampling decoder classes augment mirror multi_scale swap_directions"),
    (network, "backbone pretrained shift shift_blocks non_local non_local_affinity heads stem"),
    (network, "temporal_pool leaky_relu fused"),
    (load, "device precision"),
    (lambda **options: load().features("a.mp4", **options), "per"),
    (BatchTransform, "device mean std"),
    (partial(open_video, "a.mp4"), "decoder"),
    (partial(tsm.TemporalShift, 2), "direction"),
    (partial(tsm.ops.temporal_shift, torch.zeros(2, 8, 1, 1), 2), "direction"),
]


@pytest.mark.parametrize(
    ("call", "name"), [(call, name) for call, names in CHOICES for name in names.split()]
)
def test_an_unknown_choice_is_refused(call, name):
    with pytest.raises(tsm.TSMError, match=f"{name}.*typo"):
        call(**{name: "typo"})
