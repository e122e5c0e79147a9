"""Tables of events, with columns of their own and with several labels."""

import pytest

from tests.data.catalog.reading import blank_video, read, rows_of
from tsm import TSMError
from tsm.data.catalog import intervals
from tsm.data.catalog.listing import Example

OWN = "Trial 4\nFilm,Behaviour,class,Von,Bis\na.mp4,hop,mammal,1:01.5,0:01:02.25\n"
COLUMNS = {"path": "film", "label": "Behaviour", "start": "Von", "end": "Bis"}
EVENTS = "path,label,start,end\na.mp4,hop,1,2\na.mp4,yip,3,3\na.mp4,,2,3\na.mp4,,,\nb.mp4,,,\n"


def test_columns_of_any_name(tmp_path):
    assert rows_of(read(tmp_path, {"x.csv": OWN}, columns=COLUMNS)) == [
        ("a.mp4", "hop", 61.5, 62.25)
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (COLUMNS | {"label": "Behavior"}, "no column 'Behavior'; the header has 'Film', 'Behav"),
        ({"label": "Behaviour"}, "which of 'Film', .* holds the videos"),
        ({"path": "Film", "start": "Von"}, "to cut clips"),
    ],
)
def test_a_wrong_name_lists_the_header(tmp_path, columns, message):
    with pytest.raises(TSMError, match=f"line 2: .*{message}"):
        read(tmp_path, {"x.csv": OWN}, columns=columns)


@pytest.mark.parametrize("text", [OWN, "path,behaviour\na,hop", "path,label,start,bis\na,hop,1,2"])
def test_unknown_columns_name_the_flag(tmp_path, text):
    with pytest.raises(TSMError, match=r"--data\.columns"):
        read(tmp_path, {"x.csv": text})


@pytest.mark.parametrize(
    ("start", "end", "cells"),
    [
        ("start_ms", "endMs", "1000,2000"),
        ("from ss.msec", "to hh:mm:ss.ms", "1.0,0:00:02.0"),
        ("first frame", "last frame", "25,49"),
    ],
)
def test_a_columns_name_gives_its_unit(tmp_path, start, end, cells):
    files, columns = (
        {"x.csv": f"path,label,{start},{end}\na,hop,{cells}"},
        {"start": start, "end": end},
    )
    assert rows_of(read(tmp_path, files, columns=columns, frame_rate=25)) == [("a", "hop", 1, 2)]
    if "frame" in start:
        with pytest.raises(TSMError, match=r"counts frames; --data\.frame_rate"):
            read(tmp_path, files, columns=columns)


def test_with_a_window_a_table_lists_events_and_empty_recordings(tmp_path):
    catalog = read(tmp_path, {"x.csv": EVENTS}, window="auto")
    assert rows_of(catalog) == [("a.mp4", "hop", 1, 2), Example("b.mp4", "no action")]
    assert catalog.classes == ["hop"] and catalog.has_intervals
    assert catalog.tally.left_out == {intervals.POINT: 1, intervals.UNLABELLED: 1}


@pytest.mark.parametrize("row", ["a.mp4,yip,3,3", "b.mp4,,,"])
def test_without_a_window_the_error_names_it(tmp_path, row):
    with pytest.raises(TSMError, match=r"line 3: .*--data\.window"):
        read(tmp_path, {"x.csv": f"path,label,start,end\na.mp4,hop,1,2\n{row}"})


def test_an_overrun_is_said_once(tmp_path, caplog):
    blank_video(tmp_path / "a.mp4", 2)
    catalog = read(tmp_path, {"x.csv": "path,label,start,end\na,hop,1,5\na,hop,6,7"}, window=1.0)
    assert rows_of(catalog) == [("a.mp4", "hop", 1, 2)] and len(caplog.records) == 1


@pytest.mark.parametrize(
    "cell", ["walk;talk", "walk | talk;", "walk,talk", "['walk', 'talk']", '[""walk"", talk]']
)
def test_several_labels_become_a_row_each(tmp_path, caplog, cell):
    text = f'path,label\na,"{cell}"\nb,\nc,"wave, then bow"\nc,walk\nd,[]'
    catalog = read(tmp_path, {"x.csv": text}, multi_label=True)
    labels = [row.label for row in catalog.splits["all"]]
    assert labels == ["walk", "talk", "no action", "wave, then bow", "walk", "no action"]
    assert catalog.classes == ["talk", "walk", "wave, then bow"] and not caplog.text


@pytest.mark.parametrize("rows", ["a,walk;talk", "a,walk\na,talk"])
def test_without_multi_label_the_warning_names_it(tmp_path, caplog, rows):
    read(tmp_path, {"x.csv": f"path,label\n{rows}"})
    assert "--data.multi_label" in caplog.text
