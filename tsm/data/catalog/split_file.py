"""Records which videos a run held out, so that they can be found again."""

import json
from pathlib import Path

from tsm.data.catalog.listing import Splits
from tsm.errors import TSMError
from tsm.files import write_json

SPLIT_FILE = "split.json"
VERSION = 1


def write_split(folder: Path, splits: Splits) -> None:
    names = {split: list(dict.fromkeys(e.name for e in rows)) for split, rows in splits.items()}
    write_json(folder / SPLIT_FILE, {"version": VERSION, "splits": names})


def read_split(folder: Path) -> dict[str, set[str]]:
    """The names of the videos in each split that the run made for itself."""
    file = folder / SPLIT_FILE
    if not file.exists():
        return {}
    try:
        record = json.loads(file.read_bytes())
        if record["version"] > VERSION:
            raise TSMError(f"{file} has format version {record['version']}. Upgrade tsm.")
        return {split: set(names) for split, names in record["splits"].items()}
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise TSMError(f"{file} is damaged: {error!r}") from None
