"""The decord reader, for the plain files that decord gets right."""

from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from av.codec.context import Flags

from tsm.errors import TSMError, VideoError
from tsm.video.packet_index import LOST, PacketIndex
from tsm.video.pyav_video import PyAVVideo
from tsm.video.rgb import display_matrix
from tsm.video.video_file import open_stream

FORMATS = {"avi", "matroska", "mov"}
CODECS = {"h264", "mjpeg", "mpeg4", "vp8", "vp9"}


class DecordVideo(PyAVVideo):
    """PyAV indexes the file, and decord serves `read`."""

    def __init__(self, path: Path, index_folder: Path | None = None) -> None:
        _import_decord()
        super().__init__(path, index_folder)
        if weakness := _known_weakness(path, self._index):
            raise self._refusal(weakness)

    def _decode(self, indices: list[int]) -> torch.Tensor:
        if self._index.by_table or LOST in self._index.frame_packets:
            raise self._refusal("a damaged video")
        decord = _import_decord()
        try:
            # One reader a read: a kept one decodes ahead without bound, and hangs after a fork.
            reader = decord.VideoReader(str(self.path), num_threads=1)
            if len(reader) != len(self):
                raise self._refusal("a video with hidden frames")
            return torch.from_numpy(reader.get_batch(indices).asnumpy())
        except (decord.DECORDError, RuntimeError, UnicodeError) as error:
            raise self._refusal("this file") from error

    def _refusal(self, what: str) -> VideoError:
        return VideoError(f"{self.path}: decord cannot read {what} exactly; use the decoder 'pyav'")


def _import_decord() -> ModuleType:
    try:
        import decord
    except ImportError as error:
        raise TSMError(
            "decord is not installed: run `pip install decord`, or use the decoder 'pyav'"
        ) from error
    return decord


def _known_weakness(path: Path, index: PacketIndex) -> str | None:
    """What about this file makes decord return wrong frames without a word, if anything."""
    with open_stream(path, strict=False) as (container, stream):
        format_name = container.format.name.split(",")[0]
        codec = stream.codec_context.codec.canonical_name
        if format_name not in FORMATS:
            return f"the {format_name} format"
        if codec not in CODECS:
            return f"the {codec} codec"
        if index.is_hdr:
            return "HDR video"
        if not index.timed:
            return "a video whose timestamps do not give its order"
        if not index.strict or not np.array_equal(index.keys["frame"], index.keys["packet"]):
            return "a trimmed video or one with open GOPs"
        stream.codec_context.flags &= ~Flags.unaligned  # as decord decodes
        first_frame = next(container.decode(stream), None)
        if first_frame is None:
            return "this file"
        if first_frame.width != index.width:
            return "a video that is cropped at the left"
        a, b, c, d = display_matrix(first_frame)
        is_mirrored, is_turned = a * d < b * c, b != 0 or a < 0
        if is_mirrored or (is_turned and format_name != "mov"):
            return "this video's orientation"
    return None
