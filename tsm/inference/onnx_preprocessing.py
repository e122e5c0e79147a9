"""Has an ONNX file's own nodes do the preprocessing, at the places where ours would."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tsm.config import EvalConfig
from tsm.data.batch import Batch, BatchTransform
from tsm.data.plans import cut_views
from tsm.data.preprocessing import Preprocessing
from tsm.errors import ArgumentError
from tsm.inference.onnx_session import Session


@dataclass(frozen=True, kw_only=True)
class OnnxPreprocessing(Preprocessing):
    """Its own geometry passes on all that `cut` leaves, as it is."""

    cut: Session
    """Frames to the uint8 view of them, which is small enough to queue. Workers run it."""
    normalise: Session
    """From there to the network's input."""
    exported: Preprocessing
    """What those two do."""
    crop_scale: float = 1.0

    @classmethod
    def replacing(cls, steps: Preprocessing, cut: Session, normalise: Session) -> Preprocessing:
        kept = "num_segments", "size", "mean", "std", "sampling", "average"
        fields = {name: getattr(steps, name) for name in kept}
        return cls(**fields, fit="stretch", cut=cut, normalise=normalise, exported=steps)

    def framed(self, frames: Tensor) -> Tensor:
        if self.region and self.exported.region:  # a camera's replaces the one that `cut` takes
            (view,) = cut_views(frames, replace(self.exported, region=self.region))
            return view.compact().frames
        return self.cut(super().framed(frames))[0]

    def transform(self, device: torch.device) -> BatchTransform:
        return _Transform(self.normalise)

    def under(self, protocol: EvalConfig) -> Preprocessing:
        if protocol.crops != 1 or protocol.size not in (None, self.size):
            raise ArgumentError(
                f"a file with preprocessing takes one view of a frame, at {self.size} pixels; "
                f"use --eval.crops 1 and --eval.size {self.size}"
            )
        return self


class _Transform(BatchTransform):
    def __init__(self, normalise: Session) -> None:
        super().__init__("cpu")
        self._normalise = normalise

    def _clips(self, buffer: Tensor, batch: Batch) -> Tensor:
        boxes = batch.boxes[["offset", "frame_pitch", "row_pitch", "height", "width"]].tolist()
        views = (
            buffer[offset:].as_strided((batch.num_segments, height, width, 3), (*pitches, 3, 1))
            for offset, *pitches, height, width in boxes
        )
        return torch.stack([self._normalise(view)[0] for view in views])
