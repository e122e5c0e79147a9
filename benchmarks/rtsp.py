"""Cameras for a benchmark: a process that plays H.264 over RTSP on localhost, as cameras do."""

import multiprocessing
import random
import re
import socket
import socketserver
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, cycle, islice
from typing import Any, NamedTuple, cast

import av
import numpy as np

HOST, MAX_CAMERAS, PAYLOAD_BYTES, TICKS = "127.0.0.1", 1000, 1400, 90_000
SESSION = (
    f"v=0\r\no=- 0 0 IN IP4 {HOST}\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
    "a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:video\r\n"
)


class Cameras(NamedTuple):
    port: int
    starts: Any
    """When each camera last sent its first frame, by `time.monotonic`."""
    permits: Any
    """A semaphore. Each connection waits for one."""

    def urls(self, number: int) -> list[str]:
        return [f"rtsp://{HOST}:{self.port}/{camera}" for camera in range(number)]


def encoded(pictures: Iterable[np.ndarray], rate: int, bit_rate: int) -> list[bytes]:
    """As a camera encodes: with a key frame every two seconds, no B-frames and one slice."""
    codec: Any = av.CodecContext.create("libx264", "w")
    codec.framerate, codec.bit_rate, codec.pix_fmt, codec.thread_count = (
        rate,
        bit_rate,
        "yuv420p",
        1,
    )
    codec.options = {"preset": "veryfast", "g": str(2 * rate), "bf": "0", "sc_threshold": "0"}
    packets = []
    for number, pixels in enumerate(pictures):
        if not number:
            codec.height, codec.width = pixels.shape[:2]
        (frame := av.VideoFrame.from_ndarray(pixels, "rgb24")).pts = number
        packets += codec.encode(frame)
    return [bytes(packet) for packet in packets + codec.encode()]


@contextmanager
def playing(
    frames: list[bytes], length: int, period: float, is_paced: bool, permits: int = 30_000
) -> Iterator[Cameras]:
    """Each connection gets `length` frames, `period` seconds apart or else all at once."""
    context = multiprocessing.get_context("fork")
    with socket.create_server((HOST, 0), backlog=MAX_CAMERAS) as entrance:
        starts = context.RawArray("d", MAX_CAMERAS)
        cameras = Cameras(entrance.getsockname()[1], starts, context.Semaphore(permits))
        arguments = entrance, cameras, frames, length, period, is_paced, (ready := context.Event())
        (server := context.Process(target=_serve, args=arguments, daemon=True)).start()
        try:
            if not ready.wait(60):
                raise RuntimeError("the RTSP server did not start")
            yield cameras
        finally:
            server.kill()
            server.join()


def _serve(
    entrance: socket.socket,
    cameras: Cameras,
    frames: list[bytes],
    length: int,
    period: float,
    is_paced: bool,
    ready: Any,
) -> None:
    wire = list(_interleaved(islice(cycle(frames), length), period))

    class Handler(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self) -> None:
            cameras.permits.acquire()
            with suppress(OSError):
                if (camera := self.greet()) is None:
                    return
                # Cameras are not in step with each other.
                start = cameras.starts[camera] = time.monotonic() + is_paced * random.random()
                for number, data in enumerate(wire):
                    time.sleep(is_paced * max(start + number * period - time.monotonic(), 0))
                    self.wfile.write(data)

        def greet(self) -> int | None:
            """The camera that is asked for, once it is to play."""
            while request := b"".join(iter(lambda: self.rfile.readline().strip(), b"")).decode():
                body = SESSION * request.startswith("DESCRIBE")
                self.wfile.write(
                    f"RTSP/1.0 200 OK\r\nCSeq: {re.findall('CSeq: ([0-9]+)', request)[0]}\r\n"
                    "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                    f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
                )
                if request.startswith("PLAY"):
                    return int(request.split()[1].split("/")[3])
            return None

    server = socketserver.ThreadingTCPServer((HOST, 0), Handler, bind_and_activate=False)
    server.socket, server.daemon_threads = entrance, True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    ready.set()
    cast(Any, multiprocessing.parent_process()).join()  # so that it never outlives the benchmark


def _interleaved(frames: Iterable[bytes], period: float) -> Iterator[bytes]:
    """Each frame's RTP packets by RFC 6184, framed for the RTSP connection."""
    sequence = count()
    for number, frame in enumerate(frames):
        units = [unit.rstrip(b"\0") for unit in frame.split(b"\0\0\1")[1:]]
        parts, stamp, data = [p for unit in units for p in _parts(unit)], number * period, b""
        for at, part in enumerate(parts, 1):
            header = (
                0x80,
                96 | (at == len(parts)) << 7,
                next(sequence) % 2**16,
                round(stamp * TICKS),
            )
            data += struct.pack(">cBHBBHII", b"$", 0, 12 + len(part), *header, 1) + part
        yield data


def _parts(unit: bytes) -> Iterator[bytes]:
    if len(unit) <= PAYLOAD_BYTES:
        yield unit
        return
    for at in range(1, len(unit), PAYLOAD_BYTES):
        place = (at == 1) << 7 | (at + PAYLOAD_BYTES >= len(unit)) << 6
        yield bytes([unit[0] & 0xE0 | 28, place | unit[0] & 0x1F]) + unit[at : at + PAYLOAD_BYTES]
