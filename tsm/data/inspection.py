"""Looks through a dataset for what would spoil a training run."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

from tsm.config import DataConfig
from tsm.data.catalog import Catalog, Example
from tsm.data.video import open_video
from tsm.data.workers import map_unordered
from tsm.errors import VideoError


class Probe(NamedTuple):
    """What one video turned out to be."""

    error: str | None = None
    size: str = ""
    frames: tuple[int, ...] = ()
    """For each of its clips, as is `seconds`."""
    seconds: tuple[float, ...] = ()
    is_hdr: bool = False
    digest: bytes = b""


class Inspection:
    def __init__(self, catalog: Catalog, config: DataConfig) -> None:
        self._catalog, self._config = catalog, config
        self._missing = catalog.missing()
        self._clips: dict[str, list[tuple[str, Example]]] = defaultdict(list)
        for split, examples in catalog.splits.items():
            for example in examples:
                if example.name not in self._missing:
                    self._clips[example.name].append((split, example))
        self.present = list(self._clips)
        self._probes: dict[str, Probe] = {}

    def run(self) -> Iterator[None]:
        """Yields once for each video that is present."""
        for name, probe in map_unordered(self._probe, self.present, self._config.workers, chunk=4):
            self._probes[name] = probe
            yield

    def report(self) -> dict[str, Any]:
        catalog = self._catalog
        probes = {str(catalog.path_of(name)): self._probes[name] for name in self.present}
        readable = [probe for probe in probes.values() if not probe.error]
        return {
            "classes": catalog.classes,
            "splits": {split: len(examples) for split, examples in catalog.splits.items()},
            "balance": {
                split: dict.fromkeys(catalog.classes, 0) | Counter(str(e.label) for e in examples)
                for split, examples in catalog.labelled_splits().items()
            },
            "frames": _spread([count for probe in readable for count in probe.frames]),
            "seconds": _spread([length for probe in readable for length in probe.seconds]),
            "sizes": dict(Counter(probe.size for probe in readable).most_common()),
            "missing": sum(e.name in self._missing for s in catalog.splits.values() for e in s),
            "missing_videos": [str(catalog.path_of(name)) for name in sorted(self._missing)],
            "unreadable": [path for path, probe in probes.items() if probe.error],
            "errors": [probe.error for probe in probes.values() if probe.error],
            "hdr": [path for path, probe in probes.items() if probe.is_hdr],
            "leaks": list(self._leaks()),
        }

    def _probe(self, name: str) -> Probe:
        path, examples = self._catalog.path_of(name), [e for _, e in self._clips[name]]
        try:
            with open_video(path, decoder=self._config.decoder) as video:
                spans = [video.frames_between(e.start, e.end) for e in examples]
                last = len(video) - 1
                _, height, width, _ = video.read([0, last // 2, last]).shape
                digest = video.digest()
        except (OSError, VideoError) as error:
            return Probe(str(error))
        seconds = [min(e.end, video.duration) - e.start for e in examples if video.duration]
        frames = tuple(map(len, spans))
        return Probe(None, f"{width}x{height}", frames, tuple(seconds), video.is_hdr, digest)

    def _leaks(self) -> Iterator[dict[str, list[str]]]:
        """The paths, by split, of each content of which some stretch is in more than one split."""
        twins: dict[bytes, list[tuple[str, Example]]] = defaultdict(list)
        for name in self.present:
            if digest := self._probes[name].digest:
                twins[digest] += self._clips[name]
        for clips in twins.values():
            ends: dict[str, float] = {}
            overlaps = False
            for split, example in sorted(clips, key=lambda clip: clip[1].start):
                overlaps |= any(end > example.start for s, end in ends.items() if s != split)
                ends[split] = max(ends.get(split, 0), example.end)
            if overlaps:
                yield {
                    split: sorted(
                        {str(self._catalog.path_of(e.name)) for s, e in clips if s == split}
                    )
                    for split in self._catalog.splits
                    if split in ends
                }


def _spread(values: list[float]) -> dict[str, float] | None:
    return {"min": min(values), "median": median(values), "max": max(values)} if values else None
