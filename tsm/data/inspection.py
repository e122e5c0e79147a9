"""Looks through a dataset for what would spoil a training run."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from os import PathLike
from typing import Any, NamedTuple

from tsm.config import ConfigSource, DataConfig, load_config
from tsm.data.catalog.intervals import has_times
from tsm.data.catalog.listing import UNSPLIT, Catalog, Example
from tsm.data.catalog.overruns import overruns
from tsm.data.catalog.sources import read_catalog
from tsm.data.interval_report import interval_report, spread
from tsm.data.workers import map_unordered
from tsm.errors import ArgumentError, VideoError
from tsm.files import new_file
from tsm.progress import ProgressBar, say
from tsm.video.readers import open_video
from tsm.video.video import Video

SHEET_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf")
PLOT_SUFFIXES = (*SHEET_SUFFIXES, ".svg")


def inspect(
    data: str | PathLike[str],
    *,
    config: ConfigSource = None,
    sheet: str | PathLike[str] | None = None,
    plot: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """The report that `tsm inspect --json` prints.

    Args:
        config: A recipe's name, a YAML file or a nested dict.
        sheet: A new image, for some clips as the model sees them.
        plot: A new image, for the intervals of each recording over time.
    """
    config = load_config(config)
    sheet = None if sheet is None else new_file(sheet, *SHEET_SUFFIXES, parents=True)
    plot = None if plot is None else new_file(plot, *PLOT_SUFFIXES, parents=True)
    catalog = read_catalog(data, config.data)
    if plot and not has_times(catalog):
        raise ArgumentError(f"{data} has no times for --plot to draw; --sheet shows its clips")
    report = Inspection(catalog, config.data).report()
    if plot:
        from tsm.data.interval_plot import save_interval_plot  # matplotlib is slow to import

        save_interval_plot(plot, report["timelines"])
    if sheet:
        from tsm.data.contact_sheet import NothingToShow, save_contact_sheet  # slow to import

        try:
            save_contact_sheet(sheet, catalog, config)
        except NothingToShow as error:  # the report says why
            say(f"error: {error}")
    return report


class Probe(NamedTuple):
    """What one video turned out to be."""

    error: str | None = None
    """Why it cannot be read, or else why one of its clips cannot."""
    frames: tuple[int, ...] = ()
    """For each of its clips, as is `seconds`."""
    seconds: tuple[float, ...] = ()
    size: str = ""
    is_hdr: bool = False
    digest: bytes = b""
    clamped: int = 0
    duration: float | None = None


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
        with ProgressBar("inspecting", len(self.present)) as bar:
            for name, probe in map_unordered(self._probe, self.present, config.workers, chunk=4):
                self._probes[name] = probe
                bar.advance(1)

    def report(self) -> dict[str, Any]:
        catalog = self._catalog
        probes = {str(catalog.path_of(name)): self._probes[name] for name in self.present}
        readable = [probe for probe in probes.values() if probe.size]
        durations = {name: probe.duration for name, probe in self._probes.items() if probe.duration}
        return {
            "classes": catalog.classes,
            "splits": {split: len(examples) for split, examples in catalog.splits.items()},
            "balance": {
                split: dict.fromkeys(catalog.classes, 0)
                | Counter(str(e.label) for e in examples if e.label != catalog.background)
                for split, examples in catalog.labelled_splits().items()
            },
            "frames": spread([count for probe in readable for count in probe.frames]),
            "seconds": spread([length for probe in readable for length in probe.seconds]),
            "sizes": dict(Counter(probe.size for probe in readable).most_common()),
            "missing": sum(e.name in self._missing for s in catalog.splits.values() for e in s),
            "missing_videos": [str(catalog.path_of(name)) for name in sorted(self._missing)],
            "unreadable": [path for path, probe in probes.items() if probe.error],
            "errors": [probe.error for probe in probes.values() if probe.error],
            "clamped": {path: probe.clamped for path, probe in probes.items() if probe.clamped},
            "hdr": [path for path, probe in probes.items() if probe.is_hdr],
            "leaks": list(self._leaks()),
            **(interval_report(catalog, durations) if has_times(catalog) else {}),
        }

    def _probe(self, name: str) -> Probe:
        path, examples = self._catalog.path_of(name), [e for _, e in self._clips[name]]
        try:
            with open_video(path, decoder=self._config.decoder) as video:
                last = len(video) - 1
                _, height, width, _ = video.read([0, last // 2, last]).shape
                digest = video.digest()
        except (OSError, VideoError) as error:
            return Probe(str(error))
        size, clamped = f"{width}x{height}", len(overruns(video, examples))
        return Probe(
            *_measure(video, examples), size, video.is_hdr, digest, clamped, video.duration
        )

    def _leaks(self) -> Iterator[dict[str, list[str]]]:
        """The paths, by split, of each content of which some stretch is in more than one split."""
        twins: dict[bytes, list[tuple[str, Example]]] = defaultdict(list)
        for name in self.present:
            if digest := self._probes[name].digest:
                twins[digest] += self._clips[name]
        if self._catalog.has_intervals:
            twins = {digest: _stretches(rows) for digest, rows in twins.items()}
        # Training divides a lone split by file or group, and each may land on either side.
        by_file = self._catalog.labelled_splits().keys() in ({"train"}, {UNSPLIT})
        groups = self._catalog.groups
        for clips in twins.values():
            if _overlap([((s, by_file and groups.get(e.name, e.name)), e) for s, e in clips]):
                paths = {
                    split: {str(self._catalog.path_of(e.name)) for s, e in clips if s == split}
                    for split in self._catalog.splits
                }
                yield {split: sorted(found) for split, found in paths.items() if found}


def _measure(
    video: Video, examples: list[Example]
) -> tuple[str | None, tuple[int, ...], tuple[float, ...]]:
    """The first fields of a `Probe`. A clip at fault does not hide the others of its recording."""
    errors, frames, seconds = [], [], []
    for _, _, start, end in examples:
        try:
            frames.append(len(video.frames_between(start, end)))
        except VideoError as error:
            errors.append(error)
            continue
        if video.duration:
            seconds.append(min(end, video.duration) - start)
    fault = f"{errors[0]} ({len(errors)} of its {len(examples)} clips fail)" if errors else None
    return fault, tuple(frames), tuple(seconds)


def _stretches(rows: list[tuple[str, Example]]) -> list[tuple[str, Example]]:
    """What each split has of a recording, since the time between its intervals counts too.

    Only a file whose rows are in several splits is divided; a copy is used whole.
    """
    spans: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
    for split, (name, _, start, end) in rows:
        first, last = spans[name].get(split, (start, end))
        spans[name][split] = min(first, start), max(last, end)
    return [
        (split, Example(name, None, *span) if len(by_split) > 1 else Example(name, None))
        for name, by_split in spans.items()
        for split, span in by_split.items()
    ]


def _overlap(clips: list[tuple[Hashable, Example]]) -> bool:
    """Whether clips on different sides share a stretch of time."""
    ends: dict[Hashable, float] = {}
    for side, example in sorted(clips, key=lambda clip: clip[1].start):
        if any(end > example.start for other, end in ends.items() if other != side):
            return True
        ends[side] = max(ends.get(side, 0), example.end)
    return False
