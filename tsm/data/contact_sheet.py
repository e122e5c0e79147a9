"""A picture of clips as a model sees them."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tsm.config import Config
from tsm.data.atomic import replacing
from tsm.data.batch import BatchTransform, collate
from tsm.data.catalog import UNSPLIT, Catalog
from tsm.data.dataset import recipe_dataset
from tsm.errors import TSMError, VideoError

CLIPS = 12
INCHES_A_FRAME = 1.5
INCHES_A_TITLE = 0.3


def save_contact_sheet(path: Path, catalog: Catalog, config: Config) -> None:
    """A row for each of some clips of the first split; training clips are augmented."""
    if not (split := next(iter(catalog.labelled_splits()), None)):
        raise TSMError("a contact sheet needs a split with labels")
    segments = config.model.num_segments
    dataset = recipe_dataset(catalog, split, config, augment=split in ("train", UNSPLIT))
    transform, rows = BatchTransform("cpu", mean=[0] * 3, std=[1] * 3), []
    for index in np.random.default_rng(config.train.seed).permutation(len(dataset)).tolist():
        with suppress(VideoError):
            (clip,), (label,) = transform(collate([dataset[index]]))
            strip = clip.permute(2, 0, 3, 1).flatten(1, 2).clamp(0, 1)
            rows.append((f"{dataset.classes[label]}: {dataset.paths[index].name}", strip.numpy()))
        if len(rows) == CLIPS:
            break
    if not rows:
        raise TSMError(f"no video of the {split} split can be read, so there is no contact sheet")

    inches = segments * INCHES_A_FRAME, len(rows) * (INCHES_A_FRAME + INCHES_A_TITLE)
    figure = Figure(inches, dpi=150, layout="constrained")
    for axes, (title, strip) in zip(
        figure.subplots(len(rows), squeeze=False).flat, rows, strict=True
    ):
        axes.imshow(strip)
        axes.set_title(title, loc="left", fontsize=9, parse_math=False)
        axes.set_axis_off()
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
