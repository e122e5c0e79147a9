"""Timed frames from a file, a camera or a stream URL."""

import errno
import math
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from tsm.data.pyav_video import upright
from tsm.data.video_file import ANY_METADATA
from tsm.errors import VideoError
from tsm.inference.pace import Pace
from tsm.inference.windows import open_timed, pictures_in_order

SCHEMES = ("http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "srt", "tcp", "udp")
# Not "file": a playlist on a server must not get to name local files.
_PROTOCOLS = ",".join([*SCHEMES, "crypto", "httpproxy", "tls"])
TIMEOUT_SECONDS = 10
MAX_WAIT_SECONDS = 0.25
MAX_WAITING = 64
MAX_GAP_SECONDS = 60
MAX_JITTER_SECONDS = 0.5
MAX_MISSING_SECONDS = 1


class Frame(NamedTuple):
    number: int
    """Among those that the pace admits, so a jump tells of dropped frames."""
    time: float
    pixels: np.ndarray


def read_source(source: str, pace: Pace) -> Iterator[Frame]:
    """The frames that `pace` admits. Those of a live source are dropped if they are not taken."""
    if Path(source).is_file() or (address := _address(source)) is None:
        video, times, _ = open_timed(source)
        indices = [index for index, time in enumerate(times) if pace.admits(time)]
        pictures = pictures_in_order(video, indices)
        yield from map(Frame, range(len(indices)), times[indices].tolist(), pictures)
        return
    try:
        container = av.open(**address, timeout=TIMEOUT_SECONDS, **ANY_METADATA)
        frames = _decode(source, container, pace)
        yield from frames if _is_recording(container) else freshest(frames)
    except av.ExitError:
        raise VideoError(f"{source}: nothing came for {TIMEOUT_SECONDS} seconds") from None
    except (av.FFmpegError, ValueError) as error:
        cause = str(getattr(error, "strerror", error))
        if getattr(error, "errno", None) == errno.EIO and source.startswith("http"):
            cause += "; unless the server takes range requests, an MP4 needs -movflags faststart"
        raise VideoError(f"{address['file']}: {cause}") from None


def _is_recording(container: InputContainer) -> bool:
    return (container.duration or 0) > 0


def _address(source: str) -> dict[str, Any] | None:
    """What `av.open` needs for a camera or a URL."""
    if url := re.match(r"(\w+)://", source):
        if url[1] not in SCHEMES:
            raise VideoError(f"{source}: a URL must start with one of {', '.join(SCHEMES)}")
        return {"file": source, "container_options": {"protocol_whitelist": _PROTOCOLS}}
    if sys.platform == "win32" and source.startswith("video="):
        return {"file": source, "format": "dshow"}
    if sys.platform == "darwin" and source.isdecimal():
        return {"file": source, "format": "avfoundation", "options": {"framerate": "30"}}
    if source.isdecimal() or source.startswith(("/dev/video", "/dev/v4l/")):
        return {"file": f"/dev/video{source}" if source.isdecimal() else source, "format": "v4l2"}
    return None


def _decode(source: str, container: InputContainer, pace: Pace) -> Iterator[Frame]:
    number = 0
    with container:
        if not container.streams.video:
            raise VideoError(f"{source}: the stream holds no picture")
        for seconds, frame in _timed(container):
            if pace.admits(seconds):
                yield Frame(number, seconds, upright(frame.to_ndarray(format="rgb24"), frame))
                number += 1
    if not number:
        raise VideoError(f"{source}: the stream ended before its first picture")


def _timed(container: InputContainer) -> Iterator[tuple[float, av.VideoFrame]]:
    """Seconds from the first frame, which keep rising when a sender's clock starts again."""
    stream = container.streams.video[0]
    period = float(1 / (stream.guessed_rate or 25))
    # For these, such as the Motion JPEG of many cameras, FFmpeg makes up 25 frames a second.
    has_no_clock = av.format.Flags.no_timestamps in av.format.Flags(container.format.flags)
    max_gap = math.inf if _is_recording(container) else MAX_GAP_SECONDS
    seconds, last = -period, math.nan
    for packet in _video_packets(container):
        with suppress(av.InvalidDataError):  # a network loses packets
            for frame in stream.decode(packet):
                sent = math.nan if frame.time is None else frame.time
                stamp = time.perf_counter() if has_no_clock else sent
                if not -MAX_JITTER_SECONDS < (step := stamp - last) < 0:
                    seconds += step if 0 < step < max_gap else period
                    last = stamp
                yield seconds, frame


def _video_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Ends in an error if a recording is cut short, which FFmpeg takes for a normal end."""
    stream, reached = container.streams.video[0], 0.0
    for packet in container.demux():  # the declared length may be the sound's
        if packet.pts is not None and packet.time_base:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            yield packet
    declared = (container.duration or 0) / av.time_base
    is_exact = {"mp4", "matroska"} & {*container.format.name.split(",")}  # others are estimates
    if is_exact and reached < declared - MAX_MISSING_SECONDS:
        raise ValueError(f"the recording is cut short, at {reached:.1f} s of {declared:.1f}")


def freshest(frames: Any) -> Iterator[Frame]:
    """Reads on in a thread, and passes over a waiting frame that would add to the delay.

    Waiting alone is no fault: HLS sends seconds of frames at once, and a quick taker catches up.
    """
    waiting: deque[tuple[float, Frame]] = deque(maxlen=MAX_WAITING)
    changed, stop = threading.Condition(), threading.Event()
    ending: list[Exception | None] = []

    def read() -> None:
        outcome = None
        try:
            with closing(frames):
                for frame in frames:
                    if stop.is_set():
                        break
                    with changed:
                        waiting.append((time.monotonic(), frame))
                        changed.notify()
        except Exception as error:  # raised again in the thread that takes the frames
            outcome = error
        with changed:
            ending.append(outcome)
            changed.notify()

    threading.Thread(target=read, daemon=True).start()
    resume = -math.inf
    try:
        while True:
            with changed:
                changed.wait_for(lambda: waiting or ending)
                if not waiting:
                    break
                arrival, frame = waiting.popleft()
                is_stale = waiting and time.monotonic() - arrival > MAX_WAIT_SECONDS
            if not (is_stale and frame.time < resume):
                start = time.monotonic()
                yield frame
                resume = frame.time + time.monotonic() - start
    finally:
        stop.set()
    if ending[0]:
        raise ending[0]
