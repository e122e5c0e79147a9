"""Writes TensorBoard's curves.

torch's SummaryWriter would do it in a thread, which answers a full disk with a traceback.
"""

import os
from pathlib import Path
from time import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tsm.errors import TSMError

CURVES_FILES = "events.out.tfevents.*"


class Curves:
    """Each attempt at a run has a file of its own. TensorBoard reads them in order of name."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CURVES_FILES.replace("*", f"{time():.6f}.{os.getpid()}")

    def add(self, epoch: int, scalars: dict[str, float]) -> None:
        events: list[dict[str, Any]] = []
        if not self._path.exists():
            # A start hides what an earlier attempt logged after its last checkpoint.
            events += [{"file_version": "brain.Event:2"}, {"session_log": {"status": "START"}}]
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        events.append({"summary": {"value": values}})
        try:
            with self._path.open("ab") as file:
                for fields in events:
                    event = Event(wall_time=time(), step=epoch, **fields)
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise TSMError(f"cannot write {self._path}: {error.strerror}") from None
