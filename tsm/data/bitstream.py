"""The few facts about coded pictures that the reader needs and FFmpeg does not report."""

import re

import av
from av.video.codeccontext import VideoCodecContext

H264_IDR = 5
H264_START_CODE_AND_IDR = re.compile(b"\x00\x00\x01[\x25\x45\x65]")
INTERLACED_FIELD_ORDERS = range(2, 6)
LARGEST_MPEG4_STUB = 8
VP8_SHOW_FRAME = 0x10


def is_never_shown(codec: VideoCodecContext, packet: av.Packet) -> bool:
    return packet.is_discard or (codec.name == "vp8" and not memoryview(packet)[0] & VP8_SHOW_FRAME)


def is_open_h264_key(codec: VideoCodecContext, packet: av.Packet) -> bool:
    """Whether this is an H.264 key frame that later packets may refer past: not an IDR frame."""
    if not packet.is_keyframe or codec.name != "h264":
        return False
    data, avcc = memoryview(packet), codec.extradata or b""
    if len(avcc) < 5 or avcc[0] != 1:
        return not H264_START_CODE_AND_IDR.search(data)
    prefix = (avcc[4] & 3) + 1
    while len(data) > prefix and data[prefix] & 0x1F != H264_IDR:
        data = data[prefix + int.from_bytes(data[:prefix]) :]
    return len(data) <= prefix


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
