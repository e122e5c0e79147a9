import json
import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.video.numbered_videos import (
    FIXTURES,
    MANIFEST,
    PLAYABLE,
    assert_shows,
    damage,
    picture,
    write_video,
)
from tsm import TSMError
from tsm.cli import main
from tsm.data import VideoDataset, open_video
from tsm.data.catalog.listing import prepared_name
from tsm.data.catalog.sources import read_catalog
from tsm.data.preparation import Preparation
from tsm.errors import VideoError
from tsm.video.prepared_video import Encoding, write_prepared

PLAIN = Encoding(short_side=256, quality=90, fps=None)


@pytest.fixture
def data(tmp_path):
    for folder in "train/a", "train/b/frames", "test/b":
        (tmp_path / "data" / folder).mkdir(parents=True)
    write_video(tmp_path / "data/train/a/1.mp4", range(30))
    write_video(tmp_path / "data/test/b/1.MOV", range(40, 45))
    for number in range(3):
        Image.fromarray(picture(number)).save(tmp_path / f"data/train/b/frames/{number}.png")
    return tmp_path / "data"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def prepare(data, out, capsys):
    def prepare(*flags, workers=0, out=out):
        status = main(["prepare", str(data), str(out), f"--data.workers={workers}", *flags])
        return status, capsys.readouterr().err

    return prepare


def inodes(out):
    return {path.relative_to(out).as_posix(): path.stat().st_ino for path in out.rglob("*.frames")}


def test_prepared_data_has_the_same_classes_splits_and_frames(prepare, data, out):
    assert prepare("--short_side", "32", workers=2)[0] == 0
    before, after = read_catalog(data), read_catalog(out)
    assert (after.classes, after.splits) == (before.classes, before.splits)
    shutil.rmtree(data)
    video, folder = map(open_video, VideoDataset(out, "train").paths)
    assert (video.duration, folder.duration) == (pytest.approx(1.2), None)
    assert video.read([0]).shape == folder.read([0]).shape == (1, 32, 43, 3)
    assert (len(video), len(folder)) == (30, 3)


@pytest.mark.parametrize("name", PLAYABLE)
def test_every_awkward_file_keeps_its_frames_and_times(name, tmp_path):
    source = open_video(FIXTURES / name)
    jpegs = PLAIN.jpegs(source, PLAIN.stand_ins(source))
    write_prepared(tmp_path / "a.frames", source, PLAIN, [], jpegs)
    video = open_video(tmp_path / "a.frames")
    assert (video.duration, video.times.tolist()) == (source.duration, source.times.tolist())
    assert len(video) == len(source), MANIFEST[name]
    difference = video.read(range(len(video))).float() - source.read(range(len(video)))
    assert difference.abs().mean(dim=(1, 2, 3)).max() < 4


def test_a_lower_rate_keeps_the_frame_numbers(prepare, out):
    prepare("--fps", "5")
    video = open_video(out / "train/a/1.mp4.frames")
    assert_shows(video.read(range(30)), [n // 5 * 5 + 2 for n in range(30)])


def test_only_what_changed_is_redone(prepare, data, out):
    prepare()
    first = inodes(out)
    assert "3 videos are up to date" in prepare()[1] and inodes(out) == first
    write_video(data / "test/b/1.MOV", range(50, 60))
    Image.fromarray(picture(9)).save(data / "train/b/frames/1.png")
    prepare()
    assert [name for name, inode in inodes(out).items() if inode == first[name]] == [
        "train/a/1.mp4.frames"
    ]
    assert_shows(open_video(out / "train/b/frames.frames").read([1]), [9])
    assert "0 videos are up to date" in prepare("--quality", "80")[1]


def test_an_interrupted_run_is_refused_as_data_and_continues(prepare, data, out):
    next(Preparation(read_catalog(data), out, PLAIN, workers=0).run())
    (out / ".tsm-0.partial").write_text("left by a kill")
    with pytest.raises(TSMError, match="partly prepared"):
        read_catalog(out)
    assert "1 videos are up to date" in prepare()[1]
    assert not read_catalog(out).missing() and not list(out.rglob("*.partial"))


def test_an_unreadable_video_is_listed_and_stays_in_its_split(prepare, data, out):
    prepare()
    (data / "test/b/1.MOV").write_text("no longer a video")
    status, err = prepare()
    assert status == 1 and "1.MOV: not a video" in err
    assert read_catalog(out).missing() == {"test/b/1.MOV"}


def test_the_estimate_is_near_and_a_full_disk_is_refused(prepare, data, out, monkeypatch):
    estimate = Preparation(read_catalog(data), out, PLAIN, workers=0).estimate_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=estimate - 1))
        assert "lower --fps" in prepare()[1] and not out.exists()
    prepare()
    written = sum(file.stat().st_size for file in out.rglob("*.frames"))
    assert estimate == pytest.approx(written, rel=0.15)


def test_a_large_video_among_small_ones_does_not_upset_the_estimate(prepare, data, out):
    for number in range(40):
        shutil.copy(data / "test/b/1.MOV", data / f"test/b/copy{number}.mov")
    with (data / "train/a/1.mp4").open("ab") as file:  # as a sound track would
        file.write((2**20).to_bytes(4) + b"free" + bytes(2**20 - 8))
    estimate = Preparation(read_catalog(data), out, PLAIN, workers=0).estimate_bytes()
    prepare()
    written = sum(file.stat().st_size for file in out.rglob("*.frames"))
    assert estimate == pytest.approx(written, rel=0.5)


def test_the_copies_that_are_replaced_count_as_room(prepare, monkeypatch):
    prepare()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert prepare("--quality", "50")[0] == 0


def test_prepared_data_is_not_prepared_over_itself(prepare, out, capsys):
    prepare()
    first = inodes(out)
    assert main(["prepare", str(out / "prepared.json"), str(out), "--short_side", "8"]) == 1
    assert "from itself" in capsys.readouterr().err and inodes(out) == first


def test_other_folders_are_never_written_to(prepare, data, out):
    assert "would become part of" in prepare(out=data / "prepared")[1]
    out.mkdir()
    (out / "thesis.txt").touch()
    assert "neither empty nor prepared" in prepare()[1]
    (out / "prepared.json").write_text("[]")
    assert "damaged" in prepare()[1] and (out / "prepared.json").read_text() == "[]"


@pytest.mark.parametrize("name", ["/videos/a.mp4", "../a.mp4", "a/../../a.mp4", "C:/a.mp4"])
def test_no_name_leads_out_of_the_prepared_folder(name, out):
    assert (out / prepared_name(name)).resolve().parents[1] == out.resolve() / "elsewhere"


@pytest.mark.parametrize("noise", [bytes(400), b"\x55"])
def test_a_damaged_copy_is_redone(noise, prepare, out):
    prepare()
    file = out / "test/b/1.MOV.frames"
    whole = file.read_bytes()
    damage(file, 700, noise)
    assert "2 videos are up to date" in prepare()[1] and file.read_bytes() == whole


def test_a_copy_without_checksums_is_kept_unless_zeroed_or_washed_out(prepare, out):
    prepare()
    file = out / "test/b/1.MOV.frames"
    old = file.read_bytes().replace(b'"checksums"', b'"elsewhere"')
    washed_out = old.replace(b'"hdr": false', b'"hdr":  true')
    for content, kept in (old, 3), (old[:300] + bytes(99) + old[399:], 2), (washed_out, 2):
        file.write_bytes(content)
        assert f"{kept} videos are up to date" in prepare()[1]


@pytest.mark.parametrize("length", [0, 40])
def test_a_cut_list_names_the_remedy_which_works(length, prepare, out):
    prepare()
    whole = (out / "prepared.json").read_bytes()
    (out / "prepared.json").write_bytes(whole[:length])
    with pytest.raises(TSMError, match=r"prepared\.json: cut short or damaged; run `tsm prepare`"):
        read_catalog(out)
    assert "3 videos are up to date" in prepare()[1]
    assert (out / "prepared.json").read_bytes() == whole


def test_damage_and_newer_versions_are_named(prepare, out):
    prepare()
    file = out / "test/b/1.MOV.frames"
    whole = file.read_bytes()
    for content, message in [
        *((whole[:length], "cut short") for length in (5, 100, -1)),
        (whole[-250:], "cut short"),
        (bytes(100) + whole[100:], "damaged; run `tsm prepare` again"),
        (whole.replace(b'"version": 1', b'"version": 2'), "version 2. Upgrade"),
    ]:
        file.write_bytes(content)
        with pytest.raises(VideoError, match=rf"1\.MOV\.frames.*{message}"):
            open_video(file).read([0])
    (out / "prepared.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(TSMError, match=r"version 3\. Upgrade"):
        read_catalog(out)
