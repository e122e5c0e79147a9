"""The folder that training keeps decoded frames and their features in."""

import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from tsm.files import PARTIAL_FILES, remove_leftovers

SUFFIX = ".cached"  # not a video's, or a cache among class folders would become a class
# Nothing else is ever removed, as the folder may be anybody's.
COPIES = f"{'[0-9a-f]' * 32}.*{SUFFIX}"


def cache_folder(setting: bool | str | os.PathLike[str] | None = None) -> Path:
    """For a value of `data.cache`."""
    if setting is None or isinstance(setting, bool) or setting == "auto":
        return user_cache_path("tsm") / "frames"
    return Path(setting).expanduser()


def copies_in(folder: Path) -> dict[Path, int]:
    """Each one's bytes, from the least recently used."""
    found = []
    for path in folder.glob(COPIES):
        with suppress(FileNotFoundError):
            found.append(((status := path.stat()).st_mtime_ns, path, status.st_size))
    return {path: size for _, path, size in sorted(found)}


def clear_cache(folder: str | os.PathLike[str] | None = None) -> int:
    """Empties the cache of frames and features, and returns the bytes freed. A run goes on."""
    copies = copies_in(folder := cache_folder(folder))
    for path in copies:
        path.unlink(missing_ok=True)
    remove_leftovers(folder.glob(PARTIAL_FILES))
    return sum(copies.values())
