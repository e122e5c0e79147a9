"""Notices clips that end after their video, which is the sign of times in the wrong unit."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from tsm.config import Decoder
from tsm.data.catalog.listing import Catalog, Example
from tsm.errors import VideoError
from tsm.video.readers import open_video
from tsm.video.video import Video

log = logging.getLogger(__name__)

# Opening a video indexes it, so a large table is checked in part.
MAX_VIDEOS = 100
MAX_FRAMES = 500_000
MEANING = "they stop where it does. Times must be seconds, not frames or milliseconds"


def overruns(video: Video, clips: Iterable[Example]) -> list[Example]:
    """Those that start within the video, and end further past it than rounding explains."""
    duration = video.duration or 0
    limit = duration * (1 + 1 / len(video))
    return [clip for clip in clips if clip.start < duration and limit < clip.end < math.inf]


def warn_of_overruns(catalog: Catalog, decoder: Decoder) -> None:
    clips = defaultdict(list)
    for example in chain(*catalog.splits.values()):
        if example.end < math.inf:
            clips[example.name].append(example)
    late, checked, frames = [], 0, 0
    for name in sorted(clips, key=lambda name: -max(e.end for e in clips[name]))[:MAX_VIDEOS]:
        with suppress(VideoError), open_video(catalog.path_of(name), decoder=decoder) as video:
            late += [(name, clip.end, video.duration) for clip in overruns(video, clips[name])]
            checked, frames = checked + len(clips[name]), frames + len(video)
        if frames > MAX_FRAMES:
            break
    if late:
        log.warning(
            "%d of %d clips checked end past their video, as in %s at %g s of %g s; %s.",
            *(len(late), checked, *late[0], MEANING),
        )
