import json
import os
import shutil
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tests.toys import COLOURS, write_colours
from tsm.cli import main


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_colours(tmp_path_factory.mktemp("data"), per_class=2, classes=["blue", "red"])
    shutil.copy(folder / "red/s0.mp4", folder / "copy.mp4")
    (folder / "broken.mp4").write_text("not a video")
    with av.open(folder / "hdr.mp4", "w") as container:
        stream = container.add_stream(
            "libx264", 8, options={"x264-params": "transfer=arib-std-b67"}
        )
        stream.codec_context.width = stream.codec_context.height = 32
        container.mux(stream.encode(av.VideoFrame(32, 32, "yuv420p")))
        container.mux(stream.encode())
    rows = [
        *("red/s0.mp4,$red_$,train,,", "blue/s0.mp4,blue,train,0,1", "blue/s1.mp4,blue,train,0,1"),
        *("copy.mp4,$red_$,val,,", "blue/s0.mp4,blue,val,1,2", "blue/s1.mp4,blue,val,0.5,1.5"),
        *("broken.mp4,blue,train,,", "absent.mp4,blue,train,,", "hdr.mp4,pink,val,,"),
    ]
    (folder / "list.csv").write_text("\n".join(["path,label,split,start,end", *rows]))
    return folder


@pytest.fixture
def inspect(data, capsys, monkeypatch):
    def inspect(*arguments):
        assert main(["inspect", *arguments, "--data.workers=0"]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(data)
    return inspect


def test_the_report(inspect):
    report = json.loads(inspect("list.csv", "--json"))
    assert (report.pop("recordings"), report.pop("intervals"), report.pop("left_out")) == (7, 9, {})
    for name in "hours", "events", "shortened", "timelines":
        del report[name]
    assert report == {
        "classes": ["$red_$", "blue"],
        "splits": {"train": 5, "val": 4},
        "balance": {"train": {"$red_$": 1, "blue": 4}, "val": {"$red_$": 1, "blue": 2, "pink": 1}},
        "frames": {"min": 1, "median": 8, "max": 16},
        "seconds": {"min": 0.125, "median": 1, "max": 2},
        "sizes": {"24x24": 3, "32x24": 1, "32x32": 1},
        "missing": 1,
        "missing_videos": ["absent.mp4"],
        "unreadable": ["broken.mp4"],
        "errors": [f"{Path.cwd() / 'broken.mp4'}: not a video, or cut short"],
        "clamped": {},
        "hdr": ["hdr.mp4"],
        "leaks": [
            {"train": ["red/s0.mp4"], "val": ["copy.mp4"]},
            {"train": ["blue/s1.mp4"], "val": ["blue/s1.mp4"]},
        ],
    }


def test_prepared_data_has_the_same_faults(inspect, tmp_path, capsys):
    main(["prepare", "list.csv", str(tmp_path), "--data.workers=0"])
    capsys.readouterr()
    text = inspect(str(tmp_path))
    for line in "missing: 2", "HDR: 1", "on both sides of a split: 2", "training lacks: pink":
        assert line in text


def test_the_contact_sheet_shows_the_training_clips(inspect, tmp_path):
    inspect("list.csv", "--sheet", str(tmp_path / "sheet.png"))
    pixels = np.asarray(Image.open(tmp_path / "sheet.png").convert("RGB"))
    blue, red = ((np.abs(pixels - COLOURS[c]).max(-1) < 40).mean() for c in ("blue", "red"))
    assert red > 0.15 and blue == pytest.approx(2 * red, rel=0.1)


def test_a_clip_past_the_end_does_not_hide_its_recording(inspect, tmp_path):
    rows = "blue/s0.mp4,a,train,0,1\nblue/s0.mp4,a,val,0,5\nblue/s0.mp4,a,val,7,8"
    (tmp_path / "a.csv").write_text(f"path,label,split,start,end\n{rows}")
    report = json.loads(inspect(str(tmp_path / "a.csv"), "--data.root=.", "--json"))
    assert report["errors"][0].endswith("the video ends at 2 s (1 of its 3 clips fail)")
    assert report["clamped"] == {"blue/s0.mp4": 1}
    assert report["seconds"] == {"min": 1, "median": 1.5, "max": 2}
    assert report["leaks"] == [{"train": ["blue/s0.mp4"], "val": ["blue/s0.mp4"]}]


def test_copies_that_an_automatic_split_could_divide(inspect, tmp_path):
    rows = "red/s0.mp4,a\ncopy.mp4,a\nblue/s0.mp4,b\nblue/s0.mp4,b"
    (tmp_path / "a.csv").write_text(f"path,label\n{rows}")
    report = json.loads(inspect(str(tmp_path / "a.csv"), "--data.root=.", "--json"))
    assert report["leaks"] == [{"all": ["copy.mp4", "red/s0.mp4"]}]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
@pytest.mark.filterwarnings("error")
def test_names_in_any_script_or_encoding(inspect, tmp_path):
    (tmp_path / "\u52d5").mkdir()
    for name in "a.mp4", os.fsdecode(b"caf\xe9.mp4"):
        shutil.copy("copy.mp4", tmp_path / "\u52d5" / name)
    assert r"caf\udce9.mp4" in inspect(str(tmp_path), "--sheet", str(tmp_path / "sheet.png"))
