"""Reads labels that a test writes into a folder."""

import json

import numpy as np
import pytest

from tests.toys import write_video
from tsm.config import DataConfig
from tsm.data.catalog.sources import read_catalog


def read(folder, files, **settings):
    """A lone file is given as DATA, and otherwise the folder. What is not text is JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, encoding="utf-8")
    data = folder / next(iter(files)) if len(files) == 1 else folder
    return read_catalog(data, DataConfig(workers=0, **settings))


def rows_of(catalog, split="all"):
    """With times that compare as equal after rounding."""
    return [(*row[:2], *map(pytest.approx, row[2:])) for row in catalog.splits[split]]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def blank_video(path, seconds):
    """At 8 frames a second."""
    write_video(path, np.zeros((8 * seconds, 16, 16, 3), np.uint8))
