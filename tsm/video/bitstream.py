"""The few facts about coded pictures that the reader needs and FFmpeg does not report."""

from collections.abc import Iterator
from typing import Final

import av
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType

UNIT_CODECS = ("h264", "hevc")
HOLE = bytes(32)  # their encoders break up any three zeros
H264_SLICE, H264_IDR, H264_SEI = 1, 5, 6
SEI_RECOVERY_POINT = 6
CLOSED = -1
# Side data that sets a decoder up, and arrives with one packet for all that follow.
SETUP: Final = ("palette", "new_extradata")
INTERLACED_FIELD_ORDERS = range(2, 6)
LARGEST_MPEG4_STUB = 8
VP8_SHOW_FRAME = 0x10


def is_never_shown(codec: VideoCodecContext, packet: av.Packet) -> bool:
    return packet.is_discard or (codec.name == "vp8" and not memoryview(packet)[0] & VP8_SHOW_FRAME)


def has_setup(packet: av.Packet) -> bool:
    for side_data in packet.iter_sidedata():
        # Names are slow to look up, and every packet of a transport stream has a byte of its own.
        if side_data.data_size > 1 and side_data.data_type in SETUP:
            return True
    return False


def length_prefix(codec: VideoCodecContext) -> int:
    """The bytes that give the length of each H.264 or HEVC unit, or 0 if start codes part them."""
    setup, place = codec.extradata or b"", 4 if codec.name == "h264" else 21
    has_lengths = codec.name in UNIT_CODECS and len(setup) > place and setup[0] == 1
    return (setup[place] & 3) + 1 if has_lengths else 0


def has_broken_head(packet: memoryview, prefix: int) -> bool:
    """Whether the first unit has no possible length. Some writers put a start code there."""
    length = int.from_bytes(packet[:prefix])
    return bool(prefix) and not 0 < length < len(packet) and length >> 8 != 1


def has_hole(codec: VideoCodecContext, packet: av.Packet) -> bool:
    """Zeros in the middle of a unit, as a failed copy leaves them. They often decode."""
    # A look at every sixteenth byte clears most packets.
    if codec.name not in UNIT_CODECS or bytes(2) not in (data := bytes(packet))[:: len(HOLE) // 2]:
        return False
    return any(HOLE in unit.rstrip(b"\0") for unit in _units(data, length_prefix(codec)))


def is_predicted(frame: av.VideoFrame) -> bool:
    """Whether the decoder says that the frame builds on others. Some decoders never tell."""
    return not frame.key_frame and frame.pict_type not in (PictureType.NONE, PictureType.I)


def recovery_frames(codec: VideoCodecContext, packet: av.Packet) -> int:
    """How many frames after an H.264 key the picture is whole: more than 0 with intra refresh.

    `CLOSED` for any packet but such a key that later ones may refer past: one that is not IDR.
    """
    if not packet.is_keyframe or codec.name != "h264":
        return CLOSED
    frames = 0
    for unit in _units(bytes(packet), length_prefix(codec)):
        if (kind := unit[0] & 0x1F) in (H264_SLICE, H264_IDR):
            return CLOSED if kind == H264_IDR else frames
        if kind == H264_SEI:
            frames = frames or _recovery_count(unit[1:].replace(b"\0\0\3", b"\0\0"))
    return frames


def _units(data: bytes, prefix: int) -> Iterator[bytes]:
    if not prefix:
        yield from filter(None, data.split(b"\0\0\1")[1:])
        return
    start = 0
    while start + prefix < len(data) and (size := int.from_bytes(data[start : start + prefix])):
        yield data[start + prefix : (start := start + prefix + size)]


def _recovery_count(messages: bytes) -> int:
    while len(messages) > 2:
        # A message is a type, a size that goes on for as long as its bytes are 255, and a body.
        rest = messages[1:].lstrip(b"\xff")
        if messages[0] == SEI_RECOVERY_POINT:  # which opens with an Exp-Golomb number
            bits = int.from_bytes(rest[1:5].ljust(4, b"\0"))
            return max((bits >> max(2 * bits.bit_length() - 33, 0)) - 1, 0)
        messages = rest[1 + 255 * (len(messages) - 1 - len(rest)) + sum(rest[:1]) :]
    return 0


def has_one_frame_a_packet(codec: VideoCodecContext, smallest_packet: int) -> bool:
    if codec.name == "mpeg4":
        # Xvid writes a stub in place of a dropped or packed frame.
        return smallest_packet > LARGEST_MPEG4_STUB
    # Each field may have a packet of its own.
    return codec.name != "h264" or codec.field_order not in INTERLACED_FIELD_ORDERS


def can_skip_non_reference_frames(codec: VideoCodecContext) -> bool:
    if codec.name == "hevc":
        # With several temporal layers, a "non-reference" frame may serve the layers above it.
        hvcc = codec.extradata or b""
        return len(hvcc) > 21 and hvcc[0] == 1 and (hvcc[21] >> 3) & 7 == 1
    return codec.name in ("h264", "mpeg1video", "mpeg2video", "mpeg4")
