"""The default reader, with an NVIDIA GPU's video engines for long reads of HD video.

FFmpeg still parses the stream and orders the frames, so their numbers are the software reader's.
So are their pixels, since these codecs define each bit of a decoded picture.
"""

import ctypes
import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path

import av
import numpy as np
import torch
from av.codec.hwaccel import HWAccel
from av.video.reformatter import VideoReformatter
from torch.utils.data import get_worker_info

from tsm.errors import TSMError
from tsm.video.pyav_video import Cursor, Frames, PyAVVideo
from tsm.video.rgb import planar
from tsm.video.threads import Result, in_threads
from tsm.video.video import MAX_PIXELS, Video
from tsm.video.video_file import open_stream

log = logging.getLogger(__name__)

CODECS = "h264", "hevc", "vp9"
LAYOUTS = "yuv420p", "yuvj420p", "yuv420p10le"
DECODERS = 14  # two for each engine of the largest cards
# With less, the CPU is done before the decoders have started.
LEAST_PIXELS, LEAST_EFFORT = 1280 * 720, 10**9
BLOCKING_SYNC = 4  # of cuda.h: a thread that waits for a frame leaves its core to others


class NvdecVideo(PyAVVideo):
    def __init__(self, path: Path, index_folder: Path | None = None) -> None:
        _driver()
        super().__init__(path, index_folder)

    def share_out(
        self,
        work: Callable[[Video, list[int]], Iterator[Result]],
        indices: list[int],
        length: int,
        ahead: int,
    ) -> Iterator[Result]:
        if not (cursor := self._cursor_on_gpu(indices)):
            return super().share_out(work, indices, length, ahead)
        reader = partial(self._kept_open, cursor)
        stretches = self.stretches(indices, length)
        return in_threads(work, reader, stretches, max(self.threads, DECODERS), ahead)

    def _cursor_on_gpu(self, indices: list[int]) -> Callable[[PyAVVideo], Cursor] | None:
        """If the GPU is to decode. A forked worker cannot reach it."""
        index = self._index
        # Where decoding starts without all references, the GPU makes up others than the CPU.
        is_suited = index.strict and index.timed and index.width * index.height >= LEAST_PIXELS
        if not is_suited or get_worker_info() or self.effort(indices) < LEAST_EFFORT:
            return None
        with open_stream(self.path) as (_, stream):
            codec, layout = stream.codec_context.name, stream.codec_context.pix_fmt or ""
        if codec not in CODECS or layout not in LAYOUTS:
            return None
        context = _context(torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
        cursor = partial(_GpuCursor, context=context, layout=layout)
        # Grey H.264, for one, passes for 4:2:0 and comes out in false colours.
        with self._kept_open(cursor) as twin:
            found, expected = (
                dict(v.pictures([0], MAX_PIXELS, skip_damage=True)) for v in (twin, self)
            )
        if expected[0] is not None and np.array_equal(expected[0], np.asarray(found[0])):
            return cursor
        _say_that_the_cpu_helps(self.path)
        return None


class _GpuCursor(Cursor):
    """Frames stay on the GPU unless they are wanted. From the first in doubt, the CPU decodes."""

    def __init__(self, video: PyAVVideo, context: ctypes.c_void_p, layout: str) -> None:
        super().__init__(video)
        options: dict[str, object] = {"current_ctx": "1", "primary_ctx": "0"}
        self._hardware = HWAccel("cuda", options=options, is_hw_owned=True)
        self._context, self._layout = context, layout

    def _open(self) -> None:
        _driver().cuCtxPushCurrent_v2(self._context)  # which FFmpeg takes for its own
        try:
            super()._open()
        finally:
            _driver().cuCtxPopCurrent_v2(None)

    def frames(self, numbers: list[int]) -> Frames:
        done, reformatter = 0, VideoReformatter()
        if self._hardware:
            with closing(super().frames(numbers)) as frames:
                for number, frame in frames:
                    if frame is None or not self._is_usual(frame):
                        break
                    yield number, planar(frame, self._layout, reformatter)
                    done += 1
        if done < len(numbers):
            if self._hardware:
                _say_that_the_cpu_helps(self._path)
                self._hardware = None
                self.close()
            yield from super().frames(numbers[done:])

    def _is_usual(self, frame: av.VideoFrame) -> bool:
        """On the GPU, FFmpeg leaves a crop at the left or top undone."""
        size = self._index.width, self._index.height
        return frame.format.name == "cuda" and (frame.width, frame.height) == size


@cache
def _say_that_the_cpu_helps(path: Path) -> None:
    log.warning("The GPU cannot decode all of %s, so the CPU takes over.", path)


@cache
def _driver() -> ctypes.CDLL:
    try:
        ctypes.CDLL("libnvcuvid.so.1")
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise TSMError(
            f"the decoder nvdec needs Linux and an NVIDIA driver with its video library ({error}); "
            "in Docker, add video to NVIDIA_DRIVER_CAPABILITIES, or use the decoder pyav"
        ) from None


@cache
def _context(gpu: int) -> ctypes.c_void_p:
    """One for all decoders. In torch's own, starting one could break the capture of a graph."""
    driver, device, context = _driver(), ctypes.c_int(), ctypes.c_void_p()
    if error := (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), gpu)
        or driver.cuCtxCreate_v2(ctypes.byref(context), BLOCKING_SYNC, device)
        or driver.cuCtxPopCurrent_v2(None)
    ):
        raise TSMError(f"the decoder nvdec cannot open GPU {gpu} (CUDA error {error}); use pyav")
    return context
