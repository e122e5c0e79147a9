"""Which packet of a file holds each frame, and where decoding can start.

Frames are numbered in display order, packets in file order. Headers are never trusted for either.
"""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from tsm.errors import VideoError
from tsm.video.bitstream import (
    CLOSED,
    has_broken_head,
    has_one_frame_a_packet,
    has_setup,
    is_never_shown,
    is_predicted,
    length_prefix,
    recovery_frames,
)
from tsm.video.damage import LOSING_FORMATS, MAX_REORDER, is_cut, mark_damage, missing_after
from tsm.video.rgb import HDR_TRANSFERS
from tsm.video.video import MAX_FRAMES, MAX_HOURS
from tsm.video.video_file import decode, open_stream, packets_of

Clock = Literal["pts", "dts"]
Reopen = Callable[..., AbstractContextManager[tuple[InputContainer, VideoStream]]]

NO_TIME = np.iinfo(np.int64).min
LOST = -1
PACKET = np.dtype(
    [(field, "i8") for field in ("pts", "dts", "pos")]
    + [(field, "i4") for field in ("size", "recovery")]
    + [(field, "?") for field in ("key", "hidden", "damaged", "setup")]
)
PACKET_ROW = struct.Struct("=3q2i4?")
KEY = np.dtype(
    [("time", "i8"), ("packet", "i4"), ("frame", "i4"), ("size", "i4"), ("trusted", "?")]
)


@dataclass(frozen=True)
class PacketIndex:
    frame_packets: np.ndarray
    """The packet number of each frame, or `LOST` for one that is known to be lost to damage."""
    times: np.ndarray
    """The seconds from the first frame to each."""
    keys: np.ndarray
    """A `KEY` for each key packet: its time, number and size, and the first frame that it serves.

    Unless it is `trusted`, its own frame has yet to show that it is a key.
    """
    clock: Clock | None
    """The timestamp that identifies a packet after a seek; None if the reader must not seek."""
    timed: bool
    """Whether timestamps gave the order. If so, a frame is complete with its own packet."""
    strict: bool
    """Whether the decoder may raise on damage. It takes a start in an open H.264 GOP for that."""
    by_table: bool
    duration: float
    width: int
    height: int
    is_hdr: bool

    def key_before(self, frame: int) -> int:
        # Going by display order sends the leading frames of an open GOP to the key before it.
        return bisect_right(self.keys["frame"], frame, key=int) - 1

    def last_reference(self, frame: int) -> int:
        """The last frame shown that is decoded no later than `frame`, which may build on it."""
        packets = self.frame_packets[frame : frame + MAX_REORDER + 1].tolist()
        return frame + max(i for i, packet in enumerate(packets) if LOST < packet <= packets[0])


def build_index(path: Path, intact: np.ndarray | None = None) -> PacketIndex:
    """`intact` is for the second try at a damaged AVI: where the first one found packets."""
    by_table = intact is not None
    with open_stream(path, by_table=by_table) as (container, stream):
        codec, is_avi = stream.codec_context, container.format.name == "avi"
        # An AVI that was written to a pipe claims a length of years. Matroska gives its end.
        claimed = 0 if is_avi else (container.duration or 0) / av.time_base
        start = (container.start_time or 0) / av.time_base
        if claimed - start > 3600 * MAX_HOURS or len(stream.index_entries) > MAX_FRAMES:
            raise _too_long(path)
        listed = len(stream.index_entries) if is_avi and not by_table else 0
        last_listed = (listed, stream.index_entries[-1].timestamp) if listed else (0, 0)
        packets, last_duration = _scan(path, container, stream)
        if container.format.name == "mpjpeg":  # whose parts need not give their length
            packets["damaged"] = False
        is_short = is_cut(path, container, stream, len(packets))
        if listed and not is_short and (len(packets), *packets["dts"][-1:]) < last_listed:
            return build_index(path, packets["pos"])
        if is_short or packets["damaged"][-1:].any():
            raise VideoError(f"{path}: the file is cut short; copy or download it again")
        if intact is not None:
            packets["damaged"] |= ~np.isin(packets["pos"], intact)
        if not (packets["key"].any() and codec.width and codec.height):
            raise _no_picture(path)
        end = mark_damage(path, container, packets)

        strict, unique_pts = bool((packets["recovery"] == CLOSED).all()), _has_unique_pts(packets)
        reopen = partial(open_stream, path, strict=strict, by_table=by_table)
        timed = (
            unique_pts
            and has_one_frame_a_packet(codec, packets["size"].min())
            # AVI stores no display times, and FFmpeg's guesses are wrong for reordered frames.
            and not (is_avi and codec.has_b_frames)
            and not (packets["key"].all() and not codec.codec.intra_only and _keys_lie(reopen))
        )
        if timed:
            frames, keys = _order_by_time(packets)
            if container.format.name in ("mpeg", "mpegts"):
                frames = _without_stranded_frames(frames, packets)
        else:
            frames, keys = _order_by_decoding(path, reopen, packets)
        if (packets["recovery"] > 0).any():
            frames = _after_intra_refresh(reopen, packets, frames, keys)
        if not len(frames):
            raise _no_picture(path)

        clock: Clock | None = "dts" if is_avi else "pts" if unique_pts else None
        marked = packets[keys["packet"]]
        keys["time"], keys["size"] = marked[clock or "pts"], marked["size"]
        keys["trusted"] = marked["hidden"] | (marked["recovery"] > 0)
        keys["trusted"][0] = True

        period = 1 / (stream.guessed_rate or Fraction(25))
        if (clock or _pts_tell_time(packets)) and stream.time_base:
            times = packets[clock or "pts"][frames]
            times.sort()
            tick, last_period = stream.time_base, last_duration * stream.time_base or period
        else:
            times, tick, last_period, end = np.arange(len(frames)), period, period, 0
        if packets["damaged"].any():
            may_lack = container.format.name.startswith(LOSING_FORMATS)
            frames, times = _with_lost_frames(path, packets, frames, keys, times, end, may_lack)
        times -= times[0]
        return PacketIndex(
            frame_packets=frames.astype(np.int32),
            times=times * float(tick),
            keys=keys,
            # A seek would miss what sets the decoder up.
            clock=None if packets["setup"].any() else clock,
            timed=timed,
            strict=strict,
            by_table=by_table,
            duration=float(int(times[-1]) * tick + last_period),
            width=codec.width,
            height=codec.height,
            is_hdr=codec.color_trc in HDR_TRANSFERS,
        )


def _no_picture(path: Path) -> VideoError:
    return VideoError(f"{path}: the file holds no complete picture")


def _too_long(path: Path) -> VideoError:
    return VideoError(
        f"{path}: the video is over the limit of {MAX_HOURS} hours or {MAX_FRAMES:,} frames; "
        "cut it into parts"
    )


def _scan(path: Path, container: InputContainer, stream: VideoStream) -> tuple[np.ndarray, int]:
    """A `PACKET` for each packet, and the duration of the one that is shown last."""
    rows = bytearray()
    last_pts, last_duration = NO_TIME, 0
    codec = stream.codec_context
    prefix, last_byte, suspects = length_prefix(codec), None, []
    for number, packet in enumerate(packets_of(container, stream)):
        if number == MAX_FRAMES:
            raise _too_long(path)
        pts = NO_TIME if packet.pts is None else packet.pts
        dts = NO_TIME if packet.dts is None else packet.dts
        hidden, setup = is_never_shown(codec, packet), has_setup(packet)
        sizes = packet.pos or 0, packet.size, recovery_frames(codec, packet)
        flags = packet.is_keyframe, hidden, packet.is_corrupt, setup
        rows += PACKET_ROW.pack(pts, dts, *sizes, *flags)
        # Damage to a packet's head began in the one before, unless it is of zeros and that is not.
        data = memoryview(packet)
        if number and has_broken_head(data, prefix) and (any(data[:prefix]) or last_byte == 0):
            suspects.append(number - 1)
        last_byte = data[-1]
        if pts > last_pts and not hidden:
            last_pts, last_duration = pts, packet.duration or 0
    packets = np.frombuffer(rows, PACKET)
    packets["damaged"][suspects] = True
    return packets, last_duration


def _has_unique_pts(packets: np.ndarray) -> bool:
    """False where timestamps are missing, repeat or start again, as in joined recordings."""
    pts = packets["pts"][~packets["hidden"]]
    key_pts = packets["pts"][packets["key"]]
    return bool(
        NO_TIME not in packets["pts"]
        and np.diff(np.sort(pts)).all()
        and (np.diff(key_pts) > 0).all()
    )


def _pts_tell_time(packets: np.ndarray) -> bool:
    """A few may repeat, but they must not start again."""
    shown = ~packets["hidden"]
    pts, is_key = packets["pts"][shown], packets["key"][shown]
    return bool(
        NO_TIME not in pts
        and 2 * len(np.unique(pts)) > len(pts)
        and (pts == np.maximum.accumulate(pts))[is_key].all()
    )


def _keys_lie(reopen: Reopen) -> bool:
    """Some writers mark every packet as a key."""
    with reopen() as (container, stream):
        packets = [*islice(packets_of(container, stream), 4), None]
        return any(f and not f.key_frame for packet in packets for _, f in decode(stream, packet))


def _keys(packets: np.ndarray, frames: np.ndarray) -> np.ndarray:
    keys = np.zeros(len(packets), KEY)
    keys["packet"], keys["frame"] = packets, frames
    return keys


def _order_by_time(packets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The packet of each frame, and the keys."""
    pts, marked = packets["pts"], np.flatnonzero(packets["key"])
    # What comes before the first key frame, in the file or on screen, lacks its references.
    first = marked[0]
    shown = first + np.flatnonzero(~packets["hidden"][first:] & (pts[first:] >= pts[first]))
    frames = shown[np.argsort(pts[shown])]
    return frames, _keys(marked, np.searchsorted(pts[frames], pts[marked]))


def _without_stranded_frames(frame_packets: np.ndarray, packets: np.ndarray) -> np.ndarray:
    """An MPEG stream may stop anywhere. End it at the first B-frame that never arrived."""
    pts = packets["pts"][frame_packets]
    steps, may_be_stranded = np.diff(pts), pts[1:] > packets["dts"][-1]
    if may_be_stranded.all():
        return frame_packets
    gaps = np.flatnonzero(steps > 1.5 * steps[~may_be_stranded].max())
    return frame_packets[: gaps[0] + 1] if len(gaps) else frame_packets


def _order_by_decoding(
    path: Path, reopen: Reopen, packets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Decode the whole file once, and see which packet each frame comes from."""
    marked, all_marked = np.flatnonzero(packets["key"]), packets["key"].all()
    order, starts = array("q"), array("q", [0])
    failures: list[tuple[int, int, int]] = []  # a place in the order, a packet and the next key
    resume = marked[0]
    with reopen() as (container, stream):
        for number, packet in enumerate(chain(packets_of(container, stream), [None])):
            if number < resume:
                continue
            is_damaged = packet is not None and packets["damaged"][number]
            for source, frame in [(number, None)] if is_damaged else decode(stream, packet, number):
                if frame is None:
                    resume = next(iter(marked[marked > number]), len(packets))
                    failures.append((len(order), number, resume))
                    stream.codec_context.flush_buffers()
                    continue
                # Xvid marks stubs as keys, too.
                is_false = not frame.key_frame if all_marked else is_predicted(frame)
                is_key = packets["key"][source] and (
                    not is_false or packets["recovery"][source] > 0
                )
                if is_key and source > marked[0]:
                    starts.append(len(order))
                order.append(source)
    frames = np.array(order, dtype=np.int64)
    if len(np.unique(frames)) < len(frames):
        raise VideoError(f"{path}: a packet holds several frames; encode the video again")
    if not len(frames):
        raise _no_picture(path)
    keys = _keys(np.r_[marked[0], frames[starts[1:]]], np.array(starts))
    for place, failed, key in reversed(failures):
        around = np.arange(len(packets))[max(failed - MAX_REORDER, marked[0]) : key + MAX_REORDER]
        unseen = np.setdiff1d(around[~packets["hidden"][around]], frames)
        packets["damaged"][unseen[unseen < key]] = True
        keys["frame"][1:][keys["frame"][1:] >= place] += len(unseen)
        frames = np.insert(frames, place, unseen)
    return frames, keys


def _after_intra_refresh(
    reopen: Reopen, packets: np.ndarray, frames: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """Moves each key that builds its picture bit by bit to where that picture is surely whole.

    FFmpeg drops one that is numbered 0 if it starts there, and then takes the smear for whole. So
    the next key has to have done its work, too. Returns the frames from the first whole one on.
    """
    recovery = packets["recovery"][keys["packet"]].clip(0)
    whole = np.r_[keys["frame"] + recovery, len(frames)]
    serves = np.where(recovery > 0, whole[1:], whole[:-1])
    first = 0
    if recovery[0]:
        start = int(keys["packet"][0])
        with reopen(strict=True) as (container, stream):
            if (0, None) in decode(
                stream, next(islice(packets_of(container, stream), start, None))
            ):
                first = serves[0]
        with reopen() as (container, stream):
            rest = islice(enumerate(chain(packets_of(container, stream), [None])), start, None)
            shown = next((s for n, p in rest for s, frame in decode(stream, p, n) if frame), LOST)
        first = max(first, np.r_[np.flatnonzero(frames == shown), len(frames)][0])
    keys["frame"] = (np.minimum.accumulate(serves[::-1])[::-1] - first).clip(0)
    keys["frame"][0] = 0
    return frames[first:]


def _with_lost_frames(
    path: Path,
    packets: np.ndarray,
    frames: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    end: float,
    may_lack_packets: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Marks the frames that depend on damage, and fills the gaps near them with `LOST` ones."""
    numbers, damaged = np.arange(len(frames)), np.flatnonzero(packets["damaged"])
    key = keys[np.searchsorted(keys["frame"], numbers, "right") - 1]
    depends = damaged.searchsorted(key["packet"]) < damaged.searchsorted(frames, "right")
    is_lost = (
        np.maximum.accumulate(np.where(depends, numbers, -1)) >= key["frame"]
    )  # to the next key
    is_near = np.convolve(is_lost, np.ones(2 * MAX_REORDER + 1))[MAX_REORDER:-MAX_REORDER] > 0
    edges = np.r_[times, max(end, times[-1] + 1)]
    counts = 1 + missing_after(edges) * np.r_[is_near[:-1] & may_lack_packets, True]
    if counts.sum() > MAX_FRAMES:
        raise _too_long(path)
    places = np.r_[0, counts.cumsum()]
    filled = np.full(places[-1], LOST)
    filled[places[:-1]] = np.where(is_lost, LOST, frames)
    keys["frame"] = places[keys["frame"].clip(max=len(frames))]
    return filled, np.interp(np.arange(len(filled)), places, edges).round().astype(np.int64)
