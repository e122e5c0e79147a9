"""Decodes a command's only video while its network is still being imported and built."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from tsm.checkpoints.model_file import read_info
from tsm.data.batch import Clip
from tsm.data.loader import Decoding
from tsm.data.plans import Plan, Views
from tsm.data.preprocessing import Preprocessing
from tsm.data.workers import threads_for
from tsm.errors import TSMError
from tsm.video.video import has_video_suffix


class HeadStart(Decoding):
    """Stands for the path of a video file, whose views a thread has begun to decode."""

    def __init__(self, video: str, steps: Preprocessing) -> None:
        super().__init__(shares=False, threads=threads_for(1, None))
        self._name, self._plan = video, Views(Path(video), steps)
        self._clips: Future[list[Clip]] = Future()
        # It is opened here, as two threads that import can lock each other out.
        clips = super().__call__(self._plan)
        threading.Thread(target=self._collect, args=(clips,), daemon=True).start()

    def __fspath__(self) -> str:
        return self._name

    __str__ = __fspath__

    def __call__(self, plan: Plan) -> Iterator[Clip]:
        return iter(self._clips.result()) if plan == self._plan else super().__call__(plan)

    def _collect(self, clips: Iterator[Clip]) -> None:
        try:
            self._clips.set_result(list(clips))
        except Exception as error:  # raised again in the thread that takes the clips
            self._clips.set_exception(error)


def with_head_start(videos: Sequence[str], model: str) -> Sequence[str | HeadStart]:
    """For `predict_many` of the model at that path. Many videos are left to its workers."""
    with suppress(TSMError, OSError):  # for the command itself to meet and explain
        if len(videos) == 1 and has_video_suffix(videos[0]) and Path(videos[0]).is_file():
            return [HeadStart(videos[0], read_info(Path(model)).preprocessing)]
    return videos
