import re
import runpy
import sys
from pathlib import Path

import tsm
from tests.toys import colour_frames, write_colours

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_a_loop_of_ones_own_ends_with_a_model_that_has_learnt(tmp_path, monkeypatch, capsys):
    data, out = tmp_path / "videos", tmp_path / "model.safetensors"
    for split in "train", "test":
        write_colours(data / split, per_class=2, classes=["blue", "red"])
    tiny = "--backbone test_resnet --pretrained false --size 32 --epochs 30 --workers 0"
    run("own_loop.py", monkeypatch, data, out, *tiny.split())

    *losses, scores, prediction = capsys.readouterr().out.splitlines()
    assert len(losses) == 30
    assert scores == "test: top-1 100% on 4 videos"
    assert prediction.startswith(f"{data / 'test/blue/s0.mp4'}: blue ")
    assert tsm.load(out).predict(colour_frames("red"))[0][0] == "red"


def test_a_model_of_all_five_layers_learns_the_direction_of_motion(monkeypatch, capsys):
    names = run("layers_in_a_model.py", monkeypatch)
    assert int(re.search(r"new clips: (\d+)%", capsys.readouterr().out)[1]) >= 95
    layers = {getattr(tsm.ops, name) for name in tsm.ops.__all__ if name[0].isupper()}
    assert layers <= {type(module) for module in names["MotionNet"]().modules()}
