"""What can be asked about ONNX without the extra `export`, which brings its packages."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from tsm.errors import TSMError


def is_onnx(model: object) -> bool:
    if not isinstance(model, str | PathLike):
        return False
    return Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir()


def require_packages(job: str, *packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise TSMError(f"{job} needs more packages: pip install {' '.join(packages)}")
