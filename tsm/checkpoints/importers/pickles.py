"""Reads the peers' pickled files as plain data. Nothing that a file names is imported or called."""

import pickle
import struct
import textwrap
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from tsm.errors import TSMError

_NUMPY = {
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")),
    *(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")),
}
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    f"{name}Storage": getattr(torch, {"Byte": "uint8", "Char": "int8"}.get(name, name.lower()))
    for name in (
        "BFloat16",
        "Bool",
        "Byte",
        "Char",
        "Double",
        "Float",
        "Half",
        "Int",
        "Long",
        "Short",
    )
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
        """Python 2 gave the items as a list here. Any other argument is a setting."""
        return OrderedDict(*(each for each in arguments[:1] if isinstance(each, list)))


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
    if not zipfile.is_zipfile(path):
        return _read_old_torch(path)
    names = {*_NUMPY, *torch.serialization.get_unsafe_globals_in_checkpoint(path)}
    stand_ins = [(_Mapping if name.lower().endswith("dict") else _Record, name) for name in names]
    with torch.serialization.safe_globals(list(stand_ins)), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


class _View(_Record):
    """Stands in for a tensor: its storage's key, its offset, its shape and its strides."""


class _OldTorchUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if name.startswith("_rebuild_tensor"):
            return _View
        if name == "_rebuild_parameter":
            return lambda view, *_: view
        return _STORAGES.get(name, _Mapping if name.lower().endswith("dict") else _Record)

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":
            return _Record
        _, dtype, key, _, _, *window = saved
        if any(window):
            raise ValueError("it is from before PyTorch 0.4")
        self.dtypes[key] = dtype
        return key


def _read_old_torch(path: Path) -> object:
    """The format before PyTorch 1.6, for which torch 2.16 has no safe reader.

    Its pickles are a magic number, a version, the system, the content and the storages' keys. Each
    storage follows as a count and the values.
    """
    with path.open("rb") as file:
        if _OldTorchUnpickler(file).load() != _OLD_TORCH_MAGIC:
            raise ValueError("it does not begin as one")
        for _ in range(2):
            _OldTorchUnpickler(file).load()
        content, storages = (unpickler := _OldTorchUnpickler(file)).load(), {}
        for key in _OldTorchUnpickler(file).load():
            dtype = unpickler.dtypes[key]
            size = struct.unpack("<Q", file.read(8))[0] * dtype.itemsize
            if size > path.stat().st_size - file.tell():
                raise ValueError("it is cut short")
            storages[key] = torch.empty(size // dtype.itemsize, dtype=dtype)
            file.readinto(storages[key].view(torch.uint8).numpy().data)

    def filled(value: Any, depth: int) -> object:
        if isinstance(value, _View):
            key, offset, shape, strides, *_ = value.arguments
            return storages[key].as_strided(shape, strides, offset)
        is_open = isinstance(value, dict) and depth
        return {k: filled(v, depth - 1) for k, v in value.items()} if is_open else value

    return filled(content, depth=2)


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
