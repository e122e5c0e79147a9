"""The checkpoint file: nested plain data and tensors in safetensors, and what it was made from."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tsm.checkpoints.model_file import storable
from tsm.config import Config
from tsm.data.catalog import Catalog
from tsm.errors import TSMError
from tsm.files import sync_folder, write_file

VERSION = 1
METADATA_KEY = "tsm_checkpoint"
TENSOR = "$tensor"
MAY_CHANGE = (
    *("device", "data.root", "data.workers", "data.max_unreadable"),
    *("train.checkpoint_seconds", "eval.crops", "eval.clips", "eval.size"),
)


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        tensors[name := str(len(tensors))] = storable(tensor)
        return {TENSOR: name}

    text = json.dumps({"version": VERSION, **state}, default=set_aside)
    write_file(path, save(tensors, {METADATA_KEY: text}), replace=True)
    sync_folder(path.parent)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, framework="pt") as file:

            def put_back(entry: dict[str, Any]) -> Any:
                # A copy, or the mapped file would keep its room on the disk when it is replaced.
                return file.get_tensor(entry[TENSOR]).clone() if TENSOR in entry else entry

            state = json.loads(file.metadata()[METADATA_KEY], object_hook=put_back)
        if state["version"] > VERSION:
            raise TSMError(f"{path} has format version {state['version']}. Upgrade tsm.")
    except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise TSMError(f"{path} is damaged or is not a checkpoint: {error!r}") from None
    return state


def fixed_settings(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps({k: v for k, v in config.dotted().items() if k not in MAY_CHANGE}))


def describe_origin(config: Config, catalog: Catalog, processes: int) -> dict[str, Any]:
    """All that must be the same for a run to continue. Where the data lies is no part of it."""
    lists = {f"the {split} split": rows for split, rows in catalog.splits.items()}
    return {
        **fixed_settings(config),
        "the number of processes": processes,
        "the list of classes": _digest(catalog.classes, "names"),
        **{name: _digest(rows, "videos") for name, rows in lists.items()},
    }


def require_same_origin(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    # A setting that is newer than the checkpoint was at its default.
    before = fixed_settings(Config()) | before
    differences = [
        f"{name} was {before.get(name)} and is now {now.get(name)}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if differences:
        raise TSMError(
            f"cannot resume {folder}: {'; '.join(differences)}. "
            "Repeat the run's data and settings, or choose another --out."
        )


def _digest(items: list[Any], noun: str) -> str:
    return (
        f"{len(items)} {noun} (hash {hashlib.sha256(json.dumps(items).encode()).hexdigest()[:12]})"
    )
