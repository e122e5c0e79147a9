"""The checkpoint file: nested plain data and tensors in safetensors."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from tsm.checkpoints.model_file import storable
from tsm.errors import TSMError
from tsm.files import sync_folder, write_file

VERSION = 1
METADATA_KEY = "tsm_checkpoint"
TENSOR = "$tensor"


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
