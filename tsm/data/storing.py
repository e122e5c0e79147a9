"""Keeps every core at work while videos become JPEGs, whether they are many or one."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import partial

import numpy as np
from torch.utils.data import get_worker_info

from tsm.config import Decoder
from tsm.data.workers import Item, Result, map_unordered
from tsm.video.prepared_video import MAX_WAITING, Encoding, require_same_size
from tsm.video.video import Video

LONG_BYTES = 10**7  # about 20 s of HD video
# More threads would queue for the interpreter. Less work would not repay starting processes.
MOST_THREADS, LEAST_EFFORT = 8, 5 * 10**9
STRETCH = 120


def map_videos(
    work: Callable[[Item], Result], sizes: Mapping[Item, int], workers: int | None, decoder: Decoder
) -> Iterator[tuple[Item, Result]]:
    """The largest first, so that no core is left alone with one at the end.

    Those stay in this process that need the GPU, or workers of their own.
    """
    videos = sorted(sizes, key=sizes.__getitem__, reverse=True)
    least = LONG_BYTES if decoder == "nvdec" else max(LONG_BYTES, sum(sizes.values()) / 3)
    own = sum(size >= least for size in sizes.values())
    yield from map_unordered(work, videos[:own], 0)
    yield from map_unordered(work, videos[own:], workers)


def jpegs_of(
    video: Video, encoding: Encoding, indices: np.ndarray, skip_damage: bool = False
) -> Iterator[tuple[int, bytes]]:
    """As `encoding.jpegs`, but processes take the place of many threads."""
    cores, wanted = video.threads, np.unique(indices).tolist()
    repays = cores > MOST_THREADS and not get_worker_info() and video.effort(wanted) >= LEAST_EFFORT
    stretches = video.stretches(wanted, STRETCH) if repays else []
    # A process hands over a whole stretch, which may be all of a file that cannot seek.
    if not stretches or max(map(len, stretches)) > MAX_WAITING:
        yield from encoding.jpegs(video, indices, skip_damage)
        return
    work, first = partial(_encode, video, encoding, skip_damage), b""
    for _, part in map_unordered(work, stretches, cores, in_order=True):
        for index, jpeg in part:
            require_same_size(video, first := first or jpeg, jpeg)
            yield index, jpeg


def _encode(
    video: Video, encoding: Encoding, skip_damage: bool, stretch: list[int]
) -> list[tuple[int, bytes]]:
    alone = copy(video)
    alone.threads = 1
    return list(encoding.jpegs(alone, np.array(stretch), skip_damage))
