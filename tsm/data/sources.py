"""Tells which form a `DATA` has, and reads it."""

from os import PathLike
from pathlib import Path

from tsm.config import DataConfig
from tsm.data.catalog import Catalog
from tsm.data.class_folders import read_class_folders
from tsm.data.manifest import MANIFEST, read_manifest
from tsm.errors import TSMError


def read_catalog(data: str | PathLike[str], config: DataConfig | None = None) -> Catalog:
    data = Path(data)
    if not data.is_dir():
        raise TSMError(f"{data} is not a folder")
    if (data / MANIFEST).exists():
        return read_manifest(data)
    return read_class_folders(data)
