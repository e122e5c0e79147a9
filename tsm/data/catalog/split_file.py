"""Records which videos a run held out, so that they can be found again."""

import json
from collections.abc import Sequence
from pathlib import Path

from tsm.data.catalog.listing import Example, Splits, ordered
from tsm.errors import TSMError
from tsm.files import write_json

SPLIT_FILE = "split.json"
VERSION = 2


def write_split(folder: Path, splits: Splits) -> None:
    """A recording that was split by time has a cut, from which on its rows are for validation."""
    names = {split: list(dict.fromkeys(e.name for e in rows)) for split, rows in splits.items()}
    trained = set(names["train"])
    latest_first = sorted(splits.get("val", []), key=lambda example: -example.start)
    cuts = {example.name: example.start for example in latest_first if example.name in trained}
    content = {"version": VERSION, "cuts": cuts} if cuts else {"version": 1}
    write_json(folder / SPLIT_FILE, content | {"splits": names})


def read_split(folder: Path) -> dict[str, set[str]]:
    """The names of the videos in each split that the run made for itself."""
    return _read(folder)[0]


def split_again(folder: Path, examples: Sequence[Example]) -> Splits:
    names, cuts = _read(folder)

    def belongs(example: Example, split: str) -> bool:
        if example.name in cuts:
            return split == ("val" if example.start >= cuts[example.name] else "train")
        return example.name in names[split]

    return ordered({split: [e for e in examples if belongs(e, split)] for split in names})


def _read(folder: Path) -> tuple[dict[str, set[str]], dict[str, float]]:
    file = folder / SPLIT_FILE
    if not file.exists():
        return {}, {}
    try:
        record = json.loads(file.read_bytes())
        if record["version"] > VERSION:
            raise TSMError(f"{file} has format version {record['version']}. Upgrade tsm.")
        cuts = {name: float(time) for name, time in record.get("cuts", {}).items()}
        return {split: set(names) for split, names in record["splits"].items()}, cuts
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise TSMError(f"{file} is damaged: {error!r}") from None
