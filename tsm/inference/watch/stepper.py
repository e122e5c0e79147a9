"""Takes many streams a step further in one batch."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tsm.checkpoints.model_file import ModelInfo
from tsm.data.augmentation import View
from tsm.data.batch import Clip, pack
from tsm.inference.engine import Engine, check_finite
from tsm.inference.stream import Stream

GPU_FRAMES, CPU_FRAMES = 64, 8  # in a batch


class Stepper:
    """A batch has up to `most` streams. On CUDA it is padded to one of a few sizes, for graphs."""

    def __init__(self, engine: Engine, info: ModelInfo) -> None:
        self._engine, self._info, steps = engine, info, info.preprocessing
        self._pads = engine.device.type == "cuda"
        frames_a_step = 1 if engine.is_causal else steps.num_segments
        self.most = max((GPU_FRAMES if self._pads else CPU_FRAMES) // frames_a_step, 1)
        self._transform = steps.transform(engine.device)
        self._blank = Clip(torch.zeros(1, 1, 1, 3, dtype=torch.uint8), View(0, 0, 1, 1), steps.size)

    def warm_up(self, count: int) -> None:
        """Compiles and captures what `count` streams need, before any frame waits for it."""
        if self._pads:
            for size in {self._padded(n + 1) for n in range(min(count, self.most))}:
                streams = [Stream(self._engine, self._info) for _ in range(size)]
                for _ in range(3):
                    self(streams, [self._blank] * size)

    def __call__(self, streams: Sequence[Stream], clips: Sequence[Clip]) -> list[np.ndarray]:
        """Each stream's probabilities after its clip of one frame."""
        alike = defaultdict(list)  # a stream that has just begun remembers less than the others
        for stream, clip in zip(streams, clips, strict=True):
            alike[len(stream._memory)].append((stream, clip))
        logits: dict[Stream, Tensor] = {}
        for group in alike.values():
            logits |= self._step(*zip(*group, strict=True))
        return [stream._smoothed(logits[stream]).numpy() for stream in streams]

    def _step(self, streams: Sequence[Stream], clips: Sequence[Clip]) -> dict[Stream, Tensor]:
        spare = self._padded(len(streams)) - len(streams)
        frames = self._transform(pack([*clips, *[self._blank] * spare]))[0][:, 0]
        memories = [stream._memory for stream in [*streams, *[streams[0]] * spare]]
        memory = [torch.cat(rows) for rows in zip(*memories, strict=True)]
        logits, memory = self._engine.step(frames, memory, self._info.preprocessing.num_segments)
        for stream, *rows in zip(streams, *(part.split(1) for part in memory), strict=False):
            stream._memory = rows
        return dict(zip(streams, check_finite(logits[: len(streams)].cpu()), strict=True))

    def _padded(self, count: int) -> int:
        sizes = 1, self.most // 16, self.most // 4, self.most
        return next(size for size in sizes if size >= count) if self._pads else count
