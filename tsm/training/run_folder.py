"""The folder that a training run writes."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from tsm.checkpoints.model_file import MODEL_FILE
from tsm.config import CONFIG_FILE, Config, load_config, read_recipe
from tsm.data.catalog.split_file import SPLIT_FILE
from tsm.distributed import first_only
from tsm.errors import TSMError
from tsm.files import contents_of, locked, require_unused, write_file, write_json
from tsm.training.curves import CURVES_FILES
from tsm.training.origin import fixed_settings, require_same_origin

CHECKPOINT_FILE = "checkpoint.safetensors"
METRICS_FILE = "metrics.json"
METRICS_VERSION = 1


def unused_folder(name: str) -> Path:
    """The first of runs/NAME, runs/NAME-2, ... that does not exist."""
    candidates = (Path("runs", name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(folder for folder in candidates if not folder.exists())


@contextmanager
def open_run(
    folder: Path, config: Config, resume: bool, ignored: Collection[str]
) -> Iterator[None]:
    """Claims `folder`, and gives it up again if the run fails before it has anything to keep."""

    def claim() -> None:
        ending.enter_context(locked(folder))
        if resume:
            _reopen(folder, config, ignored)
        else:
            _start(folder, config)
        ending.callback(_abandon, folder)

    with ExitStack() as ending:
        first_only(claim)
        yield


def _start(folder: Path, config: Config) -> None:
    if (folder / CHECKPOINT_FILE).exists():
        raise TSMError(
            f"{folder} exists and is not an empty folder; --resume continues the run in it, "
            "or choose another with --out"
        )
    require_unused(folder)
    write_config(folder, config)


def _reopen(folder: Path, config: Config, ignored: Collection[str]) -> None:
    """A run that was killed before its first checkpoint starts afresh."""
    if (folder / CHECKPOINT_FILE).exists():
        return
    if contents := contents_of(folder):
        recipe = folder / CONFIG_FILE
        if contents - set(_preliminaries(folder)) or not _is_resolved(recipe):
            raise TSMError(
                f"{folder} has other files but no checkpoint to resume; choose another --out"
            )
        before = fixed_settings(load_config(recipe))
        require_same_origin(folder, before, fixed_settings(config), ignored)
        _abandon(folder)
    _start(folder, config)


def _abandon(folder: Path) -> None:
    if not any((folder / name).exists() for name in (CHECKPOINT_FILE, MODEL_FILE)):
        for file in _preliminaries(folder):
            file.unlink()


def _is_resolved(recipe: Path) -> bool:
    """Whether a run wrote it. A user's own recipe must not be replaced."""
    stored = read_recipe(recipe) if recipe.is_file() else {}
    is_whole = stored.keys() >= {"version", "model", "data", "train", "device"}
    return is_whole and recipe.read_bytes() == yaml.safe_dump(stored, sort_keys=False).encode()


def _preliminaries(folder: Path) -> list[Path]:
    """What a run may have written before its first checkpoint."""
    patterns = SPLIT_FILE, CURVES_FILES, CONFIG_FILE
    return [file for pattern in patterns for file in folder.glob(pattern)]


def write_config(folder: Path, config: Config) -> None:
    write_file(folder / CONFIG_FILE, config.to_yaml().encode(), replace=True)


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    write_json(folder / METRICS_FILE, {"version": METRICS_VERSION, **metrics})
