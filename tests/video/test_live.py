import errno
import io
import itertools
import json
import threading
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

import tsm
from tests.inference.model_files import noise, write_model, write_timed_video
from tests.video.servers import sending, serving
from tsm.cli import main
from tsm.data import open_video
from tsm.errors import VideoError
from tsm.video import connection
from tsm.video import live as sources
from tsm.video.pace import Pace

RECORDING = Path(__file__).parents[1] / "fixtures/videos/h264.ts"


def read(source, interval=1e-3, **options):
    return sources.read_source(source, Pace(interval).admits, **options)


def test_a_file_is_sampled_at_the_pace_and_nothing_is_dropped(tmp_path, capsys):
    frames, model = noise(22), write_model(tmp_path / "model.safetensors", shift="causal")
    video = write_timed_video(tmp_path / "video.mkv", frames, np.arange(22) / 10)
    assert main(["stream", str(model), str(video), "--top_k", "1", "--device", "cpu"]) == 0
    out, err = capsys.readouterr()
    assert err == "Mode causal, a frame every 0.5 s\n"
    stream = tsm.load(model, "cpu").stream(top_k=1)
    assert [json.loads(line) for line in out.splitlines()] == [
        {"time": n / 10, "dropped": 0, "predictions": [{"label": label, "probability": p}]}
        for n in range(0, 22, 5)
        for label, p in stream.push(frames[n])
    ]


def test_a_url_gives_the_frames_and_goes_on_when_its_clock_starts_again(monkeypatch):
    monkeypatch.setattr(sources, "MAX_WAIT_SECONDS", 1e9)
    monkeypatch.setattr(sources, "MAX_WAITING", 1000)
    with sending(2 * RECORDING.read_bytes()) as url, open_video(RECORDING) as video:
        frames = list(read(url))
        assert np.array_equal([frame.pixels for frame in frames[:5]], video.read(range(5)))
        times = [*video.times, *(video.duration + video.times)]
    assert [frame.time for frame in frames] == pytest.approx(times)


def test_a_recording_that_is_cut_short_ends_in_an_error():
    whole = RECORDING.with_name("vp9.webm").read_bytes()
    with sending(whole) as url:
        assert len(list(read(url))) == 60
    for cut in whole[: len(whole) // 2], RECORDING.with_name("broken_cut_midway.mp4").read_bytes():
        with sending(cut) as url:
            frames = read(url)
            assert next(frames).time == 0
            with pytest.raises(VideoError, match=rf"{url}: .* cut short, at \d\.\d s of 5\.0"):
                list(frames)


def test_sound_that_outlasts_the_picture_is_no_cut(monkeypatch):
    monkeypatch.setattr(sources, "MAX_MISSING_SECONDS", 0.1)
    with av.open(RECORDING.with_name("audio_first.mp4")) as container:
        assert container.duration == 2.5 * av.time_base
        assert [seconds for seconds, _ in sources._timed(container)][-1] == pytest.approx(59 / 30)


def test_stamps_out_of_order_do_not_speed_the_clock_up():
    path = RECORDING.with_name("xvid_packed.avi")
    with av.open(path) as container, open_video(path) as video:
        times = [seconds for seconds, _ in sources._timed(container)]
        assert times == sorted(times) and times[-1] == pytest.approx(video.times[-1], abs=0.1)


def test_a_stream_without_stamps_is_timed_by_its_arrival(monkeypatch):
    picture = io.BytesIO()
    Image.fromarray(noise(1)[0]).save(picture, "JPEG")
    header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % picture.tell()
    clock = SimpleNamespace(perf_counter=itertools.count(70, 0.2).__next__, monotonic=lambda: 0)
    monkeypatch.setattr(sources, "time", clock)
    with sending(4 * (header + picture.getvalue() + b"\r\n")) as url:
        times = [frame.time for frame in read(url, 0.1)]
    assert times == pytest.approx([0, 0.2, 0.4, 0.6])


@pytest.mark.parametrize(
    ("count", "step", "taken"),
    [
        (12, 0.5, list(range(12))),
        (12, 2.5, [0, 3, 6, 9, 11]),
        (12, 100, [0, 11]),
        (100, 100, [0, 99]),
    ],
)
def test_of_a_burst_only_a_slow_taker_loses_frames(monkeypatch, count, step, taken):
    busy, sent, now, numbers = threading.Event(), threading.Event(), [0], []

    def camera():
        for second in range(count):
            yield sources.Frame(second, second, None)
            busy.wait()
        sent.set()
        raise VideoError("unplugged")

    monkeypatch.setattr(sources, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with pytest.raises(VideoError, match="unplugged"):
        for frame in sources.freshest(camera()):
            busy.set()
            sent.wait()
            numbers.append(frame.number)
            now[0] += step
    assert numbers == taken


def test_a_recording_keeps_a_long_gap(tmp_path):
    path = write_timed_video(tmp_path / "gap.mkv", noise(3), [0, 0.1, 90])
    with sending(path.read_bytes()) as url:
        times = [frame.time for frame in read(url, 0.01)]
    assert times == pytest.approx([0, 0.1, 90])


def test_a_silent_sender_and_one_of_text_are_errors(monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT_SECONDS", 0.2)
    with sending(b"", hang=True) as url, pytest.raises(VideoError, match="nothing came"):
        next(read(url))
    with sending(b"hello") as url, pytest.raises(VideoError, match="Invalid data"):
        next(read(url))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.mp4", "no such file"),
        ("/dev/video9999", "video9999: "),
        ("file:///absent.mp4", "must start with http"),
    ],
)
def test_a_wrong_source_is_named(source, message):
    with pytest.raises(VideoError, match=message):
        next(read(source))


def test_a_camera_that_has_no_frame_yet_is_read_again(monkeypatch):
    class Camera:
        def __init__(self, *readings):
            self.readings = iter(readings)

        def demux(self):
            for reading in self.readings:
                if reading is None:
                    raise av.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")
                yield reading

    monkeypatch.setattr(sources, "TIMEOUT_SECONDS", 2.5 * sources.POLL_SECONDS)
    assert list(sources._packets(Camera(None, None, 1, None, None, 2))) == [1, 2]
    with pytest.raises(TimeoutError):
        list(sources._packets(Camera(None, None, None, 1)))


def test_a_closed_motion_jpeg_stream_has_ended():
    picture = io.BytesIO()
    Image.fromarray(noise(1)[0]).save(picture, "JPEG")
    reply = b"HTTP/1.1 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=f\r\n\r\n"
    header = b"--f\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % picture.tell()
    with sending(reply + 4 * (header + picture.getvalue() + b"\r\n"), scheme="http") as url:
        frames = read(url)
        assert next(frames).time == 0
        with pytest.raises(VideoError, match=f"^{url}: {sources.ENDED}$"):
            list(frames)


def test_an_mp4_whose_index_is_out_of_reach_needs_faststart(tmp_path):
    with av.open(tmp_path / "late.mp4", "w") as container:
        stream = container.add_stream("mjpeg", 25, width=256, height=256, pix_fmt="yuvj420p")
        for pixels in np.random.default_rng(0).integers(0, 256, (40, 256, 256, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
    with serving(tmp_path) as url, pytest.raises(VideoError, match="faststart"):
        list(read(f"{url}/late.mp4"))


def test_the_end_of_a_stream_of_unknown_length_is_said_but_not_that_of_a_file(caplog):
    with serving(RECORDING.parent) as url:
        assert list(read(f"{url}/{RECORDING.name}")) and not caplog.text
    with sending(RECORDING.read_bytes()) as url:
        assert list(read(url)) and "closed the stream" in caplog.text
