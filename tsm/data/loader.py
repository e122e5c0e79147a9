"""Decodes plans into batches: many videos in worker processes, or one long video in threads."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from tsm.config import Decoder
from tsm.data.batch import Batch, Clip, pack
from tsm.data.cache import Cache
from tsm.data.plans import Plan, Stretch
from tsm.data.preprocessing import Preprocessing
from tsm.data.skipping import Failure
from tsm.data.workers import start_steadfast, threads_for
from tsm.device import as_current
from tsm.errors import TSMError, VideoError
from tsm.files import scratch_folder
from tsm.video.readers import open_reader
from tsm.video.video import Video

STRETCH_FRAMES, MAX_WAITING = 8, 64  # of a thread


class Decoding:
    """Opens plans' videos. With `shares`, workers keep the indexes of long ones for each other."""

    def __init__(self, decoder: Decoder = "pyav", shares: bool = True, threads: int = 1) -> None:
        self._decoder, self._threads = decoder, threads
        self.cache: Cache | None = None
        weakref.finalize(self, (ending := ExitStack()).close)
        self._index_folder = ending.enter_context(scratch_folder()) if shares else None

    def open(self, video: Path | Video) -> Video:
        if isinstance(video, Video):
            return video
        return self.cache.open(video, self.open_source) if self.cache else self.open_source(video)

    def open_source(self, path: Path) -> Video:
        video = open_reader(path, self._decoder, self._index_folder)
        video.threads = self._threads
        return video

    def __call__(self, plan: Plan) -> Iterator[Clip]:
        return plan.cut(self.open(plan.video))


class Loaded(NamedTuple):
    batch: Batch | None
    """None if nothing could be read."""
    outcomes: list[int | Failure]
    """For each plan, how many clips it gave, or why it gave none."""


class Loader:
    """Yields an item for each list of plans, and steps over the videos that raise `tolerated`.

    With `refill`, other clips of a batch take the place of unreadable ones. It is for training,
    where a short batch would upset BatchNorm and make cuDNN tune its kernels again.
    """

    def __init__(
        self,
        batches: Iterable[Sequence[Plan]],
        decoding: Decoding,
        device: torch.device,
        workers: int,
        *,
        refill: bool = False,
        tolerated: type[TSMError] = VideoError,
    ) -> None:
        self._loader = DataLoader(
            _Work(decoding, refill, tolerated),
            batch_size=None,
            sampler=batches,
            collate_fn=_as_it_is,
            num_workers=workers,
            # Training makes a single pass, but validation one in each epoch.
            persistent_workers=workers > 0 and not refill,
            pin_memory=workers > 0 and device.type == "cuda",
            # With the global generator, dropout would depend on how often workers are started.
            generator=torch.Generator(),
        )

    def __iter__(self) -> Iterator[Loaded]:
        for loaded in start_steadfast(self._loader):
            if isinstance(loaded, TSMError):
                raise loaded
            yield loaded


class _Work(Dataset[Loaded | TSMError]):
    """It returns an error, since DataLoader would bury a raised one in the worker's traceback."""

    def __init__(self, decoding: Decoding, refill: bool, tolerated: type[TSMError]) -> None:
        self._decoding, self._refill, self._tolerated = decoding, refill, tolerated

    def __getitem__(self, plans: Sequence[Plan]) -> Loaded | TSMError:
        clips: list[Clip] = []
        outcomes: list[int | Failure] = []
        try:
            for plan in plans:
                try:
                    clips += (cut := list(self._decoding(plan)))
                    outcomes.append(len(cut))
                except self._tolerated as error:
                    outcomes.append(Failure((str(plan.video), plan.start, plan.end), str(error)))
            if self._refill:
                clips = list(islice(cycle(clips), len(plans)))
            return Loaded(pack(clips) if clips else None, outcomes)
        except TSMError as error:
            return error


def _as_it_is(loaded: object) -> object:
    return loaded


def load_recording(
    video: Video, numbers: list[int], steps: Preprocessing, device: torch.device
) -> Iterator[Batch]:
    """The frames at ascending `numbers`, each as a clip. Threads share them out at key frames."""

    def cut(reader: Video, part: list[int]) -> Iterator[Clip]:
        return Stretch(reader, steps, numbers=part).cut(reader)

    video.threads = threads_for(1, None)
    with as_current(device):
        clips = video.share_out(cut, numbers, STRETCH_FRAMES, MAX_WAITING)
    while batch := list(islice(clips, STRETCH_FRAMES)):
        yield pack(batch, pinned=device.type == "cuda")
