"""The folder that a training run writes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from tsm.checkpoints.atomic import write_atomically
from tsm.checkpoints.model_file import MODEL_FILE
from tsm.config import Config
from tsm.data.catalog import Splits
from tsm.errors import TSMError

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.json"
SPLIT_FILE = "split.json"
METRICS_VERSION = 1
SPLIT_VERSION = 1


def unused_folder(name: str) -> Path:
    """The first of runs/NAME, runs/NAME-2, ... that does not exist."""
    candidates = (Path("runs", name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(folder for folder in candidates if not folder.exists())


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TSMError(f"{folder} exists and is not an empty folder; choose another with --out")


@contextmanager
def new_run(folder: Path, config: Config) -> Iterator[None]:
    """Claims `folder`, and gives it up again if the run fails before it has a model to show."""
    require_unused(folder)
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Exclusive, so that of two runs started together only one gets the folder.
        (folder / CONFIG_FILE).touch(exist_ok=False)
    except OSError as error:
        message = f"cannot start a run in {folder}: {error.strerror}; choose another with --out"
        raise TSMError(message) from None
    try:
        write_atomically(folder / CONFIG_FILE, config.to_yaml().encode())
        yield
    finally:
        if not (folder / MODEL_FILE).exists():
            for name in CONFIG_FILE, METRICS_FILE, SPLIT_FILE:
                (folder / name).unlink(missing_ok=True)
            if not existed and not any(folder.iterdir()):
                folder.rmdir()


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    _write_json(folder / METRICS_FILE, {"version": METRICS_VERSION, **metrics})


def write_split(folder: Path, splits: Splits) -> None:
    names = {split: list(dict.fromkeys(e.name for e in rows)) for split, rows in splits.items()}
    _write_json(folder / SPLIT_FILE, {"version": SPLIT_VERSION, "splits": names})


def read_split(folder: Path) -> dict[str, set[str]]:
    """The names of the videos in each split that the run made for itself."""
    file = folder / SPLIT_FILE
    if not file.exists():
        return {}
    try:
        record = json.loads(file.read_bytes())
        if record["version"] > SPLIT_VERSION:
            raise TSMError(f"{file} has format version {record['version']}. Upgrade tsm.")
        return {split: set(names) for split, names in record["splits"].items()}
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise TSMError(f"{file} is damaged: {error!r}") from None


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, f"{json.dumps(content, indent=2)}\n".encode())
