import json

import pytest

from tsm.cli import main
from tsm.demo import FRAME_ORDERS, write_videos


def top1(run):
    return json.loads((run / "metrics.json").read_text())["test"]["top1"]


def test_the_demo_learns_the_order_of_frames(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    assert top1(tmp_path / "run") >= 0.95
    out = capsys.readouterr().out
    assert all(f"{label}/00.mp4: {label} " in out for label in FRAME_ORDERS)


def test_without_the_shift_it_stays_at_chance(tmp_path):
    write_videos(tmp_path / "videos")
    flags = ["--config", "demo", "--model.shift", "none", "--out", str(tmp_path / "run")]
    assert main(["train", str(tmp_path / "videos"), *flags]) == 0
    assert top1(tmp_path / "run") == pytest.approx(1 / 3, abs=0.05)


@pytest.mark.exhaustive
def test_the_demo_of_events_finds_them_at_the_edge_of_the_frame(tmp_path, capsys):
    assert main(["demo", "--events", "--out", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "run/metrics.json").read_text())["events"]["f1"] >= 0.85
    assert "test: live events" in capsys.readouterr().out
