"""The harm to a file that FFmpeg passes over in silence: a missing end, and lost packets."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

# These have no table of their packets, so damage takes some away, or changes their times.
LOSING_FORMATS = ("flv", "matroska", "mpegts")
FLV_TAGS = (8, 9, 18)  # sound, picture and script
TRANSPORT_LAYOUTS = ((188, 0), (192, 4), (204, 0))  # a packet's size, and its header's place
GIF_TRAILER = b"\x00;"
MATROSKA_SEGMENT, MATROSKA_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
MATROSKA_SIMPLE_BLOCK = b"\xa3"
# What else a cluster may hold. The elements around clusters have IDs of four bytes.
MATROSKA_CLUSTER_PARTS = (
    b"\xa0",
    b"\xa7",
    b"\xab",
    b"\xaf",
    b"\xbf",
    b"\xe7",
    b"\xec",
    b"\x58\x54",
)
# No decoder shows a frame further than this from its packet's place.
MAX_REORDER = 16


def is_cut(path: Path, container: InputContainer, stream: VideoStream, packets: int) -> bool:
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
    return "matroska" in formats and (_segment_end(head) or 0) > size


def mark_damage(path: Path, container: InputContainer, packets: np.ndarray) -> float:
    """Sets `damaged` on the packets before a loss. Returns the last pts of a lost end, or 0."""
    damaged, pts, positions = packets["damaged"], packets["pts"], packets["pos"]
    name, end = container.format.name.split(",")[0], 0.0
    if name == "mpegts":
        damaged[1:] |= damaged[:-1].copy()  # FFmpeg flags the packet before the broken one
    # A gap in time alone may be a variable frame rate, so the bytes around it have to decide.
    with (
        suppress(OSError),  # some network drives cannot be mapped
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if name == "mov" and (share := _readable_share_of_fragments(data)):
            damaged[-1], end = True, pts[0] + (pts.max() - pts[0]) / share
        elif name in ("flv", "mpegts"):
            is_chain = _is_flv_chain if name == "flv" else _is_transport_chain
            for i in np.flatnonzero(missing_after(packets["dts"])).tolist():
                start, stop = positions[i : i + 2].tolist()
                damaged[i] |= 0 < start < stop and not is_chain(data, start, stop)
        elif name == "matroska":
            end = (container.duration or 0) / av.time_base / (container.streams[0].time_base or 1)
            gaps = missing_after(np.r_[np.sort(pts), end])
            for position in _matroska_breaks(data) if gaps.any() else ():
                i = max(int(positions.searchsorted(position)) - 1, 0)
                damaged[i] |= gaps[max(i - MAX_REORDER, 0) : i + MAX_REORDER].any()
    if damaged.any() and name in LOSING_FORMATS and len(packets) > 2:
        # A timestamp that is far from both its neighbours was hit itself.
        steps = np.abs(np.diff(pts.astype(float)))
        is_far = steps > 4 * MAX_REORDER * np.median(steps)
        for hit in 1 + np.flatnonzero(is_far[:-1] & is_far[1:]):
            damaged[hit - 1 : hit + 1] = True
            packets[["pts", "key", "hidden"]][hit] = pts[hit - 1], False, True
    return end if damaged[-1] else 0


def missing_after(times: np.ndarray) -> np.ndarray:
    """How many more frames would fit in after each of the rising `times` but the last."""
    steps = np.diff(times.astype(float)).clip(0)
    usual = steps[steps <= 1.5 * np.median(steps)].mean() if len(steps) else 0
    return (np.rint(steps / max(usual, 1)) - 1).clip(0, 2**31).astype(np.int64)


def _readable_share_of_fragments(data: mmap.mmap) -> float | None:
    """FFmpeg stops at the first broken box of a fragmented MP4. None if it misses nothing."""
    start, is_fragmented = 0, False
    while (name := data[start + 4 : start + 8]).strip().isalnum():
        size = int.from_bytes(data[start : start + 4])
        size = int.from_bytes(data[start + 8 : start + 16]) if size == 1 else size
        if not 8 <= size <= len(data) - start:
            break
        start, is_fragmented = start + size, is_fragmented or name == b"moof"
    return start / len(data) if is_fragmented and data.find(b"mfhd", start + 16) > 0 else None


def _is_flv_chain(data: mmap.mmap, start: int, stop: int) -> bool:
    """Whether the tags from one packet on lead to the next."""
    while start < stop and data[start] in FLV_TAGS:
        start += 15 + int.from_bytes(data[start + 1 : start + 4])
    return start == stop


def _is_transport_chain(data: mmap.mmap, start: int, stop: int) -> bool:
    """Whether the stream's transport packets count up from one of its frames to the next."""
    for size, offset in TRANSPORT_LAYOUTS:
        heads = [int.from_bytes(data[i : i + 4]) for i in range(start + offset, stop + 5, size)]
        if (stop - start) % size == 0 and all(head >> 24 == 0x47 for head in heads):
            own = [head & 15 for head in heads if not (head ^ heads[0]) & 0x1FFF00]
            return bool((np.diff(own) % 16 <= 1).all())
    return False


def _matroska_breaks(data: mmap.mmap) -> Iterator[int]:
    """Where the chain of elements breaks off. FFmpeg then goes on with the next cluster."""
    start, stop = 0, _segment_end(data[:256]) or len(data)
    while 0 <= start < stop:
        name, body, end = _element(data, start)
        is_block = name == MATROSKA_SIMPLE_BLOCK and data[body : body + 1] > b"\x40"
        is_known = is_block or name in MATROSKA_CLUSTER_PARTS or len(name) == 4
        if name in (MATROSKA_SEGMENT, MATROSKA_CLUSTER):
            start = body
        elif is_known and end and end <= stop:
            start = end
        else:
            yield start
            start = data.find(MATROSKA_CLUSTER, start + 1)


def _segment_end(head: bytes) -> int | None:
    return _element(head, head.index(MATROSKA_SEGMENT))[2] if MATROSKA_SEGMENT in head else None


def _element(data: bytes | mmap.mmap, start: int) -> tuple[bytes, int, int | None]:
    """The ID of a Matroska element, and where its body starts and, if it says so, ends."""
    head = data[start : start + 18].ljust(18, b"\0")
    split = 9 - head[0].bit_length()
    width = 9 - head[split].bit_length()
    body, unknown = start + split + width, (1 << 7 * width) - 1
    size = int.from_bytes(head[split : split + width]) & unknown
    return head[:split], body, None if size == unknown else body + size
