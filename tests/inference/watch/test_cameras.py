from pathlib import Path

import numpy as np
import pytest

import tsm
from tests.inference.watch.rig import colour_recognizer, our_threads, painted
from tests.video.numbered_videos import write_video
from tsm.checkpoints.thresholds import Rule
from tsm.inference.watch.cameras import read_cameras

FIXTURE = Path(__file__).parents[2] / "fixtures/cameras_v1.yaml"
URL = "rtsp://me:hunter2@camera.invalid/live"


def read(file=None, sources=()):
    return read_cameras(sources, file, colour_recognizer()._info(), 0, None, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1(encoding, tmp_path, monkeypatch):
    monkeypatch.setenv("DOOR_PASSWORD", "p@ss/w d")
    monkeypatch.setenv("HOOK", "https://me:pw@alarms.invalid/a?b=c")
    (file := tmp_path / "cameras.yaml").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    (door, yard, desk), webhook = read(file)
    assert webhook == "https://me:pw@alarms.invalid/a?b=c"
    assert (door.name, yard.name, desk.name, desk.source) == ("door", "no", "01", "0")
    assert door.source == "rtsp://viewer:p%40ss%2Fw%20d@door.invalid/live"
    assert (door.steps.region, yard.steps.region, yard.insecure) == ([0.5, 0, 1, 1], None, True)
    assert door.detector.rules == {
        0: Rule(start=0.75, end=0.75 * 0.8),
        2: Rule(start=0.9, end=0.5, shortest=2, gap=1),
    }
    assert [rule.start for rule in yard.detector.rules.values()] == [0.6, 0.6]


def test_an_at_sign_in_the_path_ends_no_login(monkeypatch):
    monkeypatch.setenv("HOST", "alarms.invalid:8443")
    monkeypatch.setenv("ROUTE", "hooks/1")
    _, webhook = read({"cameras": {"door": URL}, "webhook": "https://${HOST}/${ROUTE}@2"})
    assert webhook == "https://alarms.invalid:8443/hooks/1@2"


def test_each_camera_has_its_own_region_and_thresholds(tmp_path):
    halves = np.concatenate([painted("r"), painted("b")], axis=1)
    write_video(tmp_path / "v.mp4", range(10), draw=lambda _: halves)
    (file := tmp_path / "cameras.yaml").write_text(
        "cameras:\n"
        "  left: &left {source: v.mp4, region: [0, 0, 0.5, 1]}\n"
        "  right: {source: v.mp4, region: [0.5, 0, 1, 1]}\n"
        "  strict: {<<: *left, thresholds: {red: 0.99}}\n"
    )
    lines = colour_recognizer().watch(cameras=file)
    events = {line["source"]: line["label"] for line in lines if line["type"] == "end"}
    assert events == {"left": "red", "right": "../blue"}


def test_sources_that_look_alike_once_masked_get_names_of_their_own():
    cameras, _ = read(sources=[f"{URL}?channel={number}" for number in (1, 2)])
    name = "rtsp://***@camera.invalid/live?channel=***"
    assert [camera.name for camera in cameras] == [name, f"{name} #2"]
    assert "hunter2" not in repr(cameras)


def test_a_name_holds_no_login_and_no_token():
    sources = "rtsps://networkvideorecorder:7441/5nPr7RCmueGTKMP7", "rtsp://a/h264Preview_01_main"
    cameras, _ = read({"cameras": {URL: URL}}, sources)
    assert [camera.source for camera in cameras] == [URL, *sources]
    assert [camera.name for camera in cameras] == [
        "rtsp://***@camera.invalid/live",
        "rtsps://networkvideorecorder:7441/***",
        "rtsp://a/h264Preview_01_main",
    ]


def test_a_dollar_sign_that_names_no_variable_is_kept():
    (camera,), _ = read({"cameras": {"door": (url := "rtsp://me:pa$$word$@camera.invalid")}})
    assert camera.source == url


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold cameras by name"),
        (f"cameras: [{URL}]", "must hold cameras by name"),
        ("version: 2", "Upgrade tsm"),
        ("cameras: {}", "nothing to watch"),
        (f"cameras: {{a: {URL}}}\nwebhok: x", "did you mean webhook"),
        (f"cameras:\n  a: {URL}\n  a: {URL}", "line 3 repeats 'a'"),
        ("cameras:\n  a: 'rtsp://" + "me" * 40 + ":hunter2@c", "line 2"),
        ('cameras:\n  a: "rtsp://' + "me" * 40 + ':hunter2\\q@c"', "line 2"),
        (f"cameras:\n  a: [{URL}]", "not a list"),
        ("cameras:\n  a:", "camera a: source has no value"),
        ("cameras:\n  a: me:hunter2@camera/live", "no file, nor a URL"),
        ("cameras:\n  a: absent.mp4", "no such file"),
        ("cameras:\n  a: rtps://me:hunter2@camera.invalid", "must start with http"),
        ("cameras:\n  a: rtps://camera.invalid/hunter2", "must start with http"),
        ("cameras:\n  a: rtsp:/camera.invalid/hunter2", "no file, nor a URL"),
        ("cameras:\n  a: camera.invalid/live?key=hunter2", "no file, nor a URL"),
        ("cameras:\n  a: camera.invalid/${KEY}", "no file, nor a URL"),
        ("cameras:\n  a: {rtsp://camera.invalid/hunter2hunter2hunter2}", "no setting"),
        ("cameras:\n  a: rtsp://me:hunter2#1@camera.invalid", "%23"),
        ("cameras:\n  a: rtsp://me:$KEY@camera.invalid", "write a variable as"),
        ("cameras:\n  a: rtsp://me:${KEY:-hunter2}@camera.invalid", "write a variable as"),
        (f"cameras:\n  a: {URL}\n  webhook: https://a.invalid/hunter2", "indentation"),
        ("cameras:\n  a: rtsp://me:${NOT_SET}@camera.invalid", "NOT_SET is empty or not set"),
        (f'cameras:\n  "a\\e[2J": {URL}', "printable"),
        ("cameras: " + "[" * 100, "nested"),
        ("cameras: !!python/object/apply:os.getcwd []", "cannot read"),
        *(
            (f"cameras:\n  a:\n    source: {URL}\n    {setting}", message)
            for setting, message in [
                ("regoin: [0, 0, 1, 1]", "did you mean region"),
                ("region: [0, 0, 640, 480]", "as shares from 0 to 1"),
                ("region: 0, 0, 1, 1", "region must be numbers"),
                ("threshold: 60%", "threshold must be a number"),
                ("threshold: yes", "threshold must be a number"),
                ("thresholds: 0.6", "by class"),
                ("thresholds: {reed: 0.6}", "did you mean red"),
                ("thresholds: {no action: 0.6}", "no events of the class"),
                ("thresholds: {red: 60}", "at most 1"),
                ("thresholds: {red: {end: 0.9}}", "an end of at most the start"),
                ("thresholds: {red: {gap: 2s}}", "thresholds must be"),
                ("thresholds: {red: {shortes: 1}}", "did you mean shortest"),
                ("insecure: 'no'", "true or false"),
                ("ca_file: absent.pem", "PEM file"),
            ]
        ),
    ],
)
def test_a_mistake_is_named_without_the_password(text, message, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    (file := tmp_path / "cameras.yaml").write_text(text)
    with pytest.raises(tsm.TSMError, match=message) as caught:
        read(file)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": []}, "nothing to watch"),
        ({"sources": [FIXTURE] * 1001}, "at most 1000"),
        ({"sources": [None]}, "a source must be"),
        ({"cameras": "absent.yaml"}, "cannot read absent.yaml"),
        ({"threshold": 2}, "threshold"),
        ({"clips": FIXTURE}, "there is no folder"),
        ({"clips": "clips", "clips_gb": 0}, "clips_gb"),
        ({"clips": "clips", "pre_roll": 61}, "pre_roll"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_runs(options, message):
    with pytest.raises(tsm.TSMError, match=message):
        colour_recognizer().watch(**{"sources": FIXTURE} | options)
    assert not our_threads()
