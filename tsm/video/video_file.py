"""Opening a local file with FFmpeg, and nothing but that file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from tsm.errors import VideoError
from tsm.video.bitstream import has_hole
from tsm.video.rgb import crop_exactly
from tsm.video.video import MAX_PIXELS, check_frame_size, require_file

# FFmpeg picks a format by content, and playlists and the like would make it open other files and
# URLs. These formats refer to nothing outside themselves.
SELF_CONTAINED_FORMATS = (
    "asf,avi,dv,flv,gif,h264,hevc,ivf,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg,yuv4mpegpipe"
)
# FFmpeg takes Motion JPEG for a photo and the reverse, so here the name has to tell.
MOTION_JPEG_FORMATS = dict.fromkeys((".mjpeg", ".mjpg"), ",jpeg_pipe,mjpeg,mpjpeg")
# PyAV 18 refuses a file whose title is not UTF-8 unless told otherwise; 19 has no such option.
ANY_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}


@contextmanager
def open_stream(
    path: Path, *, strict: bool = True, by_table: bool = False, hardware: HWAccel | None = None
) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open the first video stream. An FFmpeg error inside the block becomes a `VideoError`.

    A `strict` decoder raises on damage, where another would paint over it. An AVI that is read
    `by_table` finds its packets through the table at its end, and not by their own headers.
    """
    require_file(path)
    options = {
        "format_whitelist": SELF_CONTAINED_FORMATS
        + MOTION_JPEG_FORMATS.get(path.suffix.lower(), ""),
        "protocol_whitelist": "file",
        **({"fflags": "+sortdts"} if by_table else {}),
    }
    try:
        container = av.open(
            f"file:{path}", container_options=options, hwaccel=hardware, **ANY_METADATA
        )
    except av.FFmpegError as error:
        cause = error.strerror if isinstance(error, OSError) else "not a video, or cut short"
        raise VideoError(f"{path}: {cause}") from error
    try:
        with container:
            stream = _picture_stream(path, container)
            codec = stream.codec_context
            check_frame_size(path, codec.width, codec.height)
            # Loader workers already fill the cores.
            codec.thread_count = 1
            crop_exactly(stream)
            # The size may change midway. FFmpeg counts a row's padding too, hence the slack.
            codec.options = {"max_pixels": str(MAX_PIXELS + MAX_PIXELS // 8)}
            if strict:
                codec.options["err_detect"] = "explode"
            yield container, stream
    except av.FFmpegError as error:
        raise VideoError(f"{path}: the video is damaged ({error.strerror})") from error


def _picture_stream(path: Path, container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if stream.disposition & Disposition.attached_pic:
            continue
        if stream.codec_context is None:
            raise VideoError(f"{path}: PyAV has no decoder for the video's codec")
        return stream
    raise VideoError(f"{path}: the file holds no picture")


def packets_of(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    """The packets from here on, without the empty ones, which would end the decoding."""
    with suppress(IndexError):  # of PyAV, after the last packet, if a stream has turned up midway
        yield from (packet for packet in container.demux(stream) if packet.size)


def decode(
    stream: VideoStream, packet: av.Packet | None, number: int = 0
) -> list[tuple[int, av.VideoFrame | None]]:
    """Decode packet `number`, or drain on None. Each frame comes with its own packet's number.

    None stands for the frame of a packet that is damaged.
    """
    if packet is not None:
        # Decoders carry a packet's pts to its frame, however they reorder.
        packet.pts = packet.dts = number
        if has_hole(stream.codec_context, packet):
            return [(number, None)]
    try:
        frames = stream.codec_context.decode(packet)
    except av.FFmpegError:
        return [] if packet is None else [(number, None)]
    return [(frame.pts, frame) for frame in frames if frame.pts is not None]
