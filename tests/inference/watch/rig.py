"""A model that sees colours, cameras that show them, and a receiver, all on localhost."""

import json
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import av
import numpy as np
import torch

from tests.toys import COLOURS, ColourModel
from tests.video.numbered_videos import write_video
from tests.video.servers import HOST, in_thread
from tsm.checkpoints.model_file import ModelInfo
from tsm.checkpoints.thresholds import Rule
from tsm.data.preprocessing import Preprocessing
from tsm.inference.recognizer import Recognizer
from tsm.inference.watch import source
from tsm.video import intake

PATIENCE = 60
SHADES = {"r": COLOURS["red"], "b": COLOURS["blue"], ".": COLOURS["green"]}


def colour_recognizer(device="cpu"):
    """Red and blue are events, and green is none. It takes every fifth frame of 25 a second."""
    model = ColourModel().eval()
    model.linear.load_state_dict({"weight": 4 * torch.eye(3), "bias": torch.zeros(3)})
    info = ModelInfo(
        architecture=None,
        classes=["red", "no action", "../blue"],
        preprocessing=Preprocessing(
            num_segments=1, size=4, crop_scale=1, mean=[0] * 3, std=[1] * 3
        ),
        clip_seconds=0.2,
        thresholds={"live": [Rule(start=0.5, end=0.4)] * 3},
    )
    return Recognizer(model.to(device), info, "fp32")


def painted(shade, width=64):
    return np.full((48, width, 3), SHADES[shade], np.uint8)


def write_shades(path, seconds, width=64, **options):
    """A letter of `SHADES` for each second."""
    frames = range(25 * len(seconds))
    return write_video(path, frames, draw=lambda n: painted(seconds[n // 25], width), **options)


def without_drops(monkeypatch):
    """So that a busy machine changes nothing."""
    monkeypatch.setattr(source, "MAX_WAIT_SECONDS", 1e9)
    monkeypatch.setattr(source, "MAX_WAITING", 10_000)
    monkeypatch.setattr(intake, "MAX_LATE_SECONDS", 1e9)


def with_short_pauses(monkeypatch):
    monkeypatch.setattr(source, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(source, "MAX_PAUSE_SECONDS", 0.05)


def wait_for(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)


def until(watch, kind, name=None):
    """The lines up to and with the next of a kind."""
    lines = []
    while not (lines and lines[-1]["type"] == kind and name in (None, lines[-1]["source"])):
        wait_for(lambda: not watch._loop.lines.empty())
        lines.append(next(watch))
    return lines


def kinds(lines):
    return " ".join(line["type"] for line in lines)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tsm-")]


@contextmanager
def scripted(*contents):
    """The URL of a camera that sends each content to one connection, and leaves the last open."""
    done = threading.Event()

    def serve():
        with suppress(OSError):
            for number, content in enumerate(contents, 1):
                with server.accept()[0] as connection, suppress(ConnectionError):
                    connection.sendall(content)
                    done.wait(None if number == len(contents) else 0)

    with socket.create_server((HOST, 0)) as server:
        in_thread(serve)
        try:
            yield f"tcp://{HOST}:{server.getsockname()[1]}"
        finally:
            done.set()


@contextmanager
def watching(recognizer, *contents, **options):
    """A watch on a scripted camera, which hangs up first, as closing would wait for its silence."""
    with ExitStack() as camera:
        url = camera.enter_context(scripted(*contents))
        with recognizer.watch(url, **options) as watch:
            try:
                yield watch
            finally:
                watch.stop()
                wait_for(watch._loop._stop.is_set)
                camera.close()


class Publisher:
    """Sends its `shade` to an RTSP server, four times as fast as it plays, until either ends."""

    def __init__(self, port, name, shade="."):
        self.shade, self._stop = shade, threading.Event()
        options = {"rtsp_transport": "tcp"}
        container = av.open(f"rtsp://{HOST}:{port}/{name}", "w", "rtsp", container_options=options)
        stream = container.add_stream("h264", 25, {"tune": "zerolatency", "g": "5"})
        stream.height, stream.width, stream.codec_context.thread_count = 48, 64, 1
        container.start_encoding()
        self._thread = in_thread(self._send, container, stream)

    def _send(self, container, stream):
        with suppress(av.FFmpegError), container:
            for number in count():
                if self._stop.wait(0.01):
                    return
                (frame := av.VideoFrame.from_ndarray(painted(self.shade), "rgb24")).pts = number
                container.mux(stream.encode(frame))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()


class Receiver:
    """Keeps its port while it is down. It gives each of `answers` in turn, and then 204."""

    def __init__(self, *answers):
        self.lines, self.requests, self._answers = [], [], iter(answers)
        self._place = self._bound(0)
        self.port, self._server = self._place.getsockname()[1], None
        self.url, self._ended = f"http://{HOST}:{self.port}", threading.Event()

    def _bound(self, port):
        place = socket.socket()
        place.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        place.bind((HOST, port))
        return place

    def start(receiver):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                line = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                receiver.requests.append((self.path, self.headers))
                if (answer := next(receiver._answers, 204)) in ("hang", "hang up"):
                    receiver.lines.append(line)
                    receiver._ended.wait(PATIENCE * (answer == "hang"))
                    return
                receiver.lines += [line] * (answer < 300)
                self.send_response_only(answer)
                self.send_header("Location", f"{receiver.url}/elsewhere")
                self.end_headers()

        receiver._server = ThreadingHTTPServer((HOST, receiver.port), Handler)
        in_thread(receiver._server.serve_forever, 0.01)
        return receiver

    def kill(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._ended.set()
        self.kill()
        self._place.close()
