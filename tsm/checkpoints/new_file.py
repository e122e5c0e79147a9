"""Checks where a command is to write, before it starts on the work."""

import os
from pathlib import Path

from tsm.errors import ArgumentError


def new_file(name: str, *suffixes: str) -> Path:
    path = Path(name)
    if path.suffix.lower() not in suffixes:
        raise ArgumentError(f"{path} must end in {' or '.join(suffixes)}")
    if os.path.lexists(path):
        raise ArgumentError(f"{path} exists; remove it or choose another name")
    if not path.parent.is_dir():
        raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")
    return path
