"""Long recordings in which a colour shows now and then, at the right edge of a wide frame."""

import numpy as np

from tests.toys import COLOURS, ColourModel, toy_config, write_video
from tsm.csv_text import as_csv

RATE, GREY = 8, 120
HEADER = "path", "label", "start", "end", "split"


def write_recording(path, events, seconds):
    """Red fills the upper half of the edge, and any other colour the lower."""
    frames = np.full((seconds * RATE, 16, 64, 3), GREY, np.uint8)
    for label, start, end in events:
        rows = slice(0, 8) if label == "red" else slice(8, 16)
        frames[round(start * RATE) : round(end * RATE), rows, 48:] = COLOURS[label]
    write_video(path, frames)


def write_recordings(folder, splits=("train", "train", "val", "test"), overlap=False):
    """Each has four red and four blue events in 48 s. Returns the table of them."""
    rng, rows = np.random.default_rng(0), []
    for number, split in enumerate(splits):
        events = []
        for turn, label in enumerate(rng.permutation(["red", "blue"] * 4).tolist()):
            start = 6 * turn + rng.integers(8, 16) / RATE
            events.append((label, start, start + rng.integers(13, 20) / RATE))
        if overlap:
            events += [("blue", start, end) for label, start, end in events if label == "red"][:2]
        write_recording(folder / f"{number}.mp4", events, 48)
        rows += [(f"{number}.mp4", *event, split) for event in events]
    columns = len(HEADER) - (not any(splits))
    (table := folder / "events.csv").write_bytes(as_csv(row[:columns] for row in [HEADER, *rows]))
    return table


def window_config(**settings):
    return toy_config(**{"data__window": "auto", "model__num_segments": 4} | settings)


def colour_model(classes=3):
    model = ColourModel(classes)
    model.dropout.p = 0
    return model
