"""Cameras that come and go."""

import io
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import pytest

from tests.inference.model_files import write_model
from tests.inference.watch.rig import (
    PATIENCE,
    Publisher,
    Receiver,
    colour_recognizer,
    kinds,
    our_threads,
    scripted,
    until,
    wait_for,
    watching,
    with_short_pauses,
    without_drops,
    write_shades,
)
from tests.video import servers
from tests.video.numbered_videos import remux, textured, write_video
from tests.video.servers import HOST, PASSWORD, USER, RTSPServer, in_thread
from tsm.checkpoints.thresholds import Rule
from tsm.cli import main
from tsm.errors import VideoError
from tsm.inference.events import Detector
from tsm.inference.watch import source, webhook
from tsm.inference.watch.cameras import Camera
from tsm.inference.watch.lookout import Lookout
from tsm.inference.watch.source import Source, Step
from tsm.inference.watch.tally import Tally
from tsm.video import connection, intake, live


@pytest.fixture(autouse=True)
def short_pauses_and_no_thread_left(monkeypatch):
    with_short_pauses(monkeypatch)
    yield
    wait_for(lambda: not our_threads())


@pytest.fixture
def shades(tmp_path):
    return lambda *given: write_shades(tmp_path / "v.ts", *given).read_bytes()


def test_a_server_and_a_receiver_are_killed_and_come_back(device, tmp_path, monkeypatch, capfd):
    without_drops(monkeypatch)
    secret = "p@ss#word&1"
    monkeypatch.setattr(servers, "PASSWORD", secret)
    monkeypatch.setenv("DOOR", secret)
    monkeypatch.setattr(webhook, "MAX_PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(webhook, "RETRIES", 10_000)
    with ExitStack() as lasting, ExitStack() as first:
        receiver = lasting.enter_context(Receiver().start())
        server = first.enter_context(RTSPServer(tmp_path, ["tcp"]))
        camera = first.enter_context(Publisher(server.port, "door"))
        watch = colour_recognizer(device).watch(
            cameras={"cameras": {"door": f"rtsp://{USER}:${{DOOR}}@{HOST}:{server.port}/door"}},
            webhook=f"{receiver.url}/{PASSWORD}",
            clips=tmp_path / "clips",
        )
        lasting.callback(watch.close)
        lines = until(watch, "online")
        camera.shade = "r"
        lines += until(watch, "start")
        wait_for(lambda: len(receiver.lines) == 2)
        receiver.kill()
        server.__exit__()
        lines += until(watch, "offline")
        first.pop_all()
        camera.__exit__()

        lasting.enter_context(RTSPServer(tmp_path, ["tcp"], port=server.port))
        lasting.enter_context(Publisher(server.port, "door", "b"))
        lines += until(watch, "start")
        assert len(receiver.lines) == 2
        receiver.start()
        watch.close()
        lines += watch
    assert kinds(lines) == "online start end offline online start end"
    assert receiver.lines == lines and not watch.undelivered and not our_threads()
    assert lines[1]["id"] == lines[2]["id"] != lines[5]["id"] == lines[6]["id"]
    assert all(abs(line["time"] - time.time()) < 10 * PATIENCE for line in lines)
    for end, channel in (lines[2], 0), (lines[6], 2):
        with av.open(end["clip"]) as clip:
            assert [*clip.decode()][-1].to_ndarray(format="rgb24")[0, 0].argmax() == channel
    assert not re.search(f"word|{PASSWORD}", json.dumps(lines) + "".join(capfd.readouterr()))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_the_open_events(number, status, tmp_path, monkeypatch, capfd):
    class Output(io.StringIO):
        def flush(self):
            lines[:] = map(json.loads, self.getvalue().splitlines())
            if {"start", "offline"} <= {line["type"] for line in lines} and not sent:
                sent.append(os.kill(os.getpid(), number))

    lines, sent, model = [], [], write_model(tmp_path / "m.safetensors", shift="causal")
    monkeypatch.setattr(sys, "stdout", Output())
    with RTSPServer(tmp_path, ["tcp"]) as server, Receiver().start() as receiver:
        right, wrong = (f"rtsp://{USER}:{PASSWORD}@{HOST}:{server.port}/{x}" for x in ("a", "b"))
        with Publisher(server.port, "a"):
            options = "--device", "cpu", "--webhook", receiver.url
            assert main(["watch", str(model), right, wrong, *options]) == status
    starts, ends = ([line["id"] for line in lines if line["type"] == k] for k in ("start", "end"))
    assert starts == ends and receiver.lines == lines
    (offline,) = (line for line in lines if line["type"] == "offline")
    assert offline["source"] == f"rtsp://***@{HOST}:{server.port}/b" and "404" in offline["reason"]
    assert PASSWORD not in json.dumps(lines) + capfd.readouterr().err


@contextmanager
def freezing(port, frozen):
    """A port that passes RTSP on, but once `frozen` is set has only reports in place of video."""

    def upstream(client, server):
        with suppress(OSError):
            while data := client.recv(65536):
                server.sendall(data)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def downstream(client):
        with suppress(OSError), client, socket.create_connection((HOST, port)) as server:
            in_thread(upstream, client, server)
            with server.makefile("rb") as replies:
                while first := replies.read(1):
                    if first != b"$":
                        client.sendall(first + replies.readline())
                        continue
                    head = replies.read(3)
                    packet = first + head + replies.read(int.from_bytes(head[1:]))
                    client.sendall(b"$\1\0\x08\x80\xc9\0\1\0\0\0\1" if frozen.is_set() else packet)

    def serve():
        with suppress(OSError):
            while True:
                in_thread(downstream, entrance.accept()[0])

    with socket.create_server((HOST, 0)) as entrance:
        in_thread(serve)
        yield entrance.getsockname()[1]


def test_a_camera_that_sends_only_reports_is_offline_and_holds_up_no_other(tmp_path, monkeypatch):
    frozen, attempts, connect = threading.Event(), [], live.connect
    monkeypatch.setattr(live, "connect", lambda *given: attempts.append(0) or connect(*given))
    with ExitStack() as stack:
        server = stack.enter_context(RTSPServer(tmp_path, ["tcp"]))
        camera = stack.enter_context(Publisher(server.port, "door"))
        ports = {"stuck": stack.enter_context(freezing(server.port, frozen)), "well": server.port}
        cameras = {n: f"rtsp://{USER}:{PASSWORD}@{HOST}:{port}/door" for n, port in ports.items()}
        watch = stack.enter_context(colour_recognizer().watch(cameras={"cameras": cameras}))
        wait_for(lambda: [each["state"] for each in watch.status()] == ["online"] * 2)
        frozen.set()
        camera.shade = "r"
        assert "offline" not in kinds(until(watch, "start", "well"))
        monkeypatch.setattr(connection, "TIMEOUT_SECONDS", 0.2)
        assert "nothing came" in until(watch, "offline", "stuck")[-1]["reason"]
        wait_for(lambda: len(attempts) > 4)
        wait_for(lambda: sum(thread.name == "tsm-read" for thread in our_threads()) <= 2)
        monkeypatch.setattr(connection, "TIMEOUT_SECONDS", 10)
        frozen.clear()
        until(watch, "start", "stuck")


def test_sound_alone_is_a_stall(monkeypatch):
    class Camera:
        duration, format = None, av.ContainerFormat("rtsp")
        streams = type("Streams", (), {"video": ["picture"]})

        def demux(self):
            while True:
                yield type("Packet", (), {"stream": "sound"})

    monkeypatch.setattr(live, "TIMEOUT_SECONDS", 0.01)
    with pytest.raises(TimeoutError):
        next(live._video_packets(Camera()))


def test_a_change_of_size_is_a_new_connection(shades, monkeypatch):
    without_drops(monkeypatch)
    with watching(
        colour_recognizer(), shades("rr") + shades("rr", 96), shades("b" * 8, 96)
    ) as watch:
        lines = until(watch, "offline") + until(watch, "start")
    assert kinds(lines) == "online start end offline online start"
    assert lines[3]["reason"] == "the picture changed its size to 96x48"
    assert lines[2]["time"] - lines[2]["start"] == pytest.approx(1.8, abs=2e-3)


def cut_short(tmp_path, is_hit):
    def edit(packets):
        for number, packet in enumerate(packets):
            if is_hit(number):
                (short := av.Packet(bytes(packet)[: packet.size // 3])).time_base = packet.time_base
                short.pts, short.dts, packet = packet.pts, packet.dts, short
            yield packet

    whole = write_video(tmp_path / "whole.ts", range(100), draw=textured, options={"bf": "0"})
    return remux(whole, tmp_path / "cut.ts", edit).read_bytes()


def test_damage_is_a_gap_until_the_next_key_frame(tmp_path, monkeypatch, capsys):
    without_drops(monkeypatch)
    with watching(colour_recognizer(), cut_short(tmp_path, lambda n: n == 37), b"") as watch:
        until(watch, "offline")
        (status,) = watch.status()
    assert (status["steps"], status["damaged"]) == (20, 2)  # frames 40 and 45, before the key at 48
    assert "lost to damage: 2 so far" in capsys.readouterr().err


def test_nothing_but_damage_is_a_new_connection(tmp_path, monkeypatch):
    without_drops(monkeypatch)
    monkeypatch.setattr(intake, "MAX_BLIND_SECONDS", 0)
    with watching(colour_recognizer(), cut_short(tmp_path, lambda n: True), b"") as watch:
        assert "no whole picture" in until(watch, "offline")[-1]["reason"]


def test_a_slow_model_drops_steps_and_says_so(shades, monkeypatch, capsys):
    without_drops(monkeypatch)
    monkeypatch.setattr(source, "MAX_WAITING", 4)
    recognizer, put, ended = colour_recognizer(), Source._put, threading.Event()
    monkeypatch.setattr(
        Source, "_put", lambda s, item: put(s, item) or isinstance(item, Step) or ended.set()
    )
    recognizer.model.register_forward_hook(lambda *_: ended.wait(PATIENCE) and None)
    with watching(recognizer, shades("." * 7 + "r"), b"") as watch:
        lines, (status,) = until(watch, "offline"), watch.status()
    assert status["steps"] <= 5 and status["steps"] + status["dropped"] == 40
    assert lines[2]["type"] == "end" and lines[2]["time"] - lines[2]["start"] < 1
    assert f"dropped to keep up: {status['dropped']} so far" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("busy", "taken"), [(0.5, range(12)), (2.5, [0, 3, 6, 9, 11]), (99, [0, 11])]
)
def test_of_a_burst_only_a_slow_model_loses_steps(busy, taken, monkeypatch):
    camera = type("Camera", (), {"source": "tcp://camera"})
    waiting, now, numbers = Source(camera, 1, False, None, None), [0], []
    monkeypatch.setattr(source, "monotonic", lambda: now[0])
    waiting.waiting += (Step(second, second, 0, None, True, None) for second in range(12))
    while waiting.waiting:
        numbers.append(waiting.take().number)
        now[0] += busy
    assert numbers == list(taken)


def test_a_slow_decoder_skips_to_a_key_frame_and_counts_the_steps(shades, monkeypatch):
    def late_for_a_while(self):
        packet, self.arrival = (
            take(self),
            time.monotonic() - 1e10 * (next(numbers) in range(26, 50)),
        )
        return packet

    without_drops(monkeypatch)
    take, numbers = intake.Intake._next, iter(range(1000))
    monkeypatch.setattr(intake.Intake, "_next", late_for_a_while)
    with watching(colour_recognizer(), shades("rrrr"), b"") as watch:
        until(watch, "offline")
        (status,) = watch.status()
    assert (status["steps"], status["dropped"], status["damaged"]) == (13, 7, 0)


@pytest.mark.parametrize("is_exclusive", [False, True])
@pytest.mark.parametrize(
    ("seen", "events"),
    [
        ("rrr", [("red", 0, 4.2)]),
        ("rr.", [("red", 0, 2.2)]),
        ("..r", [("red", 4, 4.2)]),
        ("rrb", [("red", 0, 2.2), ("../blue", 4, 4.2)]),
    ],
)
def test_dropped_steps_neither_split_an_event_nor_stretch_it(seen, events, is_exclusive):
    recognizer, rows = colour_recognizer(), {"r": [7, 2, 1], ".": [1, 8, 1], "b": [1, 2, 7]}
    rule = Rule(start=0, end=0) if is_exclusive else Rule(start=0.5, end=0.4)
    labels = [0, 2] if "." in seen else [0, 1, 2]  # the second is runner-up to red and to blue
    detector = Detector(dict.fromkeys(labels, rule), is_exclusive)
    camera = Camera("door", "", recognizer._steps, detector, None, False)
    lookout, reports = Lookout(camera, recognizer.stream(), None, Tally("")), []
    for number, shade in zip([1, 11, 21], seen, strict=True):
        reports += lookout.see(
            Step(number, number / 5, 0, None, False, None), np.divide(rows[shade], 10)
        )
    ends = [line for line, _ in reports + lookout.finish() if line["type"] == "end"]
    assert [(line["label"], line["start"], line["time"]) for line in ends] == events


def test_the_pauses_double_up_to_a_limit_and_an_outage_is_told_once(monkeypatch):
    def refuse(*_, **__):
        raise VideoError("rtsp://camera/secret-path: Connection refused")

    monkeypatch.undo()
    monkeypatch.setattr(source, "read_source", refuse)
    pauses, stop = [], threading.Event()
    stop.wait = lambda seconds: pauses.append(seconds) or len(pauses) == 9
    camera = type(
        "Camera", (), {"source": "rtsp://camera/secret-path", "ca_file": 0, "insecure": 0}
    )
    (failing := Source(camera, 1, False, threading.Event(), stop))._run()
    shares = np.divide(pauses, [0.5, 1, 2, 4, 8, 16, 30, 30, 30])
    assert 0.5 <= shares.min() < shares.max() <= 1
    assert list(failing.waiting) == [("Connection refused", False)]


@pytest.mark.skipif(sys.platform != "linux", reason="counts in /proc")
def test_reconnections_leave_no_thread_and_no_open_file(shades, tmp_path, monkeypatch):
    without_drops(monkeypatch)
    files = {*Path("/proc/self/fd").iterdir()}
    with watching(colour_recognizer(), *[shades("r")] * 12, b"", clips=tmp_path / "clips") as watch:
        lines = [line for _ in range(12) for line in until(watch, "offline")]
        assert len(our_threads()) == 3
    assert kinds(lines) == " ".join(["online start end offline"] * 12)
    assert not our_threads()
    wait_for(lambda: len([*Path("/proc/self/fd").iterdir()]) <= len(files))


def test_a_sender_of_text_is_offline():
    with scripted(b"hello", b"") as url:
        watch = colour_recognizer().watch(url)
        assert "Invalid data" in until(watch, "offline")[0]["reason"]
        watch.stop()
    watch.close()
