import pytest

from tests.data.catalog.reading import blank_video, read, rows_of
from tsm import TSMError
from tsm.data.catalog.tools import boris

ETHOGRAM = {
    "0": {"code": "hop", "type": "State event"},
    "1": {"code": "yip", "type": "Point event"},
}
NEW = (
    "Observation id,Observation type,Source,Time offset (s),Media duration (s),video,Subject,"
    "Behavior,Behavior type,Start (s),Stop (s),Media file name\n"
    "o,Media file,player #1:a.mp4;b.mp4|player #2:c.mp4,100,4.000;6.000|9.000,v,Tib,"
    "hop,STATE,103.000,105.000,a.mp4\n"
    "live,Live observation,NA,0,NA,v,Tib,hop,STATE,1.000,2.000,NA\n"
)
OLD = (
    "Observation id\tMedia file\tTotal length\tBehavior\tBehavior type\tStart (s)\tStop (s)\n"
    "o\tb.mp4\t10.000\thop\tSTATE\t5.000\t7.000\n"
    "o\ta.mp4\t10.000\thop\tSTATE\t1.000\t2.000\n"
)


def test_states_pair_by_subject_and_run_on_through_the_videos(tmp_path):
    events = [(101, "Tib", "hop"), (102, "Pip", "hop"), (103, "Tib", "hop"), (104, "", "yip")]
    events += [(105, "Pip", "hop"), (106, "Tib", "hop"), (107, "", "gone")]
    observation = {
        "type": "MEDIA",
        "file": {"1": ["D:\\films\\a.mp4", "b.mp4"], "2": []},
        "media_info": {"length": {"D:\\films\\a.mp4": 4, "b.mp4": 6}},
        "time offset": 100,
        "independent_variables": {"Cage no.": 3},
        "events": [[*event, "", "", 25 * event[0]] for event in events],
    }
    project = {"behaviors_conf": ETHOGRAM, "observations": {"o": observation}}
    catalog = read(tmp_path, {"x.boris": project}, group_by="cage no")
    assert rows_of(catalog) == [
        ("a.mp4", "hop", 1, 3),
        ("a.mp4", "hop", 2, 4),
        ("b.mp4", "hop", 0, 1),
    ]
    assert catalog.tally.intervals == 2 and catalog.groups == {"a.mp4": "3", "b.mp4": "3"}
    assert catalog.tally.left_out == {"point events": 1, boris.UNCLOSED: 1, boris.UNKNOWN: 1}


@pytest.mark.parametrize("columns", [None, {"path": "Media file name", "label": "Behavior"}])
def test_aggregated_events_are_no_plain_table(tmp_path, columns):
    catalog = read(tmp_path, {"train.csv": NEW}, columns=columns)
    assert rows_of(catalog) == [("a.mp4", "hop", 3, 4), ("b.mp4", "hop", 0, 1)]
    assert catalog.tally.left_out == {"videos shown beside the first": 1, boris.LIVE: 1}


@pytest.mark.parametrize("present", [{"a.mp4": 4}, {"b.mp4": 6}, {"a.mp4": 4, "b.mp4": 6}])
def test_the_old_layout_needs_the_videos_for_their_lengths(tmp_path, present, caplog):
    for name, seconds in present.items():
        blank_video(tmp_path / name, seconds)
    assert rows_of(read(tmp_path, {"x.tsv": OLD})) == [
        ("a.mp4", "hop", 1, 2),
        ("b.mp4", "hop", 1, 3),
    ]
    assert not caplog.text


def test_a_video_that_the_old_layout_does_not_name_is_noticed(tmp_path, caplog):
    for name in "a.mp4", "b.mp4":
        blank_video(tmp_path / name, 3)
    read(tmp_path, {"x.tsv": OLD})
    assert "last 4 s less than the observation" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Time,Media file path,Behavior,Status\n1,a.mp4,hop,START", "export the aggregated events"),
        (OLD[:-15], "line 3: the type must be STATE or POINT"),
        (OLD[:-6], "line 3: '' is not a number"),
    ],
)
def test_other_and_damaged_tables(tmp_path, text, message):
    with pytest.raises(TSMError, match=message):
        read(tmp_path, {"x.csv": text})
