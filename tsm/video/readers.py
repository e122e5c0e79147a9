"""Chooses the reader for a video file, a folder of images or a prepared file."""

import os
from pathlib import Path

import numpy as np

from tsm.config import Decoder, require_choice
from tsm.errors import ArgumentTypeError, VideoError
from tsm.video.video import PREPARED_SUFFIX, Video


def open_video(path: str | os.PathLike[str], *, decoder: Decoder = "pyav") -> Video:
    """Open a local video file with `decoder`, a folder of numbered frames, or a prepared file."""
    require_choice("decoder", decoder, Decoder)
    return open_reader(local_path(path), decoder)


def open_timed(
    path: str | os.PathLike[str], decoder: Decoder = "pyav"
) -> tuple[Video, np.ndarray, float]:
    """A video, the time of each frame and its duration."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"video must be a file's path here, not {type(path).__name__}")
    video = open_video(path, decoder=decoder)
    if video.times is None or video.duration is None:
        raise VideoError(f"{path}: a folder of frames has no times; make a video file of it")
    return video, video.times, video.duration


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path) and not os.path.lexists(path):
        raise VideoError(
            f"{path}: only `tsm stream` and `tsm watch` read a URL; download or record the video"
        )
    return Path(path)


def open_reader(path: Path, decoder: Decoder, index_folder: Path | None = None) -> Video:
    """Indexes that are slow to build are kept in `index_folder`, for any process to find."""
    path = path.absolute()
    # Each reader imports a slow library of its own, so only the one in use is loaded.
    try:
        if path.is_dir():
            from tsm.video.frame_folder import FrameFolder

            return FrameFolder(path)
        if path.suffix == PREPARED_SUFFIX:
            from tsm.video.prepared_video import PreparedVideo

            return PreparedVideo(path)
        if decoder == "decord":
            from tsm.video.decord_video import DecordVideo

            return DecordVideo(path, index_folder)
        if decoder == "nvdec":
            from tsm.video.nvdec_video import NvdecVideo

            return NvdecVideo(path, index_folder)
        from tsm.video.pyav_video import PyAVVideo

        return PyAVVideo(path, index_folder)
    except OSError as error:
        raise VideoError(f"{path}: {error.strerror}") from error
