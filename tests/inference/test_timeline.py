import csv
import json
import os
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch

import tsm
from tests.inference.model_files import noise, write_model, write_timed_video
from tests.toys import ColourModel, colour_frames
from tsm.cli import main
from tsm.data import loader, open_video
from tsm.inference.engine import Engine
from tsm.inference.timeline import Segment, Timeline
from tsm.inference.timeline_files import write_timeline
from tsm.models.activations import class_activations
from tsm.video import pyav_video

FIXTURES = Path(__file__).parents[1] / "fixtures"
SEGMENTS = [Segment(0, 1.5, "wave, then bow", 0.91234), Segment(3599.9996, 3725.25, "café", 0.5)]


@pytest.fixture
def colours():
    recognizer = tsm.load(FIXTURES / "run_v1", "cpu", model=ColourModel())
    recognizer.clip_seconds = 0.5
    return recognizer


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Red for 2 s at 50 frames a second, one green frame for 5 s, blue for 3 s at 10."""
    names = ["red"] * 100 + ["green"] + ["blue"] * 30
    times = [*np.arange(100) / 50, 2, *(7 + np.arange(30) / 10)]
    frames = [colour_frames(name)[0].numpy() for name in names]
    return write_timed_video(tmp_path_factory.mktemp("timeline") / "colours.mkv", frames, times)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.safetensors")


def test_times_follow_a_variable_frame_rate(colours, video):
    segments = colours.timeline(video)
    assert [segment[:3] for segment in segments] == [
        (0, pytest.approx(2), "red"),
        (pytest.approx(2), pytest.approx(7), "green"),
        (pytest.approx(7), pytest.approx(10), "blue"),
    ]
    for segment in segments:  # the windows at its ends see some of another colour
        ((_, steady),) = colours.predict(colour_frames(segment.label), top_k=1)
        assert 0.9 * steady < segment.confidence < steady


def test_scores_are_the_probabilities_behind_the_segments(colours, video):
    times, probabilities = colours.scores(video)
    assert times == pytest.approx(np.arange(0.125, 10, 0.25)) and probabilities.shape == (40, 3)
    assert probabilities.sum(1) == pytest.approx(1)
    for start, end, label, confidence in colours.timeline(video):
        within = probabilities[(start < times) & (times < end), colours.classes.index(label)]
        assert within.mean() == pytest.approx(confidence)


def test_threads_share_a_recording_without_changing_a_frame(colours, video, monkeypatch):
    expected = colours.scores(video)[1]
    monkeypatch.setattr(loader, "STRETCH_FRAMES", 1)
    monkeypatch.setattr(loader, "threads_for", lambda share, workers: 5)
    assert np.array_equal(colours.scores(video)[1], expected)


def test_damage_is_a_named_gap_and_the_rest_is_reported(model, tmp_path, caplog, capsys):
    whole, damaged = tmp_path / "whole.mp4", tmp_path / "damaged.mp4"
    with av.open(whole, "w") as container:
        stream = container.add_stream("h264", 10, {"g": "20", "sc_threshold": "0"})
        stream.codec_context.height, stream.codec_context.width = 48, 64
        for pixels in noise(160, 48, 64):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    with av.open(whole) as container:
        at = [packet.pos for packet in container.demux() if packet.is_keyframe][4]
    content = whole.read_bytes()
    damaged.write_bytes(content[:at] + b"\xff" * 400 + content[at + 400 :])

    recognizer = tsm.load(model, "cpu")
    (times, found), (_, expected) = recognizer.scores(damaged), recognizer.scores(whole)
    assert np.isnan(found).any(1).tolist() == ((times > 8) & (times < 10)).tolist()
    far = abs(times - 9) > 3
    assert np.array_equal(found[far], expected[far])
    assert "damaged.mp4 is damaged from 8.0 to 10.0 s" in caplog.text
    assert recognizer.features(damaged)["start"].tolist() == [0, 2, 4, 6, 10, 12, 14]

    copy = tmp_path / "copy.mp4"
    assert main(["timeline", str(model), str(damaged), "--json", "--out", str(copy)]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["gaps"] == [{"start": 8, "end": 10}]
    kept = [p for _, p in open_video(damaged).pictures([*range(160)], 8, skip_damage=True)]
    assert len(open_video(copy)) == sum(picture is not None for picture in kept) > 130
    assert sum(s["end"] - s["start"] for s in printed["segments"]) == pytest.approx(14)


def test_a_repeated_timestamp_spoils_no_other(model, tmp_path):
    times = [0, 100, 100, 300, 2000, 6000]
    source, path = write_timed_video(tmp_path / "a.mkv", noise(6), range(6)), tmp_path / "b.mkv"
    with av.open(source) as old, av.open(path, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for time, packet in zip(times, old.demux(), strict=False):
            packet.stream, packet.pts, packet.dts = stream, time, time
            new.mux(packet)
    copy = tmp_path / "copy.mp4"
    assert main(["timeline", str(model), str(path), "--out", str(copy), "--device", "cpu"]) == 0
    for video in path, copy:
        assert 1000 * open_video(video).times == pytest.approx(times, abs=0.1)


def test_a_closed_pipe_costs_no_file(model, video, tmp_path, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    out = tmp_path / "out.json"
    with os.fdopen(writing, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["timeline", str(model), str(video), "--out", str(out)]) == 141
    assert json.loads(out.read_text())["segments"]


def test_frames_without_times_are_refused(colours):
    with pytest.raises(tsm.TSMError, match="a file's path here, not ndarray"):
        colours.timeline(noise(4))


def test_no_packet_is_decoded_twice(colours, monkeypatch):
    numbers, decode = [], pyav_video.decode

    def counted(stream, packet, number=None):
        numbers.extend([] if packet is None else [number])
        return decode(stream, packet, number)

    monkeypatch.setattr(pyav_video, "decode", counted)
    colours.timeline(FIXTURES / "videos/h264_long_gop.mp4")
    assert 50 < len(numbers) == len(set(numbers))


def test_doubt_and_a_background_class_leave_gaps(colours, video):
    red, green, _ = colours.timeline(video, threshold=0.6)
    assert red.end <= 2 < green.start
    assert colours.timeline(video, threshold=1) == []
    colours.classes[1] = "no action"
    assert [segment.label for segment in colours.timeline(video)] == ["red", "blue"]


@pytest.mark.parametrize("count", [1, 3, 17])
def test_a_video_within_one_clip_gets_the_prediction(model, count, device, tmp_path):
    video = write_timed_video(tmp_path / "short.mkv", noise(count), np.arange(count) / 10)
    recognizer = tsm.load(model, device)
    (segment,), ((label, probability),) = recognizer.timeline(video), recognizer.predict(video, 1)
    assert segment == (0, pytest.approx(count / 10), label, pytest.approx(probability, abs=1e-5))


@pytest.mark.parametrize("suffix", [".json", ".csv", ".srt", ".vtt"])
def test_files_are_as_in_version_1(suffix, tmp_path):
    write_timeline(tmp_path / f"timeline{suffix}", "day.mp4", Timeline(SEGMENTS), 4000)
    stored = FIXTURES / f"timeline_v1/timeline{suffix}"
    assert (tmp_path / stored.name).read_text("utf-8") == stored.read_text("utf-8")


def test_class_names_stay_text(tmp_path):
    name = "=1+1 <b>&{\\an8}\n\n--> $\\nonsense$"
    for suffix in ".json", ".csv", ".srt", ".vtt", ".svg":
        write_timeline(
            tmp_path / f"t{suffix}", "$\\x$\udce9.mp4", Timeline([Segment(0, 1, name, 0.5)]), 1
        )
    assert json.loads((tmp_path / "t.json").read_text())["segments"][0]["label"] == name
    with (tmp_path / "t.csv").open(newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == [f"'{name}"]
    for subtitles in "t.srt", "t.vtt":
        text = (tmp_path / subtitles).read_text("utf-8")
        assert "<b>" not in text and text.count("-->") == 1 and text.endswith("$ 50%\n\n")
    assert "{\\an8}" not in (tmp_path / "t.srt").read_text("utf-8")


@pytest.mark.parametrize("classes", [0, 400])
def test_the_plot_keeps_a_readable_size(classes, tmp_path):
    segments = [Segment(n, n + 1, f"class {n}", 0.5) for n in range(classes)]
    write_timeline(tmp_path / "1.png", "day.mp4", segments, 400)
    with open_video(tmp_path) as plot:
        assert plot.read([0]).shape[1] < 1200


def test_the_heat_map_is_the_class_activation_map(model):
    network, clip = tsm.load(model, "cpu").model, torch.randn(1, 4, 3, 64, 64)
    features = network.backbone.forward_features(clip[0])
    expected = torch.einsum("tchw,c->thw", features, network.classifier.weight[1]).relu()
    torch.testing.assert_close(class_activations(network, clip, {1})[1], expected / expected.max())


def test_the_copy_keeps_each_frame_its_time_and_its_colour(model, tmp_path, capsys):
    times = [0, 0.02, 0.04, 1.5, 1.6, 4.3, 4.4]
    frames = np.full((len(times), 91, 161, 3), (200, 40, 40), np.uint8)
    video, copy = write_timed_video(tmp_path / "odd.mkv", frames, times), tmp_path / "copy.mp4"
    arguments = ["timeline", str(model), str(video), "--json", "--out", str(copy)]
    assert main([*arguments, "--out", str(tmp_path / "t.json")]) == 0
    assert (out := capsys.readouterr().out) == (tmp_path / "t.json").read_text()
    assert json.loads(out)["segments"][-1]["end"] == 4.5
    with open_video(copy) as reader:
        assert reader.times == pytest.approx(times, abs=1e-4)
        pixels = reader.read(range(len(times))).int()
    assert (pixels[:, -5, -5] - torch.tensor([200, 40, 40])).abs().max() < 8
    assert (pixels[:, :20, :40, 1].amax(dim=(1, 2)) > 150).all()  # the white caption
    assert main(arguments) == 1
    assert "copy.mp4 exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--threshold 50", "threshold must be from 0 to 1"),
        ("--clip_seconds 0", "clip_seconds must be positive"),
        ("--clip_seconds 1e-9", "too short"),
        ("--out x.txt", "must end in .json or .csv"),
    ],
)
def test_mistakes_are_named(model, video, flags, message, capsys):
    assert main(["timeline", str(model), str(video), *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("job", ["timeline", "stream"])
def test_without_a_shift_the_backbone_sees_each_frame_once(tmp_path, monkeypatch, device, job):
    path = write_model(tmp_path / "m.safetensors", shift="none", heads=("context",))
    recognizer, frames, seen = tsm.load(path, device, precision="fp32"), noise(12), []
    video = write_timed_video(tmp_path / "a.mkv", frames, np.arange(12) / 10)
    recognizer.clip_seconds, through = 0.4, Engine._through

    def counted(engine, backbone, head, frames):
        seen.append(len(frames))
        return through(engine, backbone, head, frames)

    def outputs():
        if job == "timeline":
            return recognizer.scores(video)[1]
        stream = recognizer.stream()
        return np.stack([stream.push(frame) and stream.logits for frame in frames])

    monkeypatch.setattr(Engine, "_through", counted)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        once = outputs()
        assert sum(seen) == 12 or (device == "cuda" and 0 < sum(seen) <= 12)  # a graph runs unseen
        recognizer._engine().encodes_frames = False
        np.testing.assert_allclose(once, outputs(), atol=1e-5)
    assert once.std(0).min() > 1e-4
