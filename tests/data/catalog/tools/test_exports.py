"""What all the tools' files share, mostly on the formats of the benchmarks."""

import pytest

from tests.data.catalog.reading import blank_video, read, rows_of, touch
from tsm import TSMError
from tsm.data.catalog import intervals
from tsm.data.catalog.listing import Example
from tsm.data.catalog.unlabelled import Span, videos_in

CHARADES = "id,subject,actions,length\n"


def video(*segments, **more):
    return {"annotations": [{"label": label, "segment": span} for label, *span in segments], **more}


def listing(*names):
    return {"database": {name: video(("hop", 1, 2)) for name in names}}


def test_activitynet_and_its_unlabelled_test_subset(tmp_path):
    touch(tmp_path, "all/v_a.mkv")
    database = {
        "a": video(("hop", "1.5", "2"), subset="training"),
        "b": video(subset="training"),
        "c": video(("hop", 0, 1), subset="validation"),
        "d": {"subset": "testing"},
    }
    catalog = read(tmp_path, {"x.json": {"database": database}}, background="calm")
    assert catalog.classes == ["hop"] and catalog.splits == {
        "train": [Example("all/v_a.mkv", "hop", 1.5, 2), Example("b", "calm")],
        "val": [Example("c", "hop", 0, 1)],
        "test": [Example("d", None)],
    }


def test_the_lists_of_thumos(tmp_path):
    files = {
        "Dive_val.txt": "video_validation_01  1.5 2.0\n",
        "Ambiguous_val.txt": "video_validation_01  3.0 4.0\n",
        "Dive_test.txt": "video_test_02  5.0 6.5\n",
    }
    assert read(tmp_path, files).splits == {
        "train": [Example("video_validation_01", "Dive", 1.5, 2)],
        "test": [Example("video_test_02", "Dive", 5, 6.5)],
    }


def test_a_folder_of_charades_with_its_classes(tmp_path):
    files = {
        "Charades_v1_train.csv": f"{CHARADES}A,s1,c001 1 2;c000 0 9.5,9\nB,s2,,9\n",
        "Charades_v1_test.csv": f"{CHARADES}C,s3,c000 1 2,9\n",
        "Charades_v1_classes.txt": "c000 Hopping, fast\nc001 Sitting\n",
        "Charades_v1_objectclasses.txt": "o000 None\n",
    }
    catalog = read(tmp_path, files)
    assert catalog.splits == {
        "train": [("A", "Sitting", 1, 2), ("A", "Hopping, fast", 0, 9), Example("B", "no action")],
        "test": [("C", "Hopping, fast", 1, 2)],
    }


def test_what_does_not_fit_its_video_is_counted_and_said_once(tmp_path, caplog):
    blank_video(tmp_path / "a.mp4", 4)
    spans = [(-1, 1), (3, 4.05), (3, 9), (4, 5), (2, 1), (2, 2), (-2, -1)]
    segments = [("hop", *span) for span in spans] + [("late", 8, 9), ("No action", 1, 2)]
    catalog = read(tmp_path, {"x.json": {"a": video(*segments)}})
    kept = [("hop", 0, 1), ("hop", 3, 4), ("hop", 3, 4), ("no action", 1, 2)]
    assert [row[1:] for row in rows_of(catalog)] == kept and catalog.classes == ["hop"]
    assert catalog.tally.intervals == 9 and len(caplog.records) == 1
    assert catalog.tally.shortened == {intervals.STARTS_EARLY: 1, intervals.ENDS_LATE: 1}
    once = dict.fromkeys([intervals.REVERSED, intervals.POINT, intervals.EARLY], 1)
    assert catalog.tally.left_out == once | {intervals.LATE: 2}


@pytest.mark.parametrize(
    "written",
    [
        "day 1/caf\u00e9",
        "C:\\Users\\x\\Day 1\\cafe\u0301.MP4",
        "file:///home/x/day%201/caf%C3%A9.mp4",
        "file:///D:/day 1/caf\u00e9.avi",
    ],
)
def test_a_video_is_found_by_its_name_and_its_folders(tmp_path, written):
    touch(tmp_path, "films/day 1/caf\u00e9.mp4", "films/day 2/caf\u00e9.mp4")
    catalog = read(tmp_path / "labels", {"x.json": listing(written)}, root=str(tmp_path / "films"))
    assert catalog.names() == ["day 1/caf\u00e9.mp4"]


def test_videos_of_one_name_are_never_mixed_up(tmp_path):
    files = {"x.json": listing("/old/day1/cam.mp4", "/old/day2/cam.mp4")}
    assert len(read(tmp_path, files).missing()) == 2
    touch(tmp_path, "day1/cam.mp4")
    catalog = read(tmp_path, files)
    assert "day1/cam.mp4" in catalog.names() and len(catalog.missing()) == 1
    touch(tmp_path, "day3/cam.mp4")
    with pytest.raises(TSMError, match=r"could be .*day1/cam\.mp4 or .*day3/cam\.mp4.*data\.root"):
        read(tmp_path, {"x.json": listing("cam.mp4")})


def test_class_folders_and_lists_keep_their_meaning_beside_an_export(tmp_path):
    touch(tmp_path, "wave/a.mp4")
    files = {"x.json": listing("a"), "settings.json": {"data": {}}}
    assert read(tmp_path, files).classes == ["wave"]
    assert read(tmp_path, files, window="auto").classes == ["hop"]
    assert read(tmp_path, files | {"train.csv": "path,label\na,clap"}).classes == ["clap"]
    assert read(tmp_path, {"own.csv": "id,actions,video,class\n1,2,a,clap"}).classes == ["clap"]


def test_files_of_two_tools_are_not_mixed(tmp_path):
    with pytest.raises(TSMError, match=r"Charades \(a\.csv\) and ActivityNet .*give one as DATA"):
        read(tmp_path, {"a.csv": f"{CHARADES}A,s,,9", "b.json": listing("a")})


def test_a_tools_intervals_can_be_predicted(tmp_path):
    read(tmp_path, {"x.csv": f"{CHARADES}A,s,c000 1 2,9"})
    assert videos_in(tmp_path / "x.csv") == [Span(str(tmp_path / "A"), 1, 2)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", {"images": [], "annotations": []}, "is not a file of labels that tsm knows"),
        ("x.xml", "<annotation><object/></annotation>", "is not a file of labels that tsm knows"),
        ("x.json", '{"database": {"a": ', "line 1: .*cut short or damaged"),
        ("x.json", "[" * 100_000, "is not JSON"),
        ("x.json", '// a note\n{\n"file": {\n"a": 1}}', "line 1: .*cut short or damaged"),
        ("x.eaf", "", "cut short or damaged"),
        ("x.zip", "PK", "cut short or damaged"),
        ("x.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "XML entities"),
        ("x.json", {"a": {"annotations": [{"label": "hop"}]}}, "writes it: 'segment' is missing"),
        ("x.json", {"a": video(("hop", 1, "nan"))}, "'nan' is not a number"),
        ("x.csv", f"{CHARADES}A,s,c000 1", "line 2: expected a class, a start and an end"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_foreign_and_damaged_files_get_one_message(tmp_path, name, content, message):
    with pytest.raises(TSMError, match=f"{name}.*({message})"):
        read(tmp_path, {name: content})
