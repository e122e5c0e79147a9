import numpy as np
import pytest
import torch

import tsm
from tests.ops.checks import assert_same
from tests.toys import ColourModel, colour_frames


def test_a_saved_model_loads_whole_and_is_left_as_it_was(tmp_path):
    model, path = tsm.TSM(2, "resnet10t", 3), tmp_path / "new/m.safetensors"
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    tsm.save(torch.compile(model), path, ["a", "é"], 32, clip_seconds=2)
    recognizer = tsm.load(path, "cpu")
    assert (recognizer.classes, recognizer.clip_seconds) == (["a", "é"], 2)
    assert (recognizer._steps.size, recognizer._steps.num_segments) == (32, 3)
    assert_same([recognizer.model.state_dict(), model.state_dict()], [before, before])
    assert all(module.training for module in model.modules())


def test_a_module_of_ones_own_keeps_its_preprocessing(tmp_path):
    model, path = ColourModel(), tmp_path / "m.safetensors"
    tsm.save(model, path, ["red", "green", "blue"], 8, num_segments=2, mean=[0] * 3, std=[1] * 3)
    clips = colour_frames("red")[None].permute(0, 1, 4, 2, 3) / 255
    ((_, probability),) = tsm.load(path, "cpu", model=ColourModel()).predict(
        colour_frames("red"), 1
    )
    assert probability == pytest.approx(model.eval()(clips).softmax(1).max().item(), abs=1e-5)


def test_a_file_is_replaced_only_when_asked(tmp_path):
    path = tsm.save(ColourModel(), tmp_path / "m.safetensors", list("abc"))
    with pytest.raises(tsm.TSMError, match="exists"):
        tsm.save(ColourModel(), path, list("xyz"))
    tsm.save(ColourModel(), path, list("xyz"), overwrite=True)
    assert tsm.load(path, model=ColourModel()).classes == list("xyz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classes": ["a", "b"]}, r"classes need \[1, 2\]"),
        ({"classes": "abc"}, "a list of different names"),
        ({"classes": ["a", "a", "b"]}, "a list of different names"),
        ({"classes": [0, 1, 2]}, "a list of different names"),
        ({"size": 0}, "size"),
        ({"path": "m.pt"}, "must end in .safetensors"),
        ({"model": {}}, "not a dict"),
    ],
)
def test_mistakes_are_named_and_leave_no_file(arguments, message, tmp_path):
    right = {"model": ColourModel(), "path": tmp_path / "m.safetensors", "classes": list("abc")}
    with pytest.raises(tsm.TSMError, match=message):
        tsm.save(**right | arguments)
    assert not list(tmp_path.iterdir())


def test_classes_may_come_from_numpy(tmp_path):
    path = tsm.save(ColourModel(), tmp_path / "m.safetensors", np.unique(list("cab")))
    assert tsm.load(path, model=ColourModel()).classes == list("abc")
