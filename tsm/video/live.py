"""Timed frames from a file, a camera or a stream URL."""

import errno
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from os import PathLike
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from tsm.errors import VideoError, masked
from tsm.video.connection import (
    TIMEOUT_SECONDS,
    Interrupted,
    camera_of,
    connect,
    is_remote,
    scheme_of,
)
from tsm.video.intake import Intake
from tsm.video.readers import open_video
from tsm.video.rgb import crop_exactly, to_rgb
from tsm.video.video import MAX_PIXELS

log = logging.getLogger(__name__)

MAX_WAIT_SECONDS = 0.25
MAX_WAITING = 64
MAX_GAP_SECONDS = 60
MAX_JITTER_SECONDS = 0.5
MAX_MISSING_SECONDS = 1
POLL_SECONDS = 0.005
# These may also carry a file, whose only end is that of the connection.
BYTE_STREAMS = ("http", "https", "tcp")
ENDED = "the stream ended: its sender stopped, or the connection was lost"


class Frame(NamedTuple):
    number: int
    """Among those that the pace admits, so a jump tells of dropped frames."""
    time: float
    pixels: np.ndarray | None
    """None if it is lost to damage."""


def read_source(
    source: str,
    admits: Callable[[float], bool],
    *,
    ca_file: str | PathLike[str] | None = None,
    insecure: bool = False,
    intake: Intake | None = None,
) -> Generator[Frame, None, None]:
    """The frames whose times are admitted. A live source drops those that are not taken in time.

    A server's certificate is checked against `ca_file`, or else the system's, unless `insecure`.
    A caller with an `intake` reads in a thread of its own, and sees to late frames itself.
    """
    if not is_remote(source):
        yield from _read_file(source, admits, intake)
        return
    container = None
    try:
        with av.logging.Capture():  # FFmpeg's messages quote the URL, with its password
            container = connect(source, ca_file, insecure, bool(intake and intake.is_guarded))
        is_recording, formats = _is_recording(container), container.format.name.split(",")
        has_length = (container.size or 0) > 0
        frames = _decode(source, container, admits, intake)
        is_byte_stream = scheme_of(source) in BYTE_STREAMS and "hls" not in formats
        if intake:  # a live MP4 declares the duration of its first fragments
            intake.is_live = not (has_length if is_byte_stream else is_recording)
        yield from frames if is_recording or intake else freshest(frames)
    except Interrupted as carrier:
        raise carrier.__cause__ or carrier from None
    except (av.ExitError, TimeoutError):
        cause = f"nothing came for {TIMEOUT_SECONDS} seconds"
    except av.FFmpegError as error:
        cause = str(error.strerror)
        if container and "mp4" in formats and error.errno != errno.ECONNRESET:
            cause += "; unless the server takes range requests, an MP4 needs -movflags faststart"
        elif container and error.errno in (errno.EIO, errno.ECONNRESET, errno.EPIPE):
            cause = ENDED
    else:
        if intake.is_live if intake else not (is_recording or is_byte_stream):
            raise VideoError(f"{source}: {ENDED}")
        if not (is_recording or has_length):
            log.warning("%s: the sender closed the stream.", masked(source))
        return
    # Out here, so that FFmpeg's error, which holds the URL, is not chained to it.
    raise VideoError(f"{(camera_of(source) or {}).get('file', source)}: {cause}")


def _read_file(
    path: str, admits: Callable[[float], bool], intake: Intake | None
) -> Iterator[Frame]:
    if (video := open_video(path)).times is None:
        raise VideoError(f"{path}: a folder of frames has no times; make a video file of it")
    indices = [index for index, time in enumerate(video.times) if admits(time)]
    pictures = video.pictures(indices, MAX_PIXELS, skip_damage=True)
    for number, (index, pixels) in enumerate(intake.along(video, pictures) if intake else pictures):
        yield Frame(number, float(video.times[index]), pixels)


def _is_recording(container: InputContainer) -> bool:
    return (container.duration or 0) > 0


def _decode(
    source: str, container: InputContainer, admits: Callable[[float], bool], intake: Intake | None
) -> Iterator[Frame]:
    number = 0
    with intake.holding(container) if intake else container:
        if not container.streams.video:
            raise VideoError(f"{source}: the stream holds no picture")
        crop_exactly(container.streams.video[0])
        reformatter = VideoReformatter()
        for seconds, frame in _timed(container, intake):
            is_whole = intake.is_whole(frame, seconds) if intake else True
            if admits(seconds):
                yield Frame(number, seconds, to_rgb(frame, reformatter) if is_whole else None)
                number += 1
    if not number:
        raise VideoError(f"{source}: the stream ended before its first picture")


def _timed(
    container: InputContainer, intake: Intake | None = None
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Seconds from the first frame, which keep rising when a sender's clock starts again."""
    stream = container.streams.video[0]
    period = float(1 / (stream.guessed_rate or 25))
    # For these, such as the Motion JPEG of many cameras, FFmpeg makes up 25 frames a second.
    has_no_clock = av.format.Flags.no_timestamps in av.format.Flags(container.format.flags)
    max_gap = math.inf if _is_recording(container) else MAX_GAP_SECONDS
    seconds, last = -period, math.nan
    for frame in (intake.pictures if intake else _pictures)(stream, _video_packets(container)):
        sent = math.nan if frame.time is None else frame.time
        stamp = time.perf_counter() if has_no_clock else sent
        if not -MAX_JITTER_SECONDS < (step := stamp - last) < 0:
            seconds += step if 0 < step < max_gap else period
            last = stamp
        yield seconds, frame


def _pictures(stream: VideoStream, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
    for packet in packets:
        with suppress(av.InvalidDataError):  # a network loses packets
            yield from stream.decode(packet)


def _video_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Ends in an error if a recording is cut short, which FFmpeg takes for a normal end."""
    stream, reached, asked = container.streams.video[0], 0.0, time.monotonic()
    is_exact = {"mp4", "matroska"} & {*container.format.name.split(",")}  # others are estimates
    for packet in _packets(container):  # the declared length may be the sound's
        if is_exact and packet.pts is not None and packet.time_base:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            yield packet
            asked = time.monotonic()
        elif time.monotonic() > asked + TIMEOUT_SECONDS and not _is_recording(container):
            raise TimeoutError  # only the sound goes on
    declared = (container.duration or 0) / av.time_base
    if is_exact and reached < declared - MAX_MISSING_SECONDS:
        cause = f"the recording is cut short, at {reached:.1f} s of {declared:.1f}"
        raise VideoError(f"{container.name}: {cause}")


def _packets(container: InputContainer) -> Iterator[av.Packet]:
    packets, waited = container.demux(), 0.0
    while waited < TIMEOUT_SECONDS:
        try:
            with av.logging.Capture():
                packet = next(packets, None)
        except BlockingIOError:  # a camera on macOS has no frame yet
            time.sleep(POLL_SECONDS)
            packets, waited = container.demux(), waited + POLL_SECONDS
            continue
        if packet is None:
            return
        yield packet
        waited = 0
    raise TimeoutError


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
