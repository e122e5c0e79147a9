from dataclasses import replace

import pytest
import torch

from tests.inference.model_files import prepared
from tests.toys import ColourModel
from tsm.checkpoints.model_file import ModelInfo
from tsm.data.preprocessing import Preprocessing
from tsm.data.sampling import fixed_clips
from tsm.inference.recognizer import Recognizer

STEPS = Preprocessing(num_segments=4, size=4, crop_scale=1, mean=[0] * 3, std=[1] * 3)
DENSE = replace(STEPS, sampling="dense")


def test_dense_clips_are_the_peers():
    indices = fixed_clips(300, 4, "dense")
    assert indices[:8] == [0, 16, 32, 48, 26, 42, 58, 74]
    assert (len(indices), indices[-4]) == (40, 236)
    assert fixed_clips(40, 4, "dense") == [0, 16, 32, 8]


@pytest.mark.parametrize("average", ["logits", "probabilities"])
def test_dense_clips_are_averaged_as_the_file_says(average):
    steps, model = replace(DENSE, average=average), ColourModel().eval()
    model.linear.weight.data *= 20
    frames = torch.randint(256, (100, 1, 1, 3), dtype=torch.uint8).expand(-1, 4, 4, -1)
    logits = model(
        frames[fixed_clips(100, 4, "dense")].unflatten(0, (10, 4)).permute(0, 1, 4, 2, 3) / 255
    )
    expected = logits.mean(0).softmax(0) if average == "logits" else logits.softmax(1).mean(0)
    info = ModelInfo(architecture=None, classes=list("abc"), preprocessing=steps, clip_seconds=None)
    predicted = dict(Recognizer(model, info, "auto").predict(frames))
    assert predicted == pytest.approx(dict(zip("abc", expected.tolist(), strict=True)), abs=1e-5)


@pytest.mark.parametrize(("antialias", "brightness"), [(True, 1 / 3), (False, 1)])
def test_without_antialiasing_thin_stripes_survive(antialias, brightness):
    frames = torch.zeros(1, 12, 12, 3, dtype=torch.uint8)
    frames[:, :, 1::3] = 255
    clip = prepared(frames, replace(STEPS, antialias=antialias))
    assert clip[0, 0, 1, 1].item() == pytest.approx(brightness, abs=0.005)
