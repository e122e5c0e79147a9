"""Decides whether a run decodes its videos once, from the data and never from a clock."""

import math
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tsm.cache_folder import cache_folder
from tsm.config import Config
from tsm.data.cache import Cache, Needs, Spans
from tsm.data.catalog.listing import Catalog
from tsm.data.dataset import VideoDataset
from tsm.data.recordings import window_of
from tsm.data.sampling import fixed_clips
from tsm.distributed import everyone, first_only, rank
from tsm.errors import ArgumentError, VideoError
from tsm.stopwatch import phase
from tsm.video.video import PREPARED_SUFFIX

PROBES = 6
# Work is counted in decoded pixels, of which a core does about 400 million a second. These are for
# each pixel of the model's input: reading it from the cache, and what a device leaves time for.
CACHED_EFFORT, GPU_EFFORT, CPU_EFFORT = 4, 5, 250
LEAST_EFFORT = 2_000_000
STORING = 2.5  # scaling and encoding each frame, as a multiple of decoding it


def require_cache_outside(run: Path, config: Config) -> None:
    """A run holds its folder's lock, for which the cache would wait for ever."""
    if config.data.cache and cache_folder(config.data.cache).resolve().is_relative_to(
        run.resolve()
    ):
        raise ArgumentError(
            f"the cache would lie in {run}, but it serves later runs too; "
            "give --data.cache a folder outside it"
        )


def use_cache(
    dataset: VideoDataset,
    catalog: Catalog,
    config: Config,
    device: torch.device,
    before: bool | None,
) -> bool:
    """Sends the dataset's decoding through a cache if that pays, or did `before` a resumption."""
    spans, is_used = _needed_spans(catalog), config.data.cache
    if spans and is_used == "auto":
        pays = partial(_pays, dataset, spans, config.train.epochs, device)
        is_used = first_only(pays) if before is None else before
    if not (spans and is_used):
        return False
    window, decoding = window_of(config.data), dataset._decoding
    needs = {path: Needs(own, window, dataset._steps) for path, own in spans.items()}
    with phase("caching"):
        cache = Cache(cache_folder(config.data.cache), needs, config.data.decoder)
        fill = partial(
            cache.fill, decoding.open_source, 1e9 * config.data.cache_gb, config.data.workers
        )
        first_only(fill)  # which is the one that speaks
        everyone(lambda: fill() if rank() else None)  # another machine has a cache of its own
    decoding.cache = cache
    return True


def _needed_spans(catalog: Catalog) -> dict[Path, Spans]:
    """Of the video files that are read in every epoch."""
    spans = defaultdict(set)
    for split in () if catalog.prepared else catalog.splits.keys() & {"train", "val"}:
        rows = [(e.name, (e.start, e.end)) for e in catalog.splits[split]]
        for name, span in catalog.extents[split].items() if catalog.extents else rows:
            spans[catalog.path_of(name)].add(span)
    return {
        path: sorted(spans[path])
        for path in sorted(spans)
        if path.suffix != PREPARED_SUFFIX and path.is_file()
    }


def _pays(
    dataset: VideoDataset, spans: dict[Path, Spans], epochs: int, device: torch.device
) -> bool:
    """Whether decoding would hold the device up, for long enough to repay the storing."""
    steps, efforts = dataset._steps, []
    for index in range(0, len(dataset), math.ceil(len(dataset) / PROBES)):
        plan = dataset._plan(index, 0)
        with suppress(VideoError):
            video = dataset._decoding.open(plan.video)
            frames = video.frames_between(plan.start, plan.end)
            clip = fixed_clips(len(frames), steps.num_segments, steps.sampling, 1)
            efforts.append(
                [video.effort(sorted(frames[at] for at in clip)), video.effort([*frames])]
            )
    each_time, once = np.mean(efforts or [[0, 0]], axis=0)
    if window := window_of(dataset._config):  # an epoch may draw only a part of the recordings
        seconds = sum(end - start for own in spans.values() for start, end in own)
        once *= seconds / (window * len(dataset))
    pixels = steps.num_segments * steps.size**2
    bearable = max(pixels * (CPU_EFFORT if device.type == "cpu" else GPU_EFFORT), LEAST_EFFORT)
    saved = epochs * (each_time - CACHED_EFFORT * pixels)
    return bool(each_time > bearable and saved > STORING * once)
