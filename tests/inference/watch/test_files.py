"""On a file, a watch is deterministic, and agrees with the scores of events."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from rich.console import Console

import tsm
from tests.inference.model_files import noise, write_model, write_timed_video
from tests.inference.watch.rig import colour_recognizer, kinds, our_threads, until, write_shades
from tests.video.numbered_videos import damage, textured, write_video
from tests.video.servers import serving
from tsm.checkpoints.thresholds import Rule
from tsm.cli import main
from tsm.data.plans import cut_views
from tsm.evaluation import subject
from tsm.evaluation.tracks import detect
from tsm.inference.events import Detector
from tsm.inference.series import live_series
from tsm.inference.watch.stepper import Stepper
from tsm.inference.watch.table import table


@pytest.fixture(scope="module", params=["causal", "past_first"])
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("watch") / "m.safetensors", shift=request.param)


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    path = write_video(tmp_path_factory.mktemp("watch") / "v.mp4", range(150), draw=textured)
    damage(path, path.stat().st_size // 2)
    return path


def events_of(lines, source):
    ends = (line for line in lines if line["type"] == "end" and line["source"] == str(source))
    return sorted((e["start"], e["label"], e["time"], e["confidence"]) for e in ends)


def assert_same(events, expected, classes):
    assert [event[:3] for event in events] == [
        (round(e.start, 3), classes[e.label], round(e.end, 3)) for e in expected
    ]
    assert [event[3] for event in events] == pytest.approx(
        [e.confidence for e in expected], abs=2e-3
    )


def with_lively_rules(recognizer, series):
    """Each threshold lies in a wide gap between probabilities, which rounding does not cross."""
    rules = []
    for column in series.T:
        middle = np.sort(column[~np.isnan(column)])[len(column) // 4 : -len(column) // 4]
        level = middle[np.diff(middle).argmax() :][:2].mean().item()
        rules.append(Rule(start=level, end=level, shortest=0.15, gap=0.15))
    recognizer._stored = replace(recognizer._stored, thresholds={"live": rules})


def test_files_side_by_side_have_the_events_of_evaluate(
    model, damaged, device, tmp_path, monkeypatch
):
    times = np.cumsum(np.random.default_rng(0).choice([0.1, 0.1, 0.2, 0.9], 30)) - 0.1
    videos = [damaged, write_timed_video(tmp_path / "uneven.mkv", noise(30), times - times[0])]
    (labels := tmp_path / "labels.csv").write_text(
        "path,label,start,end,split\n" + "".join(f"{video},a,1,2,test\n" for video in videos)
    )
    recognizer = tsm.load(model, device, precision="fp32")
    recognizer.clip_seconds, tracks, run_along = 0.8, [], subject.run_along
    recognizer._stored = replace(recognizer._stored, from_recordings=True)
    rows = [live_series(v, (0, np.inf), recognizer.stream()).probabilities for v in videos]
    with_lively_rules(recognizer, np.concatenate(rows))
    monkeypatch.setattr(
        subject, "run_along", lambda *given: tracks.extend(run_along(*given)) or tracks
    )
    tsm.evaluate(recognizer, labels, events=True, live=True, config={"data.workers": 0})

    lines = list(recognizer.watch(videos))
    found = detect(tracks, Detector.of(recognizer._info(), "live"))
    assert np.isnan(rows[0]).any() and len(found) == 2 and all(found)
    for track, expected in zip(tracks, found, strict=True):
        assert_same(events_of(lines, track.recording.path), expected, recognizer.classes)


@pytest.mark.parametrize("pads", [False, True])
def test_a_batch_gives_each_stream_what_it_has_alone(model, device, pads):
    """Streams join late, miss turns and start again, in batches of every size."""
    recognizer, rng = tsm.load(model, device), np.random.default_rng(0)
    stepper = Stepper(recognizer._engine(), recognizer._info())
    if pads:
        stepper._pads, stepper.most = True, 16
        stepper.warm_up(2)
    together, alone = ([recognizer.stream() for _ in range(5)] for _ in "ab")
    for turn, frames in enumerate(noise(45).reshape(9, 5, 30, 40, 3)):
        due = sorted(rng.choice(5, [1, 2, 5, 3][turn % 4], replace=False))
        clips = [cut_views(torch.from_numpy(frames[n : n + 1]), recognizer._steps)[0] for n in due]
        for n, row in zip(due, stepper([together[n] for n in due], clips), strict=True):
            answer = dict(alone[n].push(frames[n]))
            assert row == pytest.approx(
                [*map(answer.get, "abc")], abs=1e-4 if device == "cpu" else 1e-2
            )
        if turn == 5:
            together[due[0]].reset(), alone[due[0]].reset()


def test_the_command_prints_the_lines_of_the_call(model, damaged, capsys):
    assert main(["watch", str(model), "--device", "cpu", str(damaged)]) == 0
    out, err = capsys.readouterr()
    printed, lines = map(json.loads, out.splitlines()), tsm.load(model, "cpu").watch(damaged)
    assert [line | {"id": 0} for line in printed] == [line | {"id": 0} for line in lines]
    assert "start" in out and f"Steps of {damaged} lost to damage: 1 so far" in err


def test_the_command_takes_a_cameras_file_in_place_of_sources(model, damaged, tmp_path, capsys):
    (file := tmp_path / "cameras.yaml").write_text(f"cameras:\n  door: {damaged}")
    assert main(["watch", str(model), "--device", "cpu", "--cameras", str(file)]) == 0
    assert {json.loads(line)["source"] for line in capsys.readouterr().out.splitlines()} == {"door"}


def test_the_lines_of_version_1(tmp_path):
    video = write_shades(tmp_path / "v.mp4", ".r.")
    online, start, end, offline = colour_recognizer().watch(video)
    common = {"version": 1, "source": str(video)}
    event = common | {
        "id": start["id"],
        "label": "red",
        "confidence": pytest.approx(0.91, abs=0.01),
    }
    assert online == common | {"type": "online", "time": 0}
    assert start == event | {"type": "start", "time": 0.8}
    assert end == event | {"type": "end", "time": 1.8, "start": 0.8}
    assert offline == common | {"type": "offline", "time": 2.8, "reason": "the recording ended"}


def test_a_recording_on_a_server_is_read_once(tmp_path):
    write_shades(tmp_path / "v.ts", "r.b")
    with serving(tmp_path) as url:
        assert (
            kinds(colour_recognizer().watch(f"{url}/v.ts")) == "online start end start end offline"
        )


def test_a_broken_file_spares_the_others_and_then_is_an_error(tmp_path):
    (broken := tmp_path / "broken.mp4").write_text("no video")
    video, lines = write_shades(tmp_path / "v.mp4", "r"), []
    with pytest.raises(tsm.TSMError, match=r"broken\.mp4: not a video"):
        lines.extend(colour_recognizer().watch([broken, video]))
    assert len(events_of(lines, video)) == 1


def test_a_failing_model_ends_the_open_events_and_is_an_error(tmp_path):
    recognizer, lines = colour_recognizer(), []
    recognizer.model.register_forward_hook(lambda _, clips, out: out / (out.argmax() == 0))
    with pytest.raises(tsm.TSMError, match="not finite"):
        lines.extend(recognizer.watch(write_shades(tmp_path / "v.mp4", "rb")))
    assert kinds(lines) == "online start end"


def test_a_watch_that_is_dropped_leaves_no_thread(tmp_path):
    video = write_shades(tmp_path / "v.mp4", "r" * 8)
    watch = colour_recognizer().watch([video, video], clips=tmp_path / "clips")
    until(watch, "start")
    threads = [watch._loop.thread, *our_threads()]
    del watch
    assert not threads[0].is_alive() and list((tmp_path / "clips").glob("*.mp4"))
    for thread in threads:
        thread.join(60)
    assert not our_threads()


def test_the_table_shows_names_as_they_are(tmp_path):
    cameras = {"[red]door": write_shades(tmp_path / "v.mp4", "r")}
    list(watch := colour_recognizer().watch(cameras={"cameras": cameras}))
    with (console := Console(width=100)).capture() as screen:
        console.print(table(watch))
    assert " ".join(screen.get().split()[7:]) == "[red]door offline 5 0 0 the recording ended"


def test_a_stream_goes_on_past_damage(damaged, capsys):
    steps = list(colour_recognizer().stream().follow(damaged))
    assert steps[-1][0] == pytest.approx(5.8) and 0 < steps[-1][1] == 30 - len(steps)
    assert capsys.readouterr().err.count("passing over damage") == 1
