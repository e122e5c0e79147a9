"""Opening a local file with FFmpeg, and nothing but that file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from tsm.errors import VideoError

# FFmpeg picks a format by content, and playlists and the like would make it open other files and
# URLs. These formats refer to nothing outside themselves.
SELF_CONTAINED_FORMATS = (
    "asf,avi,dv,flv,gif,h264,hevc,ivf,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg,yuv4mpegpipe"
)


@contextmanager
def open_stream(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Open the first video stream. An FFmpeg error inside the block becomes a `VideoError`."""
    if not path.is_file():
        problem = "not a regular file" if path.exists() else "no such file or folder"
        raise VideoError(f"{path}: {problem}")
    if path.stat().st_size == 0:
        raise VideoError(f"{path}: the file is empty")
    try:
        container = av.open(
            f"file:{path}",
            container_options={
                "format_whitelist": SELF_CONTAINED_FORMATS,
                "protocol_whitelist": "file",
            },
            metadata_errors="ignore",
        )
    except av.FFmpegError as error:
        cause = error.strerror if isinstance(error, OSError) else "not a video, or cut short"
        raise VideoError(f"{path}: {cause}") from error
    try:
        with container:
            yield container, _picture_stream(path, container)
    except av.FFmpegError as error:
        raise VideoError(f"{path}: the video is damaged ({error.strerror})") from error


def _picture_stream(path: Path, container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if stream.disposition & Disposition.attached_pic:
            continue
        if stream.codec_context is None:
            raise VideoError(f"{path}: PyAV has no decoder for the video's codec")
        # Loader workers already fill the cores.
        stream.codec_context.thread_count = 1
        # By default a decoder paints over damage and reports nothing.
        stream.codec_context.options = {"err_detect": "explode"}
        return stream
    raise VideoError(f"{path}: the file holds no picture")


def packets_of(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    """The packets from here on, without the empty ones, which would end the decoding."""
    return (packet for packet in container.demux(stream) if packet.size)
