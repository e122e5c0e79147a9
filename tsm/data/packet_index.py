"""Which packet of a file holds each frame, and where decoding can start.

Frames are numbered in display order, packets in file order. Headers are never trusted for either.
"""

from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from tsm.data.video_file import open_stream, packets_of
from tsm.errors import VideoError

NO_TIME = np.iinfo(np.int64).min
PACKET = np.dtype([(field, np.int64) for field in ("pts", "dts", "size", "key", "hidden")])
KEY = np.dtype([(field, np.int64) for field in ("packet", "frame", "time", "size")])
MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
LARGEST_MPEG4_PLACEHOLDER = 8
INTERLACED_FIELD_ORDERS = range(2, 6)


@dataclass(frozen=True)
class PacketIndex:
    frame_packets: np.ndarray
    """The packet number of each frame."""
    keys: np.ndarray
    """A `KEY` for each key packet: its number, the first frame that it gives, its time and size."""
    clock: Literal["pts", "dts"] | None
    """The timestamp that identifies a packet after a seek, if any does."""
    timed: bool
    """Whether timestamps gave the order. If so, a frame is complete with its own packet."""
    hidden_packets: int
    duration: float
    width: int
    height: int

    def key_before(self, frame: int) -> int:
        # Going by display order sends the leading frames of an open GOP to the key before it.
        return int(np.searchsorted(self.keys["frame"], frame, side="right")) - 1


def build_index(path: Path) -> PacketIndex:
    with open_stream(path) as (container, stream):
        packets, last_duration = _scan(path, container, stream)
        if _is_cut(path, container, stream, len(packets)):
            raise VideoError(f"{path}: the file is cut short; copy or download it again")
        key_packets = np.flatnonzero(packets["key"])
        width, height = stream.codec_context.width, stream.codec_context.height
        if not (len(key_packets) and width and height):
            raise VideoError(f"{path}: the file holds no complete picture")

        timed = _timestamps_give_order(container, stream, packets)
        if timed:
            frame_packets, key_frames = _order_by_time(
                packets["pts"], packets["hidden"], key_packets
            )
        else:
            frame_packets, key_packets, key_frames = _order_by_decoding(path, key_packets)
        if not len(frame_packets):
            raise VideoError(f"{path}: the file holds no complete picture")

        clock: Literal["pts", "dts"] | None = None
        if container.format.name == "avi":
            clock = "dts"
        elif _has_unique_pts(packets):
            clock = "pts"
        keys = np.empty(len(key_packets), KEY)
        keys["packet"], keys["frame"] = key_packets, key_frames
        keys["time"], keys["size"] = (
            packets[clock or "pts"][key_packets],
            packets["size"][key_packets],
        )

        period = 1 / (stream.guessed_rate or 25)
        duration = len(frame_packets) * period
        if clock and stream.time_base:
            span = int(np.ptp(packets[clock][frame_packets]))
            duration = span * stream.time_base + (last_duration * stream.time_base or period)
        return PacketIndex(
            frame_packets=frame_packets.astype(np.int32),
            keys=keys,
            clock=clock,
            timed=timed,
            hidden_packets=len(packets) - len(frame_packets),
            duration=float(duration),
            width=width,
            height=height,
        )


def _scan(path: Path, container: InputContainer, stream: VideoStream) -> tuple[np.ndarray, int]:
    """A `PACKET` for each packet, and the duration of the one that is shown last."""
    rows = array("q")
    last_pts, last_duration = NO_TIME, 0
    is_vp8 = stream.codec_context.name == "vp8"
    for packet in packets_of(container, stream):
        if packet.is_corrupt:
            raise VideoError(f"{path}: the file is cut short or damaged")
        pts = NO_TIME if packet.pts is None else packet.pts
        dts = NO_TIME if packet.dts is None else packet.dts
        hidden = packet.is_discard or (is_vp8 and _is_vp8_reference_only(packet))
        rows.extend((pts, dts, packet.size, packet.is_keyframe, hidden))
        if pts > last_pts and not hidden:
            last_pts, last_duration = pts, packet.duration or 0
    return np.frombuffer(rows, PACKET), last_duration


def _is_vp8_reference_only(packet: av.Packet) -> bool:
    show_frame_bit = 0x10
    return not memoryview(packet)[0] & show_frame_bit


def _is_cut(path: Path, container: InputContainer, stream: VideoStream, packets: int) -> bool:
    """Whether the file ends before its header says, which FFmpeg takes for a normal end."""
    formats = container.format.name.split(",")
    if "mp4" in formats:
        return packets < len(stream.index_entries) and any(
            entry.pos + entry.size > container.size for entry in stream.index_entries
        )
    with path.open("rb") as file:
        head = file.read(256)
    # A file that was written to a pipe gives its length as all ones.
    if "avi" in formats:
        length = int.from_bytes(head[4:8], "little")
        return length != 0xFFFFFFFF and length > container.size
    if "matroska" in formats and MATROSKA_SEGMENT_ID in head[:-8]:
        start = head.index(MATROSKA_SEGMENT_ID) + len(MATROSKA_SEGMENT_ID)
        width = 9 - head[start].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[start : start + width]) & unknown
        return length != unknown and start + width + length > container.size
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


def _timestamps_give_order(
    container: InputContainer, stream: VideoStream, packets: np.ndarray
) -> bool:
    codec = stream.codec_context
    # AVI stores no display times, and what FFmpeg guesses is wrong once frames are reordered.
    if container.format.name == "avi" and codec.has_b_frames:
        return False
    # Xvid writes a stub in place of a dropped or packed frame.
    if codec.name == "mpeg4" and packets["size"].min() <= LARGEST_MPEG4_PLACEHOLDER:
        return False
    # Each field may have a packet of its own.
    if codec.name == "h264" and codec.field_order in INTERLACED_FIELD_ORDERS:
        return False
    return _has_unique_pts(packets)


def _order_by_time(
    pts: np.ndarray, hidden: np.ndarray, key_packets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    # What comes before the first key frame, in the file or on screen, lacks its references.
    first = key_packets[0]
    shown = first + np.flatnonzero((hidden[first:] == 0) & (pts[first:] >= pts[first]))
    frame_packets = shown[np.argsort(pts[shown])]
    return frame_packets, np.searchsorted(pts[frame_packets], pts[key_packets])


def _order_by_decoding(
    path: Path, key_packets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decode the whole file once, and see which packet each frame comes from."""
    order = array("q")
    with open_stream(path) as (container, stream):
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
