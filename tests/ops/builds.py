"""Keeps what the tests compile in `build/tests`, under a name made of all that went into it."""

import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory

FOLDER = Path(__file__).parents[2] / "build" / "tests"


def built(ingredients, suffix, build):
    """The file that `build(path)` writes. A build that fails leaves nothing behind."""
    path = FOLDER / (hashlib.sha256(repr(ingredients).encode()).hexdigest() + suffix)
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=FOLDER) as folder:
            build(Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path
