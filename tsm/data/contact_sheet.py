"""A picture of clips as a model sees them."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch.nn.functional import pad

from tsm.config import Config
from tsm.data.batch import BatchTransform, collate
from tsm.data.catalog.listing import UNSPLIT, Catalog
from tsm.data.clips import name_of
from tsm.data.dataset import VideoDataset, recipe_dataset
from tsm.data.recordings import holds_recordings, measured, settled
from tsm.data.skipping import Skipped
from tsm.errors import TSMError, VideoError
from tsm.files import writing
from tsm.fonts import font_families
from tsm.video.video import PREPARED_SUFFIX

CLIPS = 12
GAP = 0.01  # of a frame's width
INCHES_A_FRAME = 1.5
INCHES_A_TITLE = 0.3


class NothingToShow(TSMError):
    """No clip has both pictures and a label."""


def save_contact_sheet(path: Path, catalog: Catalog, config: Config) -> None:
    """A row for each of some clips of the first split; training clips are augmented."""
    if not (split := next(iter(catalog.labelled_splits()), None)):
        raise NothingToShow("a contact sheet needs a split with labels")
    segments = config.model.num_segments
    if holds_recordings(catalog, config.data):
        config = replace(config, data=settled(catalog, config.data))
        try:
            catalog = measured(
                catalog, config.data, Skipped(1, math.inf, ""), catalog.labelled_splits()
            )
        except TSMError as error:
            raise NothingToShow(f"there is no contact sheet: {error}") from None
    dataset = recipe_dataset(catalog, split, config, augment=split in ("train", UNSPLIT))
    transform, rows = BatchTransform("cpu", mean=[0] * 3, std=[1] * 3), []
    for index in np.random.default_rng(config.train.seed).permutation(len(dataset)).tolist():
        with suppress(VideoError):
            (clip,), _ = transform(collate([dataset[index]]))
            spaced = pad(clip.clamp(0, 1), (0, max(round(GAP * clip.shape[-1]), 1)), value=1)
            strip = spaced.permute(2, 0, 3, 1).flatten(1, 2).numpy()
            rows.append((_caption(dataset, index, catalog), strip))
        if len(rows) == CLIPS:
            break
    if not rows:
        raise NothingToShow(
            f"no video of the {split} split can be read, so there is no contact sheet"
        )

    inches = segments * INCHES_A_FRAME, len(rows) * (INCHES_A_FRAME + INCHES_A_TITLE)
    figure = Figure(inches, dpi=150, layout="constrained")
    with font_families("".join(title for title, _ in rows)) as family, writing(path) as file:
        column = figure.subplots(len(rows), squeeze=False).flat
        for axes, (title, strip) in zip(column, rows, strict=True):
            axes.imshow(strip)
            # A name on the disk may not be UTF-8.
            text = title.encode(errors="replace").decode()
            axes.set_title(text, loc="left", fontsize=9, parse_math=False, family=family)
            axes.set_axis_off()
        figure.savefig(file, format=path.suffix[1:].lower())


def _caption(dataset: VideoDataset, index: int, catalog: Catalog) -> str:
    plan = dataset._plan(index, 0)
    label = name_of(plan.label, dataset.classes) or dataset._config.background
    name = str(plan.video).removeprefix(f"{catalog.root}{os.sep}").removesuffix(PREPARED_SUFFIX)
    span = "" if plan.end == math.inf else f", {plan.start:g} to {plan.end:g} s"
    return f"{label}: {name}{span}"
