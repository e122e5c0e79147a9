"""Decodes a dataset once, into files that are cheap to sample."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from tsm.config import QUALITY, SHORT_SIDE, ConfigSource, Decoder, load_config
from tsm.data.catalog.listing import Catalog, prepared_name
from tsm.data.catalog.manifest import MANIFEST, ManifestError, read_manifest, write_manifest
from tsm.data.catalog.sources import read_catalog
from tsm.data.storing import jpegs_of, map_videos
from tsm.data.workers import map_unordered, threads_for
from tsm.errors import TSMError, VideoError
from tsm.files import PARTIAL_FILES, locked, remove_leftovers
from tsm.progress import ProgressBar, say
from tsm.video.prepared_video import Encoding, PreparedVideo, write_prepared
from tsm.video.readers import open_video
from tsm.video.video import PREPARED_SUFFIX, Video, image_names

PROBED_VIDEOS = 16
PROBED_FRAMES = 3


def prepare(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    short_side: int = SHORT_SIDE,
    quality: int = QUALITY,
    fps: float | None = None,
    config: ConfigSource = None,
) -> list[VideoError]:
    """Writes what `out` lacks of `data`. Returns an error for each video that could not be read.

    Args:
        out: A new or empty folder, or one prepared before.
        short_side: Frames are shrunk to this many pixels.
        quality: JPEG's, up to 100.
        fps: Store only this many frames a second.
        config: A recipe's name, a YAML file or a nested dict, for its `data` settings.
    """
    data, out, settings = Path(data), Path(out), load_config(config).data
    encoding = Encoding(short_side=short_side, quality=quality, fps=fps)
    if out.resolve().is_relative_to(data.resolve()):
        raise TSMError(f"{out} would become part of {data}; choose an OUT outside it")
    catalog, failures = read_catalog(data, settings), []
    with locked(out):
        job = Preparation(catalog, out, encoding, settings.workers, settings.decoder)
        if not job.up_to_date and not any(job.pending.values()):
            raise TSMError(
                f"none of the videos of {data} is there; --data.root says where they lie"
            )
        needed = job.estimate_bytes()
        free = shutil.disk_usage(out).free
        space = f"about {decimal(needed)}, and {decimal(free)} are free"
        if needed > free + job.outdated_bytes():
            raise TSMError(f"{out} needs {space}; lower --fps, --short_side or --quality")
        say(f"{job.up_to_date} videos are up to date. The other {len(job.pending)} need {space}.")
        with ProgressBar("preparing", len(job.pending)) as bar:
            for error in job.run():
                if error:
                    say(f"error: {error}")
                    failures.append(error)
                bar.advance(1)
    say(f"Prepared {len(job.pending) - len(failures)} videos; {len(failures)} could not be read.")
    return failures


class Preparation:
    """Finds what `out` lacks of `catalog`, which `run` then writes."""

    def __init__(
        self,
        catalog: Catalog,
        out: Path,
        encoding: Encoding,
        workers: int | None,
        decoder: Decoder = "pyav",
    ) -> None:
        _check_destination(out)
        if catalog.prepared and out.resolve() == catalog.root.resolve():
            raise TSMError(f"{out} cannot be prepared from itself; choose another OUT")
        self._catalog, self._out, self._encoding, self._workers = catalog, out, encoding, workers
        # decord refuses many files that can be prepared.
        self._decoder: Decoder = "pyav" if decoder == "decord" else decoder
        names = catalog.names()
        sizes = dict(map_unordered(self._stale_bytes, names, workers, chunk=256))
        self.pending = {name: size for name in names if (size := sizes[name]) is not None}
        """The videos to write, and the bytes of their sources."""
        self._bytes = sum(self.pending.values()) or 1
        self.up_to_date = len(names) - len(self.pending)

    def estimate_bytes(self) -> int:
        """Scales the sources' size by what some frames of some videos come to."""
        names = [name for name, size in self.pending.items() if size]
        if len(names) <= PROBED_VIDEOS:
            return round(sum(size for _, size in map_unordered(self._probe, names, self._workers)))
        # Each probe stands for an equal share of the bytes, so a huge recording is never missed.
        ends = np.cumsum([self.pending[name] for name in names])
        share = int(ends[-1]) / PROBED_VIDEOS
        places = ends.searchsorted(share * (np.arange(PROBED_VIDEOS) + 0.5))
        probes = Counter(names[place] for place in places)
        sizes = map_unordered(self._probe, list(probes), self._workers)
        return round(sum(size / self.pending[name] * share * probes[name] for name, size in sizes))

    def outdated_bytes(self) -> int:
        """Of the copies that `run` replaces."""
        copies = (self._out / prepared_name(name) for name, size in self.pending.items() if size)
        return sum(copy.stat().st_size for copy in copies if copy.exists())

    def run(self) -> Iterator[VideoError | None]:
        """Yields once for each pending video: None, or why it could not be read."""
        write_manifest(self._out, self._catalog, complete=False)
        remove_leftovers(self._out.rglob(PARTIAL_FILES))
        for _, error in map_videos(self._write, self.pending, self._workers, self._decoder):
            yield error
        write_manifest(self._out, self._catalog, complete=True)

    def _stale_bytes(self, name: str) -> int | None:
        stamp = _stamp(self._catalog.path_of(name))
        with suppress(OSError, VideoError):
            copy = PreparedVideo(self._out / prepared_name(name))
            if copy.made_from == (asdict(self._encoding), stamp) and copy.is_sound():
                return None
        return stamp[0] if stamp else 0

    def _probe(self, name: str) -> float:
        try:
            with open_video(self._catalog.path_of(name), decoder=self._decoder) as video:
                _refuse_flow(video)
                stored = np.unique(self._encoding.stand_ins(video))
                some = stored[np.linspace(0, len(stored) - 1, PROBED_FRAMES).astype(int)]
                sizes = [len(jpeg) for _, jpeg in self._encoding.jpegs(video, some)]
                return sum(sizes) / len(sizes) * len(stored)
        except VideoError:
            return 0

    def _write(self, name: str) -> VideoError | None:
        source, target = self._catalog.path_of(name), self._out / prepared_name(name)
        stamp = _stamp(source)
        try:
            with open_video(source, decoder=self._decoder) as video:
                _refuse_flow(video)
                video.threads = threads_for(self.pending[name] / self._bytes, self._workers)
                jpegs = jpegs_of(video, self._encoding, self._encoding.stand_ins(video))
                write_prepared(target, video, self._encoding, stamp, jpegs)
        except VideoError as error:
            # An outdated copy must not pass for the video. That of a vanished one is all there is.
            if stamp:
                target.unlink(missing_ok=True)
            return error
        return None


def _check_destination(out: Path) -> None:
    if (out / MANIFEST).exists():
        with suppress(ManifestError):
            read_manifest(out, unfinished=True)
            return
        if not any(out.rglob(f"*{PREPARED_SUFFIX}")):
            raise TSMError(
                f"{out / MANIFEST} is damaged or not ours; remove it, or choose another OUT"
            )
    elif out.exists() and not (out.is_dir() and all(e.name[0] == "." for e in out.iterdir())):
        raise TSMError(f"{out} exists and is neither empty nor prepared data; choose another OUT")


def _refuse_flow(video: Video) -> None:
    """A colour JPEG would blur x and y into each other."""
    if video.is_flow:
        raise TSMError(f"{video.path} holds optical flow, which is not prepared; train on it as is")


def _stamp(source: Path) -> list[int]:
    """The bytes of a video and the time of its last change; nothing if it is missing."""
    try:
        frames = list(image_names(source)) if source.is_dir() else []
        own, *others = map(os.stat, [source, *(source / name for name in frames)])
    except (OSError, ValueError):
        return []
    return [sum(s.st_size for s in others or [own]), max(s.st_mtime_ns for s in [own, *others])]
