"""The few facts about coded pictures that the reader needs and FFmpeg does not report."""

from collections.abc import Iterator

import av
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType

H264_SLICE, H264_IDR, H264_SEI = 1, 5, 6
SEI_RECOVERY_POINT = 6
CLOSED = -1
# Side data that sets a decoder up, and arrives with one packet for all that follow.
SETUP = ("palette", "new_extradata")
INTERLACED_FIELD_ORDERS = range(2, 6)
LARGEST_MPEG4_STUB = 8
VP8_SHOW_FRAME = 0x10


def is_never_shown(codec: VideoCodecContext, packet: av.Packet) -> bool:
    return packet.is_discard or (codec.name == "vp8" and not memoryview(packet)[0] & VP8_SHOW_FRAME)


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
    for unit in _h264_units(bytes(packet), codec.extradata or b""):
        if (kind := unit[0] & 0x1F) in (H264_SLICE, H264_IDR):
            return CLOSED if kind == H264_IDR else frames
        if kind == H264_SEI:
            frames = frames or _recovery_count(unit[1:].replace(b"\0\0\3", b"\0\0"))
    return frames


def _h264_units(data: bytes, avcc: bytes) -> Iterator[bytes]:
    if len(avcc) < 5 or avcc[0] != 1:
        yield from filter(None, data.split(b"\0\0\1")[1:])
        return
    prefix, start = (avcc[4] & 3) + 1, 0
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
