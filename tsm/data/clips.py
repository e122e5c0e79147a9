"""The fixed clips of a split and their labels: its rows, or windows along its recordings."""

from collections.abc import Sequence

import numpy as np

from tsm.config import DataConfig
from tsm.data.batch import Label
from tsm.data.catalog.listing import Catalog, Example
from tsm.data.recordings import recordings_of
from tsm.data.windows import has_background, tiles

JOINT = "; "


def classes_to_learn(catalog: Catalog, split: str, config: DataConfig) -> list[str]:
    """Recordings add the background. Where several classes may hold, it is that none does."""
    events = [name for name in catalog.classes if name != config.background]
    if config.multi_label:
        return events
    if not catalog.extents:
        return catalog.classes
    recordings = recordings_of(catalog, split, config.background)
    return events + [config.background] * has_background(recordings, config)


def check_labels(catalog: Catalog, split: str, classes: Sequence[str], config: DataConfig) -> None:
    """Where it is not a row's class, the background need not be one of the model's."""
    is_optional = config.multi_label or catalog.extents
    more = [config.background] if is_optional and config.background not in classes else []
    catalog.number_labels(catalog.splits[split], [*classes, *more])


def labelled_clips(
    catalog: Catalog, split: str, classes: Sequence[str], config: DataConfig
) -> tuple[list[Example], Sequence[Label]]:
    """In multi-label data, the rows of one clip become one, whose label joins their names."""
    rows = catalog.splits[split]
    if not (catalog.extents or config.multi_label):
        return rows, catalog.number_labels(rows, classes)
    check_labels(catalog, split, classes, config)
    clips: dict[tuple[str, float, float], Label] = {}
    if catalog.extents:
        windows = tiles(recordings_of(catalog, split, config.background), classes, config)
        clips = {(recording.name, start, end): label for recording, start, end, label in windows}
    else:
        names = np.array(classes, object)
        for name, row_label, start, end in rows:
            before = clips.get((name, start, end), 0)
            clips[name, start, end] = np.maximum(before, names == row_label, dtype=np.float32)
    examples = [
        Example(name, name_of(label, classes) or config.background, start, end)
        for (name, start, end), label in clips.items()
    ]
    return examples, [*clips.values()]


def name_of(label: Label, classes: Sequence[str]) -> str:
    if isinstance(label, np.ndarray):
        return JOINT.join(classes[number] for number in np.flatnonzero(label == 1).tolist())
    return classes[label]
