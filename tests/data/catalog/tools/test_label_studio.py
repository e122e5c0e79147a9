import json
from base64 import urlsafe_b64encode

import pytest

from tests.data.catalog.reading import blank_video, read, rows_of, touch
from tsm import TSMError
from tsm.data.catalog.listing import Example
from tsm.data.catalog.tools import label_studio


def span(label, start, end):
    return {"ranges": [{"start": start, "end": end}], "timelinelabels": [label]}


def annotation(*values, control="events", **more):
    return {"result": [{"from_name": control, "value": value} for value in values], **more}


def task(video, *annotations):
    return {"data": {"video": video}, "annotations": list(annotations)}


HOP = annotation(span("hop", 9, 16))


def test_which_annotation_of_a_task_counts(tmp_path):
    sit = span("sit", 1, 8)
    tasks = [
        task("a.mp4", annotation(sit, updated_at="2025-02"), HOP | {"updated_at": "2025-01"}),
        task("b.mp4", HOP | {"ground_truth": True}, annotation(sit, updated_at="2025-02")),
        task("c.mp4", annotation()),
        task("d.mp4", annotation(sit, was_cancelled=True)),
        task("e.mp4") | {"predictions": [HOP], "drafts": [HOP]},
    ]
    catalog = read(tmp_path, {"x.json": tasks}, frame_rate=8)
    expected = [("a.mp4", "sit", 0, 1), ("b.mp4", "hop", 1, 2), Example("c.mp4", "no action")]
    assert rows_of(catalog) == expected and catalog.tally.recordings == 5
    assert catalog.tally.left_out == {
        label_studio.OTHER_ANNOTATIONS: 2,
        label_studio.NOT_ANNOTATED: 2,
    }


def test_json_min(tmp_path):
    rows = [
        {"clip": "a.mp4", "id": 1, "room": "hall", "events": [span("hop", 9, 16)], "annotator": 1},
        {"clip": "b.mp4", "id": 2, "room": "den", "annotator": 1, "annotation_id": 2},
        {"clip": "c.mp4", "id": 3, "room": "den", "annotator": None},
    ]
    catalog = read(tmp_path, {"x.json": rows}, frame_rate=8, group_by="room")
    assert rows_of(catalog) == [("a.mp4", "hop", 1, 2), Example("b.mp4", "no action")]
    assert catalog.groups == {"a.mp4": "hall", "b.mp4": "den"}


@pytest.mark.parametrize(
    "tasks",
    [
        [
            task("a.mp4", annotation({"choices": ["hop", "sit"]})),
            task("b.mp4", annotation({"choices": ["sit"]})),
        ],
        [
            {"video": "a.mp4", "kind": {"choices": ["hop", "sit"]}, "annotator": 1},
            {"video": "b.mp4", "kind": "sit", "annotator": 1},
        ],
    ],
)
def test_choices_label_whole_clips(tmp_path, tasks):
    catalog = read(tmp_path, {"x.json": tasks}, multi_label=True)
    assert catalog.splits["all"] == [
        Example("a.mp4", "hop"),
        Example("a.mp4", "sit"),
        Example("b.mp4", "sit"),
    ]
    assert catalog.classes == ["hop", "sit"] and not catalog.has_intervals


def test_regions_on_the_waveform_and_boxes(tmp_path):
    keyframes = [{"frame": f, "enabled": on} for f, on in [(1, True), (8, False), (17, True)]]
    boxes = annotation(
        {"sequence": keyframes, "framesCount": 24, "labels": ["hare"]}, control="box"
    )
    sound = annotation({"start": 0.5, "end": 2.5, "labels": ["thump"]}, control="sound")
    files = {"x.json": [task("a.mp4", {"result": boxes["result"] + sound["result"]})]}
    with pytest.raises(TSMError, match=r"(?s)--data\.labels_from.*box: 'hare'.*sound: 'thump'"):
        read(tmp_path, files)
    catalog = read(tmp_path, files, labels_from="box,sound", frame_rate=8)
    assert [row[1:] for row in rows_of(catalog)] == [
        ("hare", 0, 1),
        ("hare", 2, 3),
        ("thump", 0.5, 2.5),
    ]


def test_the_rate_is_24_only_if_the_videos_agree(tmp_path, caplog):
    files = {"x.json": [task("a.mp4", HOP)]}
    assert rows_of(read(tmp_path, files)) == [("a.mp4", "hop", 8 / 24, 16 / 24)]
    assert "Assuming that the labels are counted at 24" in caplog.text
    blank_video(tmp_path / "a.mp4", 2)
    with pytest.raises(TSMError, match=r"a\.mp4 runs at 8 frames .* 24 .*--data\.frame_rate"):
        read(tmp_path, files)
    assert rows_of(read(tmp_path, files, frame_rate=16)) == [("a.mp4", "hop", 0.5, 1)]


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/3/0a1b2c3d-my_film_1.mp4",
        "/data/local-files/?d=films/my%20film%20(1).mp4",
        "https://name:secret@example.com/films/my%20film%20%281%29.mp4?key=1",
        f"/tasks/1/resolve/?fileuri={urlsafe_b64encode(b's3://bucket/my film (1).mp4').decode()}",
    ],
)
def test_where_a_video_is_stored(tmp_path, address):
    touch(tmp_path, "videos/My film (1).mp4")
    assert read(tmp_path, {"x.json": [task(address, HOP)]}).names() == ["videos/My film (1).mp4"]


def test_written_tasks_read_back_before_and_after_a_review(tmp_path, caplog):
    videos = [tmp_path / "films/a & 50%.mp4", tmp_path / "films/b.mp4"]
    for video in videos:
        blank_video(video, 4)
    events = [(0.0, 1.5, "hop", 0.9), (1.0, 4.0, '"sit"', 0.6)]
    tasks = json.loads(label_studio.as_label_studio([(videos[0], events), (videos[1], [])], 10))
    first = tasks[0]["predictions"][0]["result"][0]
    assert (first["type"], first["value"], first["score"]) == (
        "timelinelabels",
        span("hop", 1, 15),
        0.9,
    )

    expected = [(str(videos[0]), label, start, end) for start, end, label, _ in events]
    expected.append(Example(str(videos[1]), "no action"))
    assert rows_of(read(tmp_path / "out", {"x.json": tasks})) == expected
    assert "predictions are taken for labels" in caplog.text
    tasks[0]["annotations"] = tasks[0]["predictions"]
    assert rows_of(read(tmp_path / "out", {"x.json": tasks})) == expected[:2]
