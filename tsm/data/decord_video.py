"""The decord reader, for scores comparable with those of codebases that use it."""

from pathlib import Path

import torch

from tsm.data.packet_index import build_index
from tsm.data.video import Video
from tsm.errors import TSMError, VideoError


class DecordVideo(Video):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._index = build_index(path)
        self.duration = self._index.duration

    def __len__(self) -> int:
        return len(self._index.frame_packets)

    def _decode(self, indices: list[int]) -> torch.Tensor:
        import decord

        reader = decord.VideoReader(str(self.path), num_threads=1)
        return torch.from_numpy(reader.get_batch(indices).asnumpy())
