from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.catalog.reading import blank_video, read, rows_of, touch
from tsm import TSMError
from tsm.data.catalog.listing import Example
from tsm.data.catalog.tools import elan

VIDEO = '<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/films/a.mp4" MIME_TYPE="video/mp4"/>'
SOUND = '<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/films/b.wav" MIME_TYPE="audio/x-wav"/>'


def eaf(tiers, media=VIDEO, units="milliseconds", times=(0, 1000, 2000, 3000, None, None)):
    """An annotation is two slots and a value, or its parent's id and a value."""
    values = ["" if time is None else f'TIME_VALUE="{time}"' for time in times]
    slots = "".join(f'<TIME_SLOT TIME_SLOT_ID="t{n}" {value}/>' for n, value in enumerate(values))
    body = ""
    for tier, annotations in tiers.items():
        body += f'<TIER TIER_ID="{tier}">'
        for n, (*place, value) in enumerate(annotations):
            if len(place) == 2:
                kind, where = "ALIGNABLE", 'TIME_SLOT_REF1="t{}" TIME_SLOT_REF2="t{}"'
            else:
                kind, where = "REF", 'ANNOTATION_REF="{}"'
            body += (
                f'<ANNOTATION><{kind}_ANNOTATION ANNOTATION_ID="{tier}{n}" {where.format(*place)}>'
            )
            body += f"<ANNOTATION_VALUE>{value}</ANNOTATION_VALUE></{kind}_ANNOTATION></ANNOTATION>"
        body += "</TIER>"
    header = f'<HEADER TIME_UNITS="{units}">{media}</HEADER>'
    return (
        f"<ANNOTATION_DOCUMENT>{header}<TIME_ORDER>{slots}</TIME_ORDER>{body}</ANNOTATION_DOCUMENT>"
    )


NESTED = {
    "bout": [(0, 3, "play")],
    "phase": [(0, 4, "crouch"), (4, 5, "leap"), (5, 3, "land")],
    "side": [("phase1", "left")],
    "steps": [("side0", "one"), ("side0", "two")],
}


@pytest.mark.parametrize(
    ("labels_from", "expected"),
    [
        ("phase", [("crouch", 0, 1), ("leap", 1, 2), ("land", 2, 3)]),
        ("Bout, side", [("play", 0, 3), ("left", 1, 2)]),
        ("steps", [("one", 1, 1.5), ("two", 1.5, 2)]),
        ("tier_name,bout,side", [("bout", 0, 3), ("side", 1, 2)]),
    ],
)
def test_annotations_without_times_take_those_around_them(tmp_path, labels_from, expected):
    catalog = read(tmp_path, {"x.eaf": eaf(NESTED)}, labels_from=labels_from)
    assert rows_of(catalog) == [("a.mp4", *row) for row in expected]


@pytest.mark.parametrize("labels_from", [None, "gait"])
def test_a_missing_or_wrong_choice_lists_the_tiers(tmp_path, labels_from):
    with pytest.raises(TSMError, match=r"(?s)--data\.labels_from.*\n  phase: 'crouch', 'leap'"):
        read(tmp_path, {"x.eaf": eaf(NESTED)}, labels_from=labels_from)


@pytest.mark.parametrize(("units", "rate"), [("PAL-frames", 25), ("NTSC-frames", 30 / 1.001)])
def test_units_and_the_videos_origin(tmp_path, units, rate):
    media = SOUND + VIDEO.replace("/>", ' TIME_ORIGIN="50"/>')
    catalog = read(tmp_path, {"x.eaf": eaf({"t": [(0, 1, "hop")]}, media, units)})
    assert rows_of(catalog) == [("a.mp4", "hop", 50 / rate, 1050 / rate)]


def test_what_has_no_times_or_no_value_is_counted(tmp_path):
    catalog = read(tmp_path, {"x.eaf": eaf({"t": [(0, 1, "hop"), (1, 2, " "), (2, 4, "sit")]})})
    assert catalog.classes == ["hop"]
    assert catalog.tally.left_out == {elan.NO_TIMES: 1, "intervals without a label": 1}


def test_tiers_without_values_are_classes(tmp_path):
    catalog = read(tmp_path, {"x.eaf": eaf({"hop": [(0, 1, "")], "sit": [(1, 2, "")]})})
    assert catalog.classes == ["hop", "sit"]


def test_a_folder_has_one_choice_for_all_its_files(tmp_path):
    touch(tmp_path, "b.mov", "c.mp4")
    files = {
        "a.eaf": eaf({"gait": [(0, 1, "hop")], "talk": []}),
        "x.eaf": eaf({"gait": [], "talk": [(0, 1, "hello")]}, SOUND),
        "c.eaf": eaf({"talk": [(0, 1, "bye")]}, ""),
    }
    with pytest.raises(TSMError, match="more than one tier"):
        read(tmp_path, files)
    catalog = read(tmp_path, files, labels_from="gait")
    assert rows_of(catalog) == [("a.mp4", "hop", 0, 1), Example("b.mov", "no action")]
    assert catalog.tally.left_out == {elan.NO_TIER: 1}


EVENTS = st.lists(
    st.tuples(
        st.integers(0, 80), st.integers(1, 20), st.sampled_from(["a, b", "<&\"'>", "\u52d5"])
    ),
    max_size=6,
)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    blank_video(path := tmp_path_factory.mktemp("films") / "50% #1 &.mp4", 10)
    return path


@given(EVENTS)
def test_written_events_read_back(video, tmp_path, events):
    events = [(start / 10, (start + length) / 10, label, 0.5) for start, length, label in events]
    text = elan.as_elan(video, events, 10.0).decode()
    expected = sorted((str(video), label, start, end) for start, end, label, _ in events)
    rows = read(tmp_path, {"x.eaf": text}).splits["all"]
    assert sorted(rows) == (expected or [Example(str(video), "no action")])

    document = ElementTree.fromstring(text)
    tags = list(dict.fromkeys(element.tag for element in document))
    assert tags == ["HEADER", "TIME_ORDER", "TIER", "LINGUISTIC_TYPE"]
    times = {s.get("TIME_SLOT_ID"): int(s.get("TIME_VALUE")) for s in document.iter("TIME_SLOT")}
    for tier in document.iter("TIER"):
        marks = tier.iter("ALIGNABLE_ANNOTATION")
        edges = [times[mark.get(f"TIME_SLOT_REF{side}")] for mark in marks for side in (1, 2)]
        assert edges == sorted(edges)


def test_a_corrected_value_wins_over_its_tier(video, tmp_path):
    text = elan.as_elan(video, [(1, 2, "hop", 0.9), (3, 4, "sit", 0.8), (5, 6, "hop", 0.7)], 10)
    corrected = text.decode().replace(">hop<", ">sit<", 1).replace(">hop<", "><")
    assert [row.label for row in read(tmp_path, {"x.eaf": corrected}).splits["all"]] == [
        "sit",
        "hop",
        "sit",
    ]
