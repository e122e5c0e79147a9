"""Which packet of a file holds each frame, and where decoding can start.

Frames are numbered in display order, packets in file order. Headers are never trusted for either.
"""

from array import array
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Literal

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from tsm.data.bitstream import has_one_frame_a_packet, is_never_shown, is_open_h264_key
from tsm.data.video import MAX_FRAMES, MAX_HOURS
from tsm.data.video_file import open_stream, packets_of
from tsm.errors import VideoError

Clock = Literal["pts", "dts"]

NO_TIME = np.iinfo(np.int64).min
PACKET = np.dtype([(field, np.int64) for field in ("pts", "dts", "size", "key", "open", "hidden")])
KEY = np.dtype([(field, np.int64) for field in ("packet", "frame", "time", "size")])
HDR_TRANSFERS = (16, 18)  # PQ and HLG
GIF_TRAILER = b"\x00;"
MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"


@dataclass(frozen=True)
class PacketIndex:
    frame_packets: np.ndarray
    """The packet number of each frame."""
    times: np.ndarray
    """The seconds from the first frame to each."""
    keys: np.ndarray
    """A `KEY` for each key packet: its number, the first frame that it gives, its time and size."""
    clock: Clock | None
    """The timestamp that identifies a packet after a seek, if any does."""
    timed: bool
    """Whether timestamps gave the order. If so, a frame is complete with its own packet."""
    strict: bool
    """Whether the decoder may raise on damage. It takes a start in an open H.264 GOP for that."""
    duration: float
    width: int
    height: int
    is_hdr: bool

    def key_before(self, frame: int) -> int:
        # Going by display order sends the leading frames of an open GOP to the key before it.
        return int(np.searchsorted(self.keys["frame"], frame, side="right")) - 1


def build_index(path: Path) -> PacketIndex:
    with open_stream(path) as (container, stream):
        # An AVI that was written to a pipe claims a length of years.
        claimed = 0 if container.format.name == "avi" else (container.duration or 0) / av.time_base
        if claimed > 3600 * MAX_HOURS or len(stream.index_entries) > MAX_FRAMES:
            raise _too_long(path)
        packets, last_duration = _scan(path, container, stream)
        if _is_cut(path, container, stream, len(packets)):
            raise VideoError(f"{path}: the file is cut short; copy or download it again")
        key_packets = np.flatnonzero(packets["key"])
        codec = stream.codec_context
        if not (len(key_packets) and codec.width and codec.height):
            raise VideoError(f"{path}: the file holds no complete picture")

        strict = not packets["open"].any()
        is_avi, unique_pts = container.format.name == "avi", _has_unique_pts(packets)
        timed = (
            unique_pts
            and has_one_frame_a_packet(codec, packets["size"].min())
            # AVI stores no display times, and FFmpeg's guesses are wrong for reordered frames.
            and not (is_avi and codec.has_b_frames)
        )
        if timed:
            frame_packets, key_frames = _order_by_time(
                packets["pts"], packets["hidden"], key_packets
            )
            if container.format.name in ("mpeg", "mpegts"):
                frame_packets = _without_stranded_frames(frame_packets, packets)
        else:
            frame_packets, key_packets, key_frames = _order_by_decoding(path, key_packets, strict)
        if not len(frame_packets):
            raise VideoError(f"{path}: the file holds no complete picture")

        clock: Clock | None = "dts" if is_avi else "pts" if unique_pts else None
        keys = np.empty(len(key_packets), KEY)
        keys["packet"], keys["frame"] = key_packets, key_frames
        keys["time"] = packets[clock or "pts"][key_packets]
        keys["size"] = packets["size"][key_packets]

        period = 1 / (stream.guessed_rate or Fraction(25))
        if (clock or _pts_tell_time(packets)) and stream.time_base:
            times = packets[clock or "pts"][frame_packets]
            times.sort()
            times -= times[0]
            tick, last_period = stream.time_base, last_duration * stream.time_base or period
        else:
            times, tick, last_period = np.arange(len(frame_packets)), period, period
        return PacketIndex(
            frame_packets=frame_packets.astype(np.int32),
            times=times * float(tick),
            keys=keys,
            clock=clock,
            timed=timed,
            strict=strict,
            duration=float(int(times[-1]) * tick + last_period),
            width=codec.width,
            height=codec.height,
            is_hdr=codec.color_trc in HDR_TRANSFERS,
        )


def _too_long(path: Path) -> VideoError:
    return VideoError(
        f"{path}: the video is over the limit of {MAX_HOURS} hours or {MAX_FRAMES:,} frames; "
        "cut it into parts"
    )


def _scan(path: Path, container: InputContainer, stream: VideoStream) -> tuple[np.ndarray, int]:
    """A `PACKET` for each packet, and the duration of the one that is shown last."""
    rows = array("q")
    last_pts, last_duration = NO_TIME, 0
    codec = stream.codec_context
    for number, packet in enumerate(packets_of(container, stream)):
        if number == MAX_FRAMES:
            raise _too_long(path)
        if packet.is_corrupt:
            raise VideoError(f"{path}: the file is cut short or damaged")
        pts = NO_TIME if packet.pts is None else packet.pts
        dts = NO_TIME if packet.dts is None else packet.dts
        is_open, hidden = is_open_h264_key(codec, packet), is_never_shown(codec, packet)
        rows.extend((pts, dts, packet.size, packet.is_keyframe, is_open, hidden))
        if pts > last_pts and not hidden:
            last_pts, last_duration = pts, packet.duration or 0
    return np.frombuffer(rows, PACKET), last_duration


def _is_cut(path: Path, container: InputContainer, stream: VideoStream, packets: int) -> bool:
    """Whether the file ends before its header says, which FFmpeg takes for a normal end."""
    formats, size = container.format.name.split(","), path.stat().st_size
    if "mp4" in formats:
        return packets < len(stream.index_entries) and any(
            entry.pos + entry.size > size for entry in stream.index_entries
        )
    with path.open("rb") as file:
        head = file.read(256)
        file.seek(max(size - 64, 0))
        tail = file.read()
    if "gif" in formats:
        return GIF_TRAILER not in tail
    # A file that was written to a pipe gives its length as all ones.
    if "avi" in formats:
        length = int.from_bytes(head[4:8], "little")
        return length != 0xFFFFFFFF and length > size
    if "matroska" in formats and MATROSKA_SEGMENT_ID in head[:-8]:
        start = head.index(MATROSKA_SEGMENT_ID) + len(MATROSKA_SEGMENT_ID)
        width = 9 - head[start].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[start : start + width]) & unknown
        return length != unknown and start + width + length > size
    return False


def _has_unique_pts(packets: np.ndarray) -> bool:
    """False where timestamps are missing, repeat or start again, as in joined recordings."""
    pts = packets["pts"][packets["hidden"] == 0]
    key_pts = packets["pts"][packets["key"] == 1]
    return bool(
        NO_TIME not in packets["pts"]
        and np.diff(np.sort(pts)).all()
        and (np.diff(key_pts) > 0).all()
    )


def _pts_tell_time(packets: np.ndarray) -> bool:
    """A few may repeat, but they must not start again."""
    shown = packets["hidden"] == 0
    pts, is_key = packets["pts"][shown], packets["key"][shown] == 1
    return bool(
        NO_TIME not in pts
        and 2 * len(np.unique(pts)) > len(pts)
        and (pts == np.maximum.accumulate(pts))[is_key].all()
    )


def _order_by_time(
    pts: np.ndarray, hidden: np.ndarray, key_packets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    # What comes before the first key frame, in the file or on screen, lacks its references.
    first = key_packets[0]
    shown = first + np.flatnonzero((hidden[first:] == 0) & (pts[first:] >= pts[first]))
    frame_packets = shown[np.argsort(pts[shown])]
    return frame_packets, np.searchsorted(pts[frame_packets], pts[key_packets])


def _without_stranded_frames(frame_packets: np.ndarray, packets: np.ndarray) -> np.ndarray:
    """An MPEG stream may stop anywhere. End it at the first B-frame that never arrived."""
    pts = packets["pts"][frame_packets]
    steps, may_be_stranded = np.diff(pts), pts[1:] > packets["dts"][-1]
    if may_be_stranded.all():
        return frame_packets
    gaps = np.flatnonzero(steps > 1.5 * steps[~may_be_stranded].max())
    return frame_packets[: gaps[0] + 1] if len(gaps) else frame_packets


def _order_by_decoding(
    path: Path, key_packets: np.ndarray, strict: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decode the whole file once, and see which packet each frame comes from."""
    order = array("q")
    with open_stream(path, strict=strict) as (container, stream):
        for number, packet in enumerate(packets_of(container, stream)):
            if number >= key_packets[0]:
                order.extend(source for source, _ in decode(stream, packet, number))
        order.extend(source for source, _ in decode(stream, None))
    frame_packets = np.array(order, dtype=np.int64)
    if len(np.unique(frame_packets)) < len(frame_packets):
        raise VideoError(f"{path}: a packet holds several frames; encode the video again")
    later_keys = np.flatnonzero(np.isin(frame_packets, key_packets[1:]))
    return frame_packets, np.r_[key_packets[0], frame_packets[later_keys]], np.r_[0, later_keys]


def decode(
    stream: VideoStream, packet: av.Packet | None, number: int = 0
) -> list[tuple[int, av.VideoFrame]]:
    """Decode packet `number`, or drain on None. Each frame comes with its own packet's number."""
    if packet is not None:
        # Decoders carry a packet's pts to its frame, however they reorder.
        packet.pts = packet.dts = number
    frames = stream.codec_context.decode(packet)
    return [(frame.pts, frame) for frame in frames if frame.pts is not None]
