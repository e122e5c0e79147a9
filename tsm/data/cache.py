"""Decodes the stretches that a run needs once, and keeps their frames for it and for later runs."""

import hashlib
import json
import logging
import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal
from torch.utils.data import get_worker_info

from tsm.cache_folder import SUFFIX, cache_folder, copies_in
from tsm.config import MAX_WORKERS, QUALITY, Decoder
from tsm.data.preprocessing import Preprocessing
from tsm.data.storing import jpegs_of, map_videos
from tsm.data.workers import threads_for
from tsm.errors import TSMError, VideoError
from tsm.files import locked
from tsm.progress import ProgressBar, say
from tsm.video.cached_video import CachedVideo
from tsm.video.prepared_video import ROW, Encoding, write_prepared
from tsm.video.video import Video

log = logging.getLogger(__name__)

VERSION = 2  # of how the frames are made; a new one leaves the old copies to be evicted
FRAMES_A_SEGMENT = 6
PROBES = 4
SPARED_BYTES = 2 * 10**9  # of the disk
MAX_HEADER = 1000

Spans = list[tuple[float, float]]
Opener = Callable[[Path], Video]


@dataclass(frozen=True)
class Needs:
    """What a run takes from a video: clips that are its `spans`, or windows within them."""

    spans: Spans
    window: float
    steps: Preprocessing

    def encoding(self, video: Video) -> Encoding:
        """Where a segment has many frames, a few are choice enough."""
        steps, duration = self.steps, video.duration or 0
        lengths = [min(end, duration) - start for start, end in self.spans if start < duration]
        fps = FRAMES_A_SEGMENT * steps.num_segments / (self.window or min(lengths, default=1))
        thins = steps.sampling == "uniform" and 2 * fps * duration <= len(video)
        return Encoding(short_side=steps.short_side, quality=QUALITY, fps=fps if thins else None)

    def frames(self, video: Video) -> np.ndarray:
        is_needed = np.zeros(len(video), bool)
        for span in self.spans:
            with suppress(VideoError):  # which the clip itself will raise
                frames = video.frames_between(*span)
                is_needed[frames.start : frames.stop] = True
        return np.unique(self.encoding(video).stand_ins(video)[is_needed])


class Cache:
    """A copy's name is a hash of all that went into it, so it never changes and is never stale."""

    def __init__(
        self, folder: Path, needs: Mapping[Path, Needs], decoder: Decoder = "pyav"
    ) -> None:
        self.folder, self._needs, self._decoder = folder, needs, decoder
        self._names: dict[Path, str] = {}
        self._sizes: dict[Path, int] = {}
        makers = VERSION, *decoders(decoder)
        for path, need in needs.items():
            with suppress(OSError):  # a missing video is for its reader to name
                source, size, steps = identity(path), path.stat().st_size, need.steps
                form = (
                    sorted(need.spans),
                    need.window,
                    steps.short_side,
                    steps.num_segments,
                    steps.sampling,
                )
                self._names[path], self._sizes[path] = hashed([makers, source, form]), size

    def open(self, path: Path, open_source: Opener) -> Video:
        if path not in self._names:
            return open_source(path)
        copy = whole if (whole := self._copy(path)).exists() else self._copy(path, "part")
        return CachedVideo(path, copy, open_source, self._needs[path].encoding)

    def fill(self, open_source: Opener, limit: float, workers: int | None) -> None:
        """A cache that is too small or cannot be written costs only time."""
        try:
            with filling(self.folder):
                self._fill(open_source, limit, workers)
        except (OSError, TSMError) as error:
            log.warning("Going on without the cache, more slowly: %s. See --data.cache.", error)

    def _copy(self, path: Path, kind: str = "whole") -> Path:
        return self.folder / f"{self._names[path]}.{kind}{SUFFIX}"

    def _fill(self, open_source: Opener, limit: float, workers: int | None) -> None:
        copies, names = copies_in(self.folder), set(self._names.values())
        others = [copy for copy in copies if copy.name.partition(".")[0] not in names]
        for copy in copies.keys() - others:
            os.utime(copy)
        pending = {
            path: size for path, size in self._sizes.items() if self._copy(path) not in copies
        }
        needed = self._estimate(pending, open_source)
        room = make_room(self.folder, copies, others, limit, 1.25 * needed)
        # A part is made again only if it can grow by much.
        pending = {
            p: size
            for p, size in pending.items()
            if room > 2 * copies.get(self._copy(p, "part"), 0)
        }
        if pending:
            say(
                f"Decoding {len(pending)} video(s) once, into {self.folder}: about "
                f"{decimal(int(min(needed, room)))}. {how_to_empty(self.folder)}"
            )
            store = partial(
                self._store, open_source, _Room(self.folder, room), sum(pending.values()), workers
            )
            with ProgressBar("caching", len(pending)) as bar:
                for _ in map_videos(store, pending, workers, self._decoder):
                    bar.advance(1)
        else:
            say(f"Using the decoded frames in {self.folder}.")
        if needed > room:
            say(
                f"The cache has room for {decimal(max(int(room), 0))} of about {decimal(needed)}. "
                "The rest is decoded each time; raise --data.cache_gb, or free some disk."
            )

    def _estimate(self, pending: dict[Path, int], open_source: Opener) -> int:
        """Scales the sources' size by what a frame of some of them comes to."""
        paths = list(pending)[:: -(-len(pending) // PROBES) or 1]
        probed = sum(map(partial(self._probe, open_source), paths))
        return round(probed * sum(pending.values()) / (sum(map(pending.__getitem__, paths)) or 1))

    def _probe(self, open_source: Opener, path: Path) -> int:
        with suppress(VideoError):
            video, need = open_source(path), self._needs[path]
            frames = need.frames(video)
            for _, jpeg in need.encoding(video).jpegs(video, frames[:1]) if len(frames) else ():
                return len(jpeg) * len(frames) + ROW.itemsize * len(video)
        return 0

    def _store(
        self, open_source: Opener, room: "_Room", total: int, workers: int | None, path: Path
    ) -> None:
        is_whole = False

        def within_room(jpegs: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
            nonlocal is_whole
            for index, jpeg in jpegs:
                if not room.take(len(jpeg) + 4):
                    return
                yield index, jpeg
            is_whole = True

        with suppress(VideoError):  # training names it
            if not room.take(MAX_HEADER):
                return
            video, need, part = open_source(path), self._needs[path], self._copy(path, "part")
            if len(frames := need.frames(video)) and room.take(ROW.itemsize * len(video)):
                video.threads = threads_for(self._sizes[path] / (total or 1), workers)
                jpegs = jpegs_of(video, encoding := need.encoding(video), frames, skip_damage=True)
                write_prepared(part, video, encoding, [], within_room(jpegs))
                if is_whole:
                    part.replace(self._copy(path))


def decoders(decoder: Decoder) -> tuple[str, ...]:
    return decoder, version("av"), version("pillow")


def identity(path: Path) -> list[object]:
    """It changes with a video file, or with any frame in a folder."""
    statuses = map(Path.stat, sorted(path.iterdir()) if path.is_dir() else [path])
    marks = (mark for s in statuses for mark in (s.st_size, s.st_mtime_ns, s.st_ctime_ns))
    return [os.fspath(path.resolve()), *marks]


def hashed(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def filling(folder: Path) -> AbstractContextManager[None]:
    return locked(folder, partial(say, f"Waiting for another run that is filling {folder}."))


def make_room(
    folder: Path, copies: dict[Path, int], others: list[Path], limit: float, needed: float
) -> float:
    """Removes `others` in turn until the `needed` bytes fit. Returns those that may be written."""
    room = min(limit - sum(copies.values()), shutil.disk_usage(folder).free - SPARED_BYTES)
    for copy in others:
        if room < needed:
            copy.unlink(missing_ok=True)
            room += copies[copy]
    return room


def how_to_empty(folder: Path) -> str:
    where = "" if folder == cache_folder() else f" --data.cache {shlex.quote(str(folder))}"
    return f"`tsm cache --clear{where}` empties it."


class _Room:
    """The bytes that all workers together may still write. Each counts its own."""

    def __init__(self, folder: Path, size: float) -> None:
        self._folder, self._size = folder, size
        self._taken = torch.zeros(MAX_WORKERS, dtype=torch.int64).share_memory_()

    def take(self, size: int) -> bool:
        taken, own = self._taken.numpy(), getattr(get_worker_info(), "id", 0) % MAX_WORKERS
        taken[own] += size
        # Other programs write too, so the disk is asked again after each megabyte.
        if taken[own] % 2**20 < size and shutil.disk_usage(self._folder).free < SPARED_BYTES:
            self._size = 0
        return bool(taken.sum() <= self._size)
