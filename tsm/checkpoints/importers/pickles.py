"""Reads the peers' pickled files as plain data. Nothing that a file names is imported or called."""

import pickle
import textwrap
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._weights_only_unpickler import _get_allowed_globals, get_globals_in_pkl

from tsm.errors import TSMError

_NUMPY = {
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")),
    *(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")),
}


class _Record:
    """Stands in for any class or function, and only remembers what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Mapping:
    """Stands in for a subclass of dict, as torch puts items into no other kind."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> dict[Any, Any]:
    if not path.is_file():
        raise TSMError(f"there is no checkpoint file {path}")
    if path.suffix.lower() in (".onnx", ".safetensors"):
        raise TSMError(f"cannot import {path}: give the .pth or .pdparams file that training wrote")
    try:
        content = _read_paddle(path) if path.suffix == ".pdparams" else _read_torch(path)
    except Exception as error:  # a damaged pickle can fail in any way
        # torch wraps the cause in advice to load the file unsafely.
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().split(". ")[0]
        raise TSMError(
            f"{path} is damaged, or is neither a PyTorch nor a .pdparams file of plain data: "
            + textwrap.shorten(cause.partition("\n")[0] or type(error).__name__, 160)
        ) from None
    if not isinstance(content, dict):
        raise TSMError(f"{path} holds no state dict; save the model's state_dict() instead")
    return content


def _read_torch(path: Path) -> object:
    """Objects, such as NumPy learning rates and MMEngine's logs, are training state: skip them."""
    names = set(_NUMPY)
    if zipfile.is_zipfile(path):
        names.update(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    else:
        with path.open("rb") as file:  # in the old format, three pickles come before the content
            names.update(*(get_globals_in_pkl(file) for _ in range(4)))
        names -= _get_allowed_globals().keys()
    stand_ins = [(_Mapping if name.lower().endswith("dict") else _Record, name) for name in names]
    with torch.serialization.safe_globals(list(stand_ins)), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


class _PaddleUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        plain = {"collections.OrderedDict": OrderedDict, "_codecs.encode": _latin1}
        allowed = dict.fromkeys(_NUMPY, _Record) | plain
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return allowed[f"{module}.{name}"]


def _latin1(text: str, _encoding: str) -> bytes:
    """Pickle's protocol 2 spells bytes this way."""
    return text.encode("latin1")


def _read_paddle(path: Path) -> object:
    with path.open("rb") as file:
        content = _PaddleUnpickler(file).load()
    content.pop("StructuredToParameterName@@", None)
    return {key: _tensor(array) for key, array in content.items()}


def _tensor(array: Any) -> torch.Tensor:
    """NumPy's own unpickling would also take arrays of objects, and so pointers, from a file."""
    if not isinstance(array, _Record):
        raise ValueError(f"it holds a {type(array).__name__} where an array should be")
    _, shape, dtype, is_fortran, data = array.state
    values = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])
    return torch.tensor(values.reshape(shape, order="F" if is_fortran else "C"))
