"""Writes outputs whole and never over another's, and clears away what a killed process left.

Each temporary file has a lock beside it. A lock ends with its process, however that dies, so a
temporary file whose lock can be taken is a leftover.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedWriter
from itertools import count
from pathlib import Path
from secrets import token_hex
from typing import Any

from tsm.errors import ArgumentError, TSMError

OWN_FILES = ".tsm-*"
PARTIAL_FILES = ".tsm-*.partial"
SCRATCH_FOLDERS = "tsm-indexes-*"
LOCK_FILE = ".tsm-lock"
POLL_SECONDS = 0.2

# The system's locks keep processes apart, and these entries keep threads apart.
_held: dict[tuple[int, Path], object] = {}


def new_file(
    name: str | os.PathLike[str], *suffixes: str, parents: bool = False, may_exist: bool = False
) -> Path:
    """Checks where a command is to write, before the work. `parents` allows absent folders."""
    path = Path(name)
    if path.suffix.lower() not in suffixes:
        raise ArgumentError(f"{path} must end in {' or '.join(suffixes)}")
    with _explaining(path):
        folder = next(filter(Path.exists, path.parents)) if parents else path.parent
        if not folder.is_dir():
            raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")
        if not may_exist and (path.is_symlink() or path.exists()):
            raise ArgumentError(f"{path} exists; remove it or choose another name")
        with _temporary(folder, PARTIAL_FILES):  # which shows that it is writable
            remove_leftovers(folder.glob(PARTIAL_FILES))
    return path


@contextmanager
def writing(path: Path, *, replace: bool = False) -> Iterator[BufferedWriter]:
    """The file appears whole or not at all. `replace` is for the files of a `locked` folder."""
    with _explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _temporary(path.parent, PARTIAL_FILES) as partial:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            try:
                if not replace:
                    path.touch(exist_ok=False)  # of several writers, only one gets past this
            except FileExistsError:
                raise TSMError(f"{path} exists by now, and is kept; choose another name") from None
            partial.replace(path)


def write_file(path: Path, content: bytes, *, replace: bool = False) -> None:
    with writing(path, replace=replace) as file:
        file.write(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_file(path, f"{json.dumps(content, indent=2)}\n".encode(), replace=True)


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or contents_of(folder)):
        raise TSMError(f"{folder} exists and is not an empty folder; choose another with --out")


def contents_of(folder: Path) -> set[Path]:
    return set(folder.iterdir()) - set(folder.glob(OWN_FILES))


def sync_folder(folder: Path) -> None:
    """Makes a renaming outlast a loss of power, on the systems that offer it."""
    with suppress(OSError), ExitStack() as closing:
        closing.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)


@contextmanager
def locked(folder: Path, on_waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """Keeps other runs out. Makes `folder` if need be, and removes it again if it is left empty.

    With `on_waiting` it waits for its turn, and calls that once if it has to.
    """
    with ExitStack() as ending:
        try:
            if not folder.exists():
                ending.callback(_remove_if_empty, folder)
            for attempt in count():
                with suppress(*[BlockingIOError] * bool(on_waiting)):
                    folder.mkdir(parents=True, exist_ok=True)
                    ending.enter_context(_holding(folder / LOCK_FILE))
                    break
                if on_waiting and not attempt:
                    on_waiting()
                time.sleep(POLL_SECONDS)
        except BlockingIOError:
            raise TSMError(f"another run is at work in {folder}; choose another folder") from None
        except OSError as error:
            message = f"cannot start a run in {folder}: {error.strerror}; choose another folder"
            raise TSMError(message) from None
        remove_leftovers(folder.glob(PARTIAL_FILES))
        yield


@contextmanager
def scratch_folder() -> Iterator[Path]:
    parent = Path(tempfile.gettempdir())
    remove_leftovers(parent.glob(SCRATCH_FOLDERS))
    with _temporary(parent, SCRATCH_FOLDERS) as folder:
        folder.mkdir(0o700)
        yield folder


def remove_leftovers(temporaries: Iterable[Path]) -> None:
    for path in temporaries:
        with suppress(OSError), _holding(_lock_of(path)) as is_locked:
            if is_locked:
                _remove(path)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TSMError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _temporary(folder: Path, pattern: str) -> Iterator[Path]:
    path = folder / pattern.replace("*", token_hex(8))
    with _holding(_lock_of(path)), _removing(path):
        yield path


def _lock_of(temporary: Path) -> Path:
    return temporary.with_name(f"{LOCK_FILE}-{temporary.stem.rpartition('-')[2]}")


@contextmanager
def _holding(lock: Path) -> Iterator[bool]:
    """Yields False on a file system without locks. Raises BlockingIOError if another holds it."""
    key, claim = (os.getpid(), lock.resolve()), object()
    if _held.setdefault(key, claim) is not claim:
        raise BlockingIOError
    try:
        with lock.open("ab") as file:
            is_locked = _try_lock(file.fileno())
            if not (lock.exists() and os.path.samestat(lock.stat(), os.fstat(file.fileno()))):
                raise BlockingIOError  # its holder removed it after we had opened it
            with _removing(lock):
                try:
                    yield is_locked
                finally:
                    if sys.platform == "win32":  # it does not remove an open file
                        file.close()
    finally:
        del _held[key]


def _try_lock(descriptor: int) -> bool:
    """No worker inherits this kind of lock, so none keeps it after its parent's death."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise BlockingIOError from None
    except OSError:
        return False
    return True


@contextmanager
def _removing(path: Path) -> Iterator[None]:
    owner = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == owner:  # and not a forked worker
            _remove(path)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
