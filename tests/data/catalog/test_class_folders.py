import os
import sys

import pytest

from tests.video.numbered_videos import MANIFEST
from tsm import TSMError
from tsm.data.catalog.sources import read_catalog


@pytest.fixture
def find(tmp_path):
    def find(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        splits = read_catalog(tmp_path).splits
        return {split: [example[:2] for example in rows] for split, rows in splits.items()}

    return find


def test_class_folders_hold_files_subfolders_and_frames(find):
    litter = ["a/._1.mp4", "a/.DS_Store", "a/notes.txt", "__MACOSX/a/1.mp4", ".git/x.mp4"]
    assert find("b/day/2.MOV", "a/1.mp4", "a/cover.jpg", "a/frames/0.jpg", *litter) == {
        "all": [("a/1.mp4", "a"), ("a/frames", "a"), ("b/day/2.MOV", "b")]
    }


def test_split_folders_may_be_spelt_in_other_ways(find):
    assert find("Train/a/1.mp4", "validation/a/2.mp4", "test/a/3.mp4") == {
        "train": [("Train/a/1.mp4", "a")],
        "val": [("validation/a/2.mp4", "a")],
        "test": [("test/a/3.mp4", "a")],
    }


def test_train_can_be_a_class(find):
    assert find("bus/1.mp4", "train/2.mp4") == {
        "all": [("bus/1.mp4", "bus"), ("train/2.mp4", "train")]
    }


def test_the_spelling_of_accents_and_stray_spaces_make_no_class(find):
    splits = find("train/caf\u00e9/1.mp4", "test/cafe\u0301 /2.mp4")
    assert splits["train"][0][1] == splits["test"][0][1] == "caf\u00e9"


def test_what_is_left_out_is_named(find, caplog):
    assert list(find("train/a/1.mp4", "train/loose.mp4", "train/b/x.txt", "dev/a/2.mp4")) == [
        "train"
    ]
    assert all(name in caplog.text for name in ("loose.mp4", "train/b", "dev/a/2.mp4"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no videos in class folders"),
        (["1.mp4"], "no videos in class folders"),
        (["train/1.mp4", "test/2.mp4"], "no videos in class folders"),
        (["val/a/1.mp4", "valid/a/2.mp4"], "both the val split"),
    ],
)
def test_other_layouts_are_errors(find, names, message):
    with pytest.raises(TSMError, match=message):
        find(*names)


def test_images_beside_videos_are_not_frames(find):
    names = ["train/a/1.mp4", "train/a/1.jpg", "train/b/day/IMG_2.MOV", "train/b/day/IMG_1.JPG"]
    names += ["test/a/3.mp4", "test/a/3.jpg", "train/b/ann/portrait.png", "train/b/ann/x/1.JPG"]
    assert find(*names, "train/b/ann/x/._1.mp4") == {
        "train": [("train/a/1.mp4", "a"), ("train/b/ann/x", "b"), ("train/b/day/IMG_2.MOV", "b")],
        "test": [("test/a/3.mp4", "a")],
    }


def test_every_format_that_is_read_is_found(find):
    names = [*MANIFEST, "a.dv", "a.ivf", "a.y4m"]
    assert len(find(*(f"a/{name}" for name in names))["all"]) == len(names)


def test_a_table_that_is_passed_over_is_named(find, caplog):
    assert list(find("day1/1.mp4", "day2/2.mp4", "labels.csv")) == ["all"]
    assert "labels.csv: give it as DATA" in caplog.text


def test_a_file_that_is_passed_over_is_named_among_many_of_another_kind(find, caplog):
    find("a/1.mp4", "b/1.mp4", "b/2.cam", "a/Thumbs.db", *(f"a/{n}.txt" for n in range(20)))
    assert "Ignoring 21 file(s)" in caplog.text and "b/2.cam" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_that_is_not_text_is_escaped(find, caplog):
    splits = find(os.fsdecode(b"caf\xe9/1.mp4"), "bell\a/1.mp4")
    assert [label for _, label in splits["all"]] == [r"bell\x07", r"caf\udce9"]
    assert caplog.text.count("is not plain UTF-8") == 2


@pytest.mark.parametrize(
    "links", [{"a/x": "x"}, {"a/x": "."}, {"a/x": ".."}, {"a/x": "../b", "b/y": "../a"}]
)
def test_a_loop_of_links_is_named(find, tmp_path, links):
    find("a/1.mp4", "b/1.mp4")
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    with pytest.raises(TSMError, match=r"a/x.*symbolic link"):
        find()


def test_other_links_are_followed(find, tmp_path):
    find("a/1.mp4", ".store/2.mp4")
    (tmp_path / "b").symlink_to(".store")
    assert find() == {"all": [("a/1.mp4", "a"), ("b/2.mp4", "b")]}
