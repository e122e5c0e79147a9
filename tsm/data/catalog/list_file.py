"""The lists of the TSM paper's code and of MMAction2: VIDEO LABEL, or VIDEO FRAMES LABEL."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tsm.config import MAX_CLASSES
from tsm.data.catalog.listing import Example
from tsm.data.catalog.locator import Locator
from tsm.data.catalog.text import bad_line, numbered_lines
from tsm.errors import VideoError
from tsm.video.readers import open_video
from tsm.video.video import has_video_suffix

log = logging.getLogger(__name__)

FORMS = (
    "expected VIDEO LABEL or VIDEO FRAMES LABEL with a numeric label, "
    "or a header with path and label columns, or --data.columns to name those"
)
INTEGER = re.compile(r"-?[0-9]{1,9}")
NO_LABEL = -1
# The paper's code writes 0 where a test label is not published.
PAPER_TEST_LIST = "test_videofolder.txt"
FEW_FRAMES = 10
PROBED_VIDEOS = 5


def read_list(
    file: Path, classes: list[str] | None, locator: Locator
) -> Iterator[tuple[int, Example]]:
    """Each row's line and example. Without `classes`, a label's number is its name."""
    rows = [(number, line, _numbers_at_end(line)) for number, line in numbered_lines(file)]
    # A path may itself end in a space and a number, so the row with the fewest decides.
    columns = min((count for _, _, count in rows if count), default=0)
    has_counts = columns == 2 and _counts_frames([line for _, line, n in rows if n], locator)
    labelled, blank = None, NO_LABEL
    if file.name == PAPER_TEST_LIST and {line.split()[-1] for _, line, _ in rows} == {"0"}:
        log.warning("Taking %s for a split without labels, since every row has the label 0.", file)
        blank = 0
    for number, line, count in rows:
        try:
            if not count:
                raise ValueError(FORMS)
            path, *numbers = line.rsplit(maxsplit=columns)
            name, label = locator.find(path), int(numbers[-1])
            if count > columns and not locator.has(name):
                fewest = next(number for number, _, count in rows if count == columns)
                cause = f"there is no video {path!r}, and more numbers than line {fewest} has"
                raise ValueError(f"{cause}; {FORMS}")
            if columns > (1 if has_video_suffix(path) and not has_counts else 2):
                cause = "several labels and frame offsets are not supported"
                hint = "; a count of frames must fit its video under --data.root" * (columns == 2)
                raise ValueError(f"{cause}{hint}; {FORMS}")
            if labelled not in (None, label != blank):
                raise ValueError(f"either every row has the label {NO_LABEL}, or none")
            labelled = label != blank
            yield number, Example(name, _class_name(label, classes) if labelled else None)
        except ValueError as error:
            raise bad_line(file, number, error) from None


def _counts_frames(lines: list[str], locator: Locator) -> bool:
    """Whether the first of two numbers after a video file is its length, or another label."""
    rows = [(path, int(a), int(b)) for path, a, b in (line.rsplit(maxsplit=2) for line in lines)]
    if min(count for _, count, _ in rows) > max(FEW_FRAMES, *(label for _, _, label in rows)):
        return True
    files = ((path, count) for path, count, _ in rows if has_video_suffix(path))
    for path, count in islice(files, PROBED_VIDEOS):
        with suppress(ValueError, VideoError), open_video(locator.root / locator.find(path)) as v:
            return abs(len(v) - count) <= 1 + len(v) // 20  # decoders disagree a little
    return False


def _numbers_at_end(line: str) -> int:
    _, *words = line.split()
    count = 0
    while words and INTEGER.fullmatch(words.pop()):
        count += 1
    return count


def _class_name(label: int, classes: list[str] | None) -> str:
    limit = MAX_CLASSES if classes is None else len(classes)
    if not 0 <= label < limit:
        raise ValueError(f"the label must be from 0 to {limit - 1}, not {label}")
    return str(label) if classes is None else classes[label]
