"""Keeps a frozen backbone's features on the disk, for later runs: a file for each plan."""

import logging
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from tsm.cache_folder import SUFFIX, copies_in
from tsm.config import Decoder
from tsm.data.cache import decoders, filling, hashed, how_to_empty, identity, make_room
from tsm.data.plans import Views
from tsm.errors import TSMError
from tsm.files import write_file
from tsm.progress import say

log = logging.getLogger(__name__)

VERSION = 1  # of the files; a new one leaves the old to be evicted
VALUE, CHECKSUM_BYTES = np.dtype("<f4"), 4

Store = Callable[[Views, np.ndarray], None]


class FeatureCache:
    """`backbone` stands for its weights and the way that it runs, and `width` is its D.

    As with frames, a file's name is a hash of all that went into it, so it is never stale.
    """

    def __init__(
        self, folder: Path, limit: float, decoder: Decoder, backbone: object, width: int
    ) -> None:
        self._folder, self._limit, self._width = folder, limit, width
        self._makers = hashed([VERSION, decoders(decoder), backbone])
        self._sources: dict[Path, str] = {}
        self._own: set[Path] = set()

    def read(self, plan: Views) -> np.ndarray | None:
        """`[views, T, D]`, or None if they are absent or damaged."""
        with suppress(OSError):
            self._own.add(file := self._file(plan))
            features = unpack_features(file.read_bytes(), plan.steps.num_segments, self._width)
            with suppress(OSError):  # a cache that cannot be written still serves
                os.utime(file)
            return features
        return None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Waits for any other run that is filling the cache, and keeps the next one out."""
        with ExitStack() as ending:
            with self._dispensable():
                ending.enter_context(filling(self._folder))
            yield

    def storing(self, plans: Sequence[Views]) -> Store:
        """Within a turn: makes room for the plans, and returns what stores one while that lasts."""
        room, needed = 0.0, sum(map(self._bytes, plans))
        with self._dispensable():
            if self._limit:
                copies = copies_in(self._folder)
                others = [copy for copy in copies if copy not in self._own]
                room = make_room(self._folder, copies, others, self._limit, needed)
                size = decimal(int(min(needed, max(room, 0))))
                say(f"Storing features in {self._folder}: {size}. {how_to_empty(self._folder)}")
                if needed > room:
                    say(f"A later run computes the rest of {decimal(needed)}; see --data.cache_gb.")

        def store(plan: Views, features: np.ndarray) -> None:
            nonlocal room
            content = pack_features(features)
            if self._limit and (room := room - len(content)) >= 0:
                with self._dispensable():
                    write_file(self._file(plan), content, replace=True)

        return store

    @contextmanager
    def _dispensable(self) -> Iterator[None]:
        try:
            yield
        except (OSError, TSMError) as error:
            self._limit = 0
            log.warning("The features are not kept for later runs: %s. See --data.cache.", error)

    def _bytes(self, plan: Views) -> int:
        return plan.most * plan.steps.num_segments * self._width * VALUE.itemsize + CHECKSUM_BYTES

    def _file(self, plan: Views) -> Path:
        """A video is looked at once, before it is decoded, and may change after that."""
        path = plan.video
        assert isinstance(path, Path)
        if path not in self._sources:
            self._sources[path] = hashed(identity(path))
        name = hashed([self._makers, _form(plan)])
        return self._folder / f"{self._sources[path]}.{name}{SUFFIX}"


def _form(plan: Views) -> object:
    """All that decides which pixels a plan takes from its video."""
    steps = asdict(plan.steps) | {"average": None}
    return float(plan.start), float(plan.end), plan.most, plan.crops, steps


def pack_features(features: np.ndarray) -> bytes:
    values = features.astype(VALUE).tobytes()
    return values + zlib.crc32(values).to_bytes(CHECKSUM_BYTES, "little")


def unpack_features(content: bytes, frames: int, width: int) -> np.ndarray | None:
    with suppress(ValueError):
        features = np.frombuffer(content[:-CHECKSUM_BYTES], VALUE).reshape(-1, frames, width)
        if features.size and pack_features(features) == content:
            return features.astype(np.float32)
    return None
