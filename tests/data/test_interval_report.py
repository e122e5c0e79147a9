import shutil

import numpy as np
import pytest
from PIL import Image

import tsm
from tests.data.catalog.reading import blank_video
from tsm.cli import main
from tsm.data.interval_plot import COLOURS

HEADER = "path,label,start,end,split\n"
EVENTS = "a.mp4,hop,0,1,train\na.mp4,hop,2,5,train\na.mp4,$_sit$,4,9,train\na.mp4,hop,3,3,train\n"
EVENTS += "gone.mp4,hop,10,12,val\nquiet.mp4,,,,val\n"
SETTINGS = {"data.window": "auto", "data.workers": 0}


@pytest.fixture
def table(tmp_path):
    blank_video(tmp_path / "a.mp4", 6)
    blank_video(tmp_path / "quiet.mp4", 18)
    shutil.copy(tmp_path / "a.mp4", tmp_path / "copy.mp4")

    def table(rows):
        (tmp_path / "x.csv").write_text(HEADER + rows)
        return tmp_path / "x.csv"

    return table


def test_the_numbers(table):
    report = tsm.inspect(table(EVENTS), config=SETTINGS)
    assert (report["recordings"], report["intervals"], report["hours"]) == (3, 5, 0.01)
    assert report["events"] == {
        "$_sit$": {"count": 1, "seconds": {"min": 2, "median": 2, "max": 2}},
        "hop": {"count": 3, "seconds": {"min": 1, "median": 2, "max": 3}},
    }
    assert report["left_out"] == {"point events": 1} and not report["clamped"]
    assert report["shortened"] == {"intervals that end past their video": 1}
    assert report["balance"]["val"] == {"$_sit$": 0, "hop": 1}


def test_the_text_draws_each_recording(table, tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text("data: {window: auto, workers: 0}")
    for rows in "quiet.mp4,,,,val", EVENTS:
        assert main(["inspect", str(table(rows)), "--config", str(tmp_path / "recipe.yaml")]) == 0
    text = capsys.readouterr().out
    assert "3 recordings, 5 intervals, at least 0.01 hours (0:00:36)" in text
    assert "B hop: 3 event(s) of 1 to 3 s, median 2" in text and "point events (1)" in text
    assert f"{'B' * 10}{'.' * 10}{'B' * 20}{'+' * 10}{'A' * 10} a.mp4" in text
    assert f"{'.' * 60} quiet.mp4" in text


@pytest.mark.filterwarnings("error")
def test_the_picture_shows_each_class_for_as_long_as_it_lasts(table, tmp_path):
    rows = "a.mp4,$_sit$,0,1,train\na.mp4,hop,2,5,train"
    tsm.inspect(table(rows), config=SETTINGS, plot=tmp_path / "plot.png")
    pixels = np.asarray(Image.open(tmp_path / "plot.png").convert("RGB")) / 255
    sit, hop = ((np.abs(pixels - colour[:3]).max(-1) < 0.01).sum() for colour in COLOURS[:2])
    assert sit > 1000 and hop == pytest.approx(3 * sit, rel=0.1)
    with pytest.raises(tsm.TSMError, match="has no times for --plot"):
        tsm.inspect(table("a.mp4,hop,,,train"), plot=tmp_path / "other.png")


@pytest.mark.parametrize(
    ("rows", "leaks"),
    [
        ("a.mp4,hop,0,2,train\na.mp4,sit,1,3,train", 0),
        ("a.mp4,hop,0,1,train\na.mp4,hop,4,5,val", 0),
        ("a.mp4,hop,0,1,train\na.mp4,hop,2,3,val\na.mp4,hop,4,5,train", 1),
        ("a.mp4,hop,0,1,train\ncopy.mp4,hop,4,5,val", 1),
        ("a.mp4,hop,0,1,train\ncopy.mp4,hop,4,5,train", 1),
    ],
)
def test_the_time_between_intervals_can_leak_too(table, rows, leaks):
    assert len(tsm.inspect(table(rows), config=SETTINGS)["leaks"]) == leaks
