import shutil
from zipfile import ZipFile

import pytest

from tests.data.catalog.reading import read, rows_of
from tests.video.numbered_videos import FIXTURES
from tsm import TSMError
from tsm.config import DataConfig
from tsm.data import open_video
from tsm.data.catalog.sources import read_catalog

TASK = "<task><name>first</name><source>a.mp4</source></task>"


def xml(*body, meta=TASK):
    return f"<annotations><version>1.1</version><meta>{meta}</meta>{''.join(body)}</annotations>"


def track(label, *shapes, task=1):
    """A shape is a frame and its attributes, or None for outside."""
    boxes = "".join(
        f'<box frame="{frame}" outside="{int(values is None)}">'
        + "".join(f'<attribute name="{k}">{v}</attribute>' for k, v in (values or {}).items())
        + "</box>"
        for frame, values in shapes
    )
    return f'<track label="{label}" task_id="{task}">{boxes}</track>'


def frames_in(folder, text, **settings):
    return [row[1:] for row in rows_of(read(folder, {"x.xml": text}, frame_rate=1, **settings))]


def test_an_attribute_that_changes_and_an_object_that_returns(tmp_path, caplog):
    hop, sit = {"does": "hop", "id": 7}, {"does": "sit", "id": 7}
    text = xml(track("hare", (0, hop), (1, hop), (2, sit), (3, None), (6, sit), (7, sit)))
    assert frames_in(tmp_path, text) == [("hop", 0, 2), ("sit", 2, 3), ("sit", 6, 8)]
    assert "Taking the classes from does" in caplog.text
    assert frames_in(tmp_path, text, labels_from="label") == [("hare", 0, 3), ("hare", 6, 8)]


def test_labels_that_share_an_attribute_are_ambiguous(tmp_path):
    text = xml(track("hare", (0, {"does": "hop"})), track("fox", (0, {"does": "sit"})))
    with pytest.raises(
        TSMError, match=r"(?s)--data\.labels_from.*does: 'hop', 'sit'.*label: 'hare'"
    ):
        frames_in(tmp_path, text)


def test_a_ticked_box_is_a_class(tmp_path):
    shapes = (0, {"hop": "true", "eat": "false"}), (1, {"hop": "true", "eat": "true"})
    found = frames_in(tmp_path, xml(track("hare", *shapes)), labels_from="hop,eat")
    assert found == [("hop", 0, 2), ("eat", 1, 2)]


def test_tags_of_neighbouring_frames_are_one_interval(tmp_path):
    meta = TASK.replace("</task>", "<frame_filter>step=5</frame_filter></task>")
    marks = '<tag label="hop"/><box label="hare"/>'
    images = [f'<image id="{n}" name="frame_{n:06}">{marks}</image>' for n in (5, 10, 20)]
    assert frames_in(tmp_path, xml(*images, meta=meta)) == [("hop", 5, 15), ("hop", 20, 25)]


def test_a_projects_frames_count_on_through_each_subset(tmp_path):
    tasks = "".join(
        f"<task><id>{n}</id><name>{n}.mp4</name><size>100</size><subset>{subset}</subset></task>"
        for n, subset in enumerate(["Train", "Train", "Train", "Validation"], 1)
    )
    tracks = [track("hop", (frame, {}), task=n) for n, frame in [(1, 5), (3, 206), (4, 7)]]
    text = xml(*tracks, meta=f"<project><tasks>{tasks}</tasks></project>")
    catalog = read(tmp_path, {"x.xml": text}, frame_rate=1)
    assert rows_of(catalog, "train")[:2] == [("1.mp4", "hop", 5, 6), ("3.mp4", "hop", 6, 7)]
    assert catalog.splits["train"][2][:2] == ("2.mp4", "no action")
    assert rows_of(catalog, "val") == [("4.mp4", "hop", 7, 8)]


def test_frames_are_the_videos_own_whenever_they_appear(tmp_path, caplog):
    video = open_video(shutil.copy(FIXTURES / "variable_rate.mp4", tmp_path / "a.mp4"))
    last, meta = len(video) - 1, TASK.replace("</task>", "<stop_frame>0</stop_frame></task>")
    tracks = track("hop", (3, {}), (11, None)), track("sit", (last, {})), track("x", (last + 1, {}))
    found = frames_in(tmp_path, xml(*tracks, meta=meta))
    assert found == [("hop", *video.times[[3, 11]]), ("sit", video.times[last], video.duration)]
    assert "start past their video's end (1)" in caplog.text and "only a part" in caplog.text


def test_a_job_in_its_zip_goes_by_the_files_name(tmp_path):
    (tmp_path / "hares.mkv").touch()
    with ZipFile(tmp_path / "hares.zip", "w") as archive:
        archive.writestr("annotations.xml", xml(track("hop", (2, {})), meta="<job></job>"))
    assert rows_of(read_catalog(tmp_path, DataConfig(frame_rate=2))) == [
        ("hares.mkv", "hop", 1, 1.5)
    ]


def test_pictures_are_not_a_video(tmp_path):
    text = xml('<image id="0" name="cat.jpg"><tag label="cat"/></image>', meta="<task></task>")
    with pytest.raises(TSMError, match="no labelled videos; left out: tasks of pictures"):
        frames_in(tmp_path, text)
