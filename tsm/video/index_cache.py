"""Lets a dataset's workers share the packet indexes that are slow to build."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from tsm.errors import TSMError
from tsm.files import writing
from tsm.video.packet_index import PacketIndex, build_index

# Below this, indexing is a small part of reading a clip.
MIN_FRAMES = 1000


def cached_index(path: Path, folder: Path | None) -> PacketIndex:
    if folder is None or not path.is_file():
        return build_index(path)
    status = path.stat()
    identity = os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
    file = folder / f"{hashlib.sha256(identity).hexdigest()}.npz"
    if file.exists():
        with np.load(file) as arrays:
            fields = {name: a if a.ndim else a.item() for name, a in arrays.items()}
        fields["clock"] = fields["clock"] or None
        return PacketIndex(**fields)
    index = build_index(path)
    if len(index.frame_packets) >= MIN_FRAMES or not index.timed:
        # A full disk must cost only time.
        with suppress(TSMError), writing(file) as stream:
            np.savez(stream, allow_pickle=False, **vars(index) | {"clock": index.clock or ""})
    return index
