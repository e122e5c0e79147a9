"""Takes whole videos through a network, each in all its views."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tsm.config import MAX_CLIP_VALUES, require, require_within
from tsm.data.loader import Decoding, Loaded, Loader
from tsm.data.plans import Views
from tsm.data.preprocessing import Preprocessing
from tsm.data.skipping import Failure
from tsm.data.workers import default_workers, explaining_deaths, threads_for
from tsm.errors import TSMError, VideoError
from tsm.inference.engine import check_finite
from tsm.inference.head_start import HeadStart
from tsm.stopwatch import waited_for
from tsm.video.in_memory import InMemory
from tsm.video.readers import local_path

BATCH_SIZE = 8
KEPT_BYTES = 2**29

Video = str | PathLike[str] | tuple[str | PathLike[str], float, float] | Tensor | np.ndarray
Network = Callable[[Tensor], Tensor]


class VideoPass:
    """The plans differ in their videos alone. `batch_size` counts views.

    With `keeps` it is to run many times, and a small one then decodes only once.
    """

    def __init__(
        self,
        plans: Sequence[Views],
        decoding: Decoding,
        device: torch.device,
        workers: int | None,
        batch_size: int = BATCH_SIZE,
        tolerated: type[TSMError] = VideoError,
        keeps: bool = False,
    ) -> None:
        steps, views = plans[0].steps, plans[0].most
        name = "the bytes of a video's views (eval.clips x eval.crops x a clip at eval.size)"
        require_within(name, views * steps.clip_bytes, most=4 * MAX_CLIP_VALUES)
        videos, self._batch_size = max(batch_size // views, 1), batch_size
        batches = [plans[at : at + videos] for at in range(0, len(plans), videos)]
        if workers is None:
            workers = default_workers(len(batches), videos * views * steps.clip_bytes)
        self._loader: Iterable[Loaded] = Loader(
            batches, decoding, device, workers, tolerated=tolerated
        )
        self._keeps = keeps and len(plans) * views * steps.clip_bytes <= KEPT_BYTES
        self._transform = steps.transform(device)

    def run(self, network: Network) -> Iterator[Tensor | Failure]:
        """For each plan in turn, the outputs `[views, ...]` on the host, or why there are none."""
        kept = []
        with explaining_deaths():
            for batch, outcomes in waited_for(self._loader):
                if self._keeps:
                    kept.append(Loaded(batch and batch.unshared(), outcomes))
                clips = self._transform(batch)[0].split(self._batch_size) if batch else ()
                outputs = torch.cat([*map(network, clips)]).cpu() if clips else torch.empty(0)
                videos = iter(outputs.split([n for n in outcomes if isinstance(n, int)] or 1))
                yield from (next(videos) if isinstance(n, int) else n for n in outcomes)
        if self._keeps:
            self._loader = kept


def run_on_videos(
    videos: Sequence[Video],
    steps: Preprocessing,
    network: Network,
    device: torch.device,
    workers: int | None,
) -> Iterator[Tensor | TSMError]:
    """As `VideoPass.run`, for videos as a user gives them. A fault of one spares the others."""
    plans = [_plan(video, steps) for video in videos]
    if not (valid := [plan for plan in plans if isinstance(plan, Views)]):
        yield from (plan for plan in plans if isinstance(plan, TSMError))
        return
    if not all(isinstance(plan.video, Path) for plan in valid):
        workers = 0  # pixels would have to travel there and back
    threads = threads_for(1, None) if len(valid) <= BATCH_SIZE else 1  # too few for workers
    decoding = Decoding(shares=len({plan.video for plan in valid}) < len(valid), threads=threads)
    if isinstance(videos[0], HeadStart):
        decoding, workers = videos[0], 0
    outputs = VideoPass(valid, decoding, device, workers, tolerated=TSMError).run(network)
    for plan in plans:
        if isinstance(output := plan if isinstance(plan, TSMError) else next(outputs), Failure):
            output = VideoError(output.message)
        yield output if isinstance(output, TSMError) else check_finite(output)


def run_on_video(
    video: Video, steps: Preprocessing, network: Network, device: torch.device
) -> Tensor:
    (output,) = run_on_videos([video], steps, network, device, workers=0)
    if isinstance(output, TSMError):
        raise output
    return output


def is_span(video: object) -> bool:
    kinds = [isinstance(part, str | PathLike) for part in video] if isinstance(video, tuple) else []
    return kinds == [True, False, False]


def _plan(video: Video, steps: Preprocessing) -> Views | TSMError:
    try:
        if isinstance(video, str | PathLike):
            return Views(local_path(video), steps)
        if isinstance(video, tuple) and is_span(video):
            path, start, end = video
            rises = isinstance(start, Real) and isinstance(end, Real) and 0 <= start < end
            require(rises, "a video's start and end", (start, end), "rising seconds")
            return Views(local_path(path), steps, start, end)
        steps.require_rgb()
        return Views(InMemory(cast(Tensor, video)), steps)
    except TSMError as error:
        return error
