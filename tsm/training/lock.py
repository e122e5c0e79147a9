"""Keeps a second run out of a folder in which one is at work."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tsm.errors import TSMError

LOCK_FILE = ".tsm-lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes `folder` if need be, and removes it again if it is left empty."""
    existed, lock = folder.exists(), folder / LOCK_FILE
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = lock.open("ab")
    except OSError as error:
        message = f"cannot start a run in {folder}: {error.strerror}; choose another with --out"
        raise TSMError(message) from None
    with file:
        if not _try_lock(file):
            raise TSMError(f"another run is at work in {folder}; stop it, or choose another --out")
        try:
            yield
        finally:
            file.close()  # NFS and Windows do not remove an open file
            lock.unlink(missing_ok=True)
            if not existed and not any(folder.iterdir()):
                folder.rmdir()


def _try_lock(file: BinaryIO) -> bool:
    """This kind of lock ends with its process, however that dies, and no worker inherits it."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # some cluster file systems have no locks
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return False
    return True
