import math

import pytest

from tests.video.numbered_videos import write_video
from tsm import TSMError
from tsm.config import DataConfig
from tsm.data.catalog.listing import Example
from tsm.data.catalog.sources import read_catalog

VIDEOS = ["clips/a 1.mp4", "clips/caf\u00e9.MOV", "frames/take 2/1.jpg", "frames/b/1.jpg"]
CLEAN = "path,label,start,end\nclips/a 1.mp4,wave,1.5,62\nclips/caf\u00e9.MOV,clap,,\n"
EXAMPLES = [Example(VIDEOS[0], "wave", 1.5, 62), Example(VIDEOS[1], "clap", 0, math.inf)]


@pytest.fixture
def read(tmp_path):
    for name in VIDEOS:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def read(files, **settings):
        """One text is the file list.csv, given as DATA. A dict is a folder's files."""
        for name, text in (files if isinstance(files, dict) else {"list.csv": files}).items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        data = tmp_path if isinstance(files, dict) else tmp_path / "list.csv"
        return read_catalog(data, DataConfig(**settings))

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("1.5", "1,5"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",,\n"),
        "Gestures, by path\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("path,label,start,end", '"File Name",CLASS,Start (s),end_time'),
        CLEAN.replace("start,end", "Onset (s),Offset (s)"),
        CLEAN.replace("start,end", "t_start,t_end"),
        CLEAN.replace("start,end", "start_timestamp,stop_timestamp"),
        CLEAN.replace("start,end", "Clip start (mm:ss),Clip finish (mm:ss)"),
        CLEAN.replace("start,end", "start_time,end_time,offset"),
        CLEAN.replace("clips/", ".\\Clips\\"),
        CLEAN.replace("\u00e9.MOV", "e\u0301.mov").replace(".mp4", ""),
        CLEAN.replace("1.5,62", "0:01.5,00:01:02"),
        CLEAN.replace("end\n", "end,notes\n").replace("62", '62,"two\nlines, one note"'),
        CLEAN.replace("62\n", "62\npath,label,start,end\n"),
        CLEAN.replace("clap,,\n", "clap"),
        CLEAN.replace("path", '"who, where",path').replace("clips/", "Ann,clips/"),
    ],
)
def test_tables_as_people_save_them(read, text):
    catalog = read(text)
    assert (catalog.classes, catalog.splits) == (["clap", "wave"], {"all": EXAMPLES})
    assert not catalog.missing()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("cp1252"), "line 3: this is not UTF-8"),
        (CLEAN.replace("wave", ""), "line 2: the label is missing"),
        (CLEAN.replace("wave", "#N/A"), "line 2: the label '#N/A' marks a missing value"),
        (CLEAN.replace("clap", "Wave"), "line 3: the label 'Wave' was spelt 'wave'"),
        (CLEAN.replace("1.5", "1,5"), "line 2: there are 5 cells"),
        (CLEAN.replace("wave", '"wave'), "line 2: a quote is left open"),
        (CLEAN.replace("clap", '"clap'), "line 3: a quote is left open"),
        (CLEAN.replace("62", '"1,200"'), "line 2: .*ambiguous; write 1.200 or 1200"),
        (CLEAN.replace("62", "1"), "line 2: the end, '1', is not after"),
        (CLEAN.replace("1.5", ""), "line 2: the time ''"),
        (CLEAN.replace("wave", "wave\u200b"), "line 2: .*control character"),
        ("youtube_id,time_start,time_end\nx,1.040,1.050", "line 2: .*not a whole number"),
        (CLEAN.replace("62", "nan"), "line 2: the time 'nan'"),
        (CLEAN.replace("start,end", "start_frame,end_frame"), "line 1: .*startframe"),
        (CLEAN.replace("end", "duration"), "line 1: to cut clips"),
        (CLEAN.replace("start,end", "onset,duration"), "line 1: to cut clips"),
        (
            CLEAN.replace("start,end", "onset_ms,offset_ms"),
            "line 1: .*seconds; else remove onsetms",
        ),
        (CLEAN.replace("wave", "wa\x9bve"), "line 2: .*control character"),
        (CLEAN.replace("path", "file,video"), "line 1: .*'file' and 'video' mean the same"),
        (CLEAN.replace("label", "gesture"), "line 1: .*header with path and label"),
        ("path,label,split\na.mp4,x,dev", "line 2: the split must be"),
        ("path,label\na,1\nTotal,1", "line 3: .*remove the row of totals"),
        ("path,label\n,x", "line 2: the path is missing"),
        ("path,label\n", "lists no videos"),
        ("frames/b 12 163 3", "line 1: several labels and frame offsets"),
        ("a.mp4 1 3", "line 1: several labels"),
        ("frames/b 163 1\nframes/b 163 1 3", "line 2: there is no .*more numbers than line 1"),
        ("a.mp4 1\nb.mp4 -1", "line 2: either every row"),
        ("a.mp4 1\nb.mp4", "line 2: expected VIDEO LABEL"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_cause(read, text, message):
    with pytest.raises(TSMError, match=rf"list\.csv,? {message}"):
        read(text)


def test_a_split_column_and_a_test_split_without_labels(read):
    catalog = read("split,path,label\nTest,c.mp4,\nValidation,b.mp4,2\ntrain,a,10\ntrain,d,2")
    assert list(catalog.splits) == ["train", "val", "test"] and catalog.classes == ["2", "10"]
    assert catalog.missing() == {"a", "b.mp4", "c.mp4", "d"}
    with pytest.raises(TSMError, match="test split has no labels"):
        catalog.select("test")


def test_whole_numbers_with_a_point_are_the_same_classes(read):
    assert read("path,label\na,10.0\nb,2.0\nc,2\nd,1.000e+01").classes == ["2", "10"]


@pytest.mark.parametrize("time", ["1,200.5", "1.200,5", "1\xa0200,5", "1'200.5"])
def test_grouped_digits_are_read_where_decimals_tell_the_marks_apart(read, time):
    assert read(f"path;label;start;end\na;x;0;{time}").splits["all"][0].end == 1200.5


def test_times_under_unknown_names_are_noticed(read, caplog):
    read("path,label,in,out\na.mp4,wave,1,2\nb.mp4,clap,1,2\na.mp4,clap,3,4")
    assert "line 4: a.mp4 had another label before" in caplog.text


@pytest.mark.parametrize(
    ("header", "cells", "named"),
    [
        ("in,out", "1,2", "in, out"),
        ("t0,t1", "1,2", "t0, t1"),
        ("camera,Time (s)", "1,2", "times"),
        ("offset,duration", "1,2", "offset, duration"),
        ("von,bis", "0:01,0:02", "von, bis"),
    ],
)
def test_an_unused_column_that_looks_like_a_time_is_named(read, caplog, header, cells, named):
    read(f"path,label,{header}\na.mp4,wave,{cells}")
    assert f"ignoring the column(s) {named}, so each row is a whole video" in caplog.text


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (
            "path,label,start,end\na,x,1,2\na,y,1.0,0:02",
            "line 3: a from 1 to 2 s had another label",
        ),
        ("a.mp4 0\nb.mp4 1\na.mp4 1", "line 3: a.mp4 had another label before, '0' and not '1'"),
        ("path,label\na,walk;talk", "several in one, as 'walk;talk'"),
        ("path,label\na,walk | talk", "several in one, as 'walk | talk'"),
        ('path,label\na,"walk,talk"', "several in one, as 'walk,talk'"),
        ('path,label\na,"walk, talk"\nb,talk', "several in one, as 'walk, talk'"),
        ("path,label\na,walk+talk\nb,walk", "several in one, as 'walk+talk'"),
        ("path;label\na;['walk', 'talk']", "several in one"),
        ("path,label\na,1 3", "several in one, as '1 3'"),
    ],
)
def test_several_labels_for_one_clip_are_named(read, caplog, text, warning):
    read(text)
    assert warning in caplog.text


def test_an_ordinary_table_draws_no_warning(read, caplog):
    read('path,label,start,end\na,"wave, then bow",1,2\na,on/off,2,3\na,on/off,2,3')
    read("path,label,person,validation set\na,wave,Ann,no")
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.csv", "path,camera\nclips/a 1.mp4,1"),
        ("new.csv", "path\nclips/a 1.mp4"),
        ("new.csv", "path,label,camera\nclips/a 1.mp4,,1"),
    ],
)
def test_a_table_without_labels_is_a_test_split_wherever_it_is_given(read, tmp_path, name, text):
    from_folder = read({"test.csv": text})
    (tmp_path / name).write_text(text)
    assert read_catalog(tmp_path / name) == from_folder
    assert from_folder.splits == {"test": [Example(VIDEOS[0], None)]}


def test_a_video_file_may_have_its_count_of_frames(read, tmp_path):
    assert read("a.avi 121 0\nb.avi 40 1").splits == {
        "all": [Example("a.avi", "0"), Example("b.avi", "1")]
    }
    # These counts could be labels, so the video decides.
    write_video(tmp_path / "real.mp4", range(12))
    assert read("gone.mp4 20 0\nreal.mp4 12 30").splits["all"][1] == Example("real.mp4", "30")
    with pytest.raises(TSMError, match="line 1: several labels"):
        read("real.mp4 20 30")


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": CLEAN, "val.csv": "path,label\n"},
        {"train.txt": "a.mp4 0", "val.txt": "\n"},
        {"classInd.txt": "1 a", "trainlist01.txt": "a/1.avi 1", "testlist01.txt": ""},
    ],
)
def test_an_empty_split_is_an_error(read, files):
    with pytest.raises(TSMError, match=f"{list(files)[-1]} lists no videos"):
        read(files)


@pytest.mark.parametrize(
    "text",
    [
        '"wave, then bow",\n3 point shot,\n,\n',
        "1 wave, then bow\n2 3 point shot",
        '1,3 point shot\n0,"wave, then bow"',
        "0\twave, then bow\r\n1\t3 point shot",
    ],
)
def test_classes_as_people_list_them(read, text):
    catalog = read({"train.txt": "a.mp4 0\nb.mp4 1", "classes.txt": text})
    assert catalog.classes == ["wave, then bow", "3 point shot"]


def test_numbers_that_do_not_count_the_classes_are_part_of_their_names(read):
    catalog = read({"train.txt": "a.mp4 0\nb.mp4 1", "classes.txt": "360 flip\n180 spin"})
    assert catalog.classes == ["360 flip", "180 spin"]


@pytest.mark.parametrize(("last", "labels"), [(0, [None, None]), (1, ["0", "1"])])
def test_the_papers_test_list_of_zeros_has_no_labels(read, last, labels):
    files = {"train_videofolder.txt": "a 9 0\nb 9 1", "test_videofolder.txt": f"c 9 0\nd 9 {last}"}
    assert [example.label for example in read(files).splits["test"]] == labels


def test_the_lists_of_the_papers_code(read, tmp_path):
    files = {"train_videofolder.txt": "take 2 30 2\r\nb 9 0", "val_videofolder.txt": "b 9 1"}
    catalog = read(files | {"category.txt": "zoom\nclap\nwave\n"}, root=str(tmp_path / "frames"))
    assert catalog.classes == ["zoom", "clap", "wave"] and not catalog.missing()
    assert catalog.splits == {
        "train": [Example("take 2", "wave"), Example("b", "zoom")],
        "val": [Example("b", "clap")],
    }
    with pytest.raises(TSMError, match=r"train_videofolder\.txt, line 1: .* 0 to 1, not 2"):
        read({"category.txt": "zoom\nclap"}, root=str(tmp_path / "frames"))


def test_a_title_among_the_classes_is_noticed(read, caplog):
    read({"train.txt": "a.mp4 0\nb.mp4 1", "category.txt": "My classes\nclap\nwave"})
    assert "1 of 3 classes" in caplog.text


def test_the_lists_of_mmaction2_keep_their_numbers(read):
    files = {f"x_train_split_{n}_videos.txt": f"clips/a 1.mp4 {n}\n" for n in (1, 2)}
    catalog = read(files | {"x_test_list.txt": "b.mp4 -1"}, fold=2)
    assert catalog.classes == ["0", "1", "2"]
    assert catalog.splits == {"train": [Example(VIDEOS[0], "2")], "test": [Example("b.mp4", None)]}
    with pytest.raises(TSMError, match="both the train split"):
        read({"x_train_split_1_rawframes.txt": ""})


OFFICIAL = {
    "ucf101": {
        "classInd.txt": "1 Zoom\r\n2 Clap\r\n",
        "trainlist01.txt": "Clap/7.avi 2\r\n",
        "testlist01.txt": "Zoom/8.avi\r\n",
        "trainlist02.txt": "Zoom/8.avi 1\r\n",
    },
    "hmdb51": {
        "Clap_test_split1.txt": "7.avi 1 \n9.avi 0 \n",
        "Zoom_test_split1.txt": "8.avi 2 \n",
        "Zoom_test_split2.txt": "8.avi 1 \n",
    },
    "kinetics": {
        "train.csv": "label,youtube_id,time_start,time_end,split\nClap,7,0,10,train\n",
        "test.csv": 'label,youtube_id,time_start,time_end,split\n"Zoom",-x,5.0,15.0,test\n',
        "label_map_k400.txt": "Zoom\nClap\n",
    },
    "something v1": {
        "something-something-v1-labels.csv": "Zoom\nClap\n",
        "something-something-v1-train.csv": '"7","Clap",\n;\n',
        "something-something-v1-test.csv": "8;Zoom\n",
    },
    "jester": {
        "labels.csv": "Zoom\nClap\n",
        "train.csv": "7;Clap\n",
        "test.csv": "8\n",
        "test-answers.csv": "8;Zoom\n",
    },
    "jester with its prefix": {
        "jester-v1-labels.csv": "Zoom\nClap\n",
        "jester-v1-train.csv": "7;Clap\n",
        "jester-v1-test.csv": "8\n",
        "jester-v1-test-answers.csv": "8;Zoom\n",
    },
    "jester with answers alone": {
        "labels.csv": "Zoom\nClap\n",
        "train.csv": "7;Clap\n",
        "test-answers.csv": "8;Zoom\n",
    },
    "something v2": {
        "labels.json": '{"Clap": "1", "Zoom": "0"}',
        "train.json": '[{"id": "7", "label": "a caption", "template": "[Clap]"}]',
        "test.json": '[{"id": "8"}]',
        "test-answers.csv": "8;Zoom\n",
    },
}


@pytest.mark.parametrize("name", OFFICIAL)
def test_official_files_find_their_videos_at_any_depth_and_in_any_form(read, tmp_path, name):
    test_video = "-x_000005_000015.mkv" if name == "kinetics" else "8.webm"
    (tmp_path / "clips" / test_video).touch()
    (tmp_path / "frames/7").mkdir()
    catalog = read(OFFICIAL[name])
    assert catalog.classes == (["Clap", "Zoom"] if name == "hmdb51" else ["Zoom", "Clap"])
    assert catalog.splits == {
        "train": [Example("frames/7", "Clap")],
        "test": [Example(f"clips/{test_video}", "Zoom")],
    }


def test_a_table_of_ones_own_is_not_taken_for_jester(read):
    assert read({"train.csv": CLEAN, "labels.csv": "clap\nwave"}).splits == {"train": EXAMPLES}


def test_a_video_is_never_taken_from_another_class(read, tmp_path, caplog):
    for name in "videos/Clap/1.avi", "videos/Zoom/1.avi", "videos/Clap/2.avi":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).with_suffix(".jpg").touch()
        (tmp_path / name).touch()
    rows = "Clap/1.avi 2\nZoom/1.avi 1\nZoom/2.avi 1"
    catalog = read({"classInd.txt": "1 Zoom\n2 Clap", "trainlist01.txt": rows})
    assert catalog.names() == ["videos/Clap/1.avi", "videos/Zoom/1.avi", "Zoom/2.avi"]
    assert not caplog.text


def test_a_fold_that_chooses_nothing_is_noticed(read, caplog):
    read(CLEAN, fold=2)
    assert "--data.fold 2 has no effect" in caplog.text


def test_another_fold(read):
    assert read(OFFICIAL["ucf101"], fold=2).splits == {"train": [Example("Zoom/8.avi", "Zoom")]}
    with pytest.raises(TSMError, match=r"no files for --data\.fold 3"):
        read({}, fold=3)


@pytest.mark.parametrize(
    ("name", "splits", "classes", "landmarks", "found"),
    [
        ("ucf101", {"train": 9537, "test": 3783}, 101, {34: "Hammering", 35: "HammerThrow"}, 2),
        ("hmdb51", {"train": 3570, "test": 1530}, 51, {0: "brush_hair", 50: "wave"}, 2),
        ("kinetics400", {"val": 19906}, 400, {309: "skiing crosscountry"}, 2),
        ("ssv2", {"val": 24777}, 174, {86: "Pulling something from left to right"}, 0),
        ("jester", {"val": 14787, "test": 14743}, 27, {0: "Swiping Left"}, 0),
    ],
)
def test_the_real_files(external_data, name, splits, classes, landmarks, found):
    config = DataConfig(root=str(external_data / "videos/real"))
    catalog = read_catalog(external_data / "data/annotations" / name, config)
    assert {split: len(rows) for split, rows in catalog.splits.items()} == splits
    assert len(catalog.classes) == classes
    assert {place: catalog.classes[place] for place in landmarks} == landmarks
    assert len(catalog.names()) - len(catalog.missing()) == found
