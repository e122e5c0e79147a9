"""Writes a file so that a crash or a full disk leaves its last version whole."""

from pathlib import Path

from tsm.data.atomic import replacing


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
