"""Makes a stream's frames the model's input, one at a time, in the least time on the host."""

from functools import partial

import torch
from torch import Tensor

from tsm.data.augmentation import View
from tsm.data.batch import Batch, Clip, pack
from tsm.data.plans import cut_views
from tsm.data.preprocessing import Preprocessing
from tsm.inference.graphs import Graph


class Feed:
    """On CUDA, a size that comes twice in a row gets a graph, and its frames are never packed."""

    def __init__(self, steps: Preprocessing, device: torch.device) -> None:
        self._steps, self.transform = steps, steps.transform(device)
        self._replays = device.type == "cuda" and steps.antialias and steps.fit != "pad"
        self._shape: torch.Size | None = None
        self._graph: Graph | None = None
        self._rows = slice(None)

    def __call__(self, frame: Tensor) -> Tensor:
        """uint8 `[H, W, 3]` on the host to `[1, 3, size, size]`, which the next call may reuse."""
        if frame.shape != self._shape:
            self._shape, self._graph = frame.shape, None
        elif self._replays:
            self._graph = self._graph or self._capture(frame)
            return self._graph.lend(frame[self._rows])
        (clip,) = cut_views(frame[None], self._steps)
        # A GPU takes a large frame in sooner than the host can shrink it.
        is_quick = self.transform.device.type == "cuda"
        return self.transform(pack([clip if is_quick else clip.compact()]))[0][0]

    def _capture(self, frame: Tensor) -> Graph:
        """Whole rows are one block of memory, which the host need not touch before the copy."""
        top, left, height, width, _ = self._steps.seen(frame.shape[0], frame.shape[1])
        rows = frame[top : top + height]
        batch = pack([Clip(rows[None], View(0, left, height, width), self._steps.size)])
        self._rows = slice(top, top + height)
        self._box = batch.buffer[: batch.boxes.nbytes].to(self.transform.device)
        return Graph(partial(self._from_rows, batch), rows.contiguous().to(self._box.device))

    def _from_rows(self, batch: Batch, rows: Tensor) -> list[Tensor]:
        return [self.transform._clips(torch.cat([self._box, rows.flatten()]), batch)[0]]
