"""Runs a causal model's step from a frame on the host to logits on the host."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tsm.checkpoints.model_file import Preprocessing
from tsm.config import Precision
from tsm.data.augmentation import View, centre_view
from tsm.device import choose_inference_dtype
from tsm.inference.graphs import Graph
from tsm.models.causal import CausalStep
from tsm.models.causal_folded import FoldedStep
from tsm.models.network import TSM


class CausalRunner:
    """On CUDA, all that lies between the two copies, resizing included, is one graph."""

    mode = "causal"

    def __init__(self, model: TSM, steps: Preprocessing, precision: Precision) -> None:
        self.steps_a_clip = model.num_segments
        self._steps, self._device = steps, model.classifier.weight.device
        self._dtype = choose_inference_dtype(precision, self._device)
        self._is_fast = _can_replay(model)
        self._step = FoldedStep(model, self._dtype) if self._is_fast else CausalStep(model)
        mean, std = torch.tensor([steps.mean, steps.std], device=self._device).view(2, 3, 1, 1)
        self._scale, self._offset = 1 / (255 * std), -mean / std
        self._shape: torch.Size | None = None
        self._graph: Graph | None = None

    def __call__(self, frame: Tensor) -> Tensor:
        # Whole rows are one block of memory, which the host need not touch before the copy.
        view = centre_view(frame.shape[0], frame.shape[1], self._steps.crop_scale)
        rows = frame.narrow(0, view.top, view.height).to(self._device)
        if self._is_fast and frame.shape != self._shape:
            self._graph, self._shape = self._capture(view, rows), frame.shape
        return (self._graph(rows) if self._graph else self._compute(view, rows)).cpu()

    def reset(self) -> None:
        for shift in self._step.shifts:
            if shift.cache is not None:
                shift.cache.zero_()

    def _capture(self, view: View, rows: Tensor) -> Graph:
        """A graph's warm-up takes a step, which the caches must not remember."""
        before = [(s.cache, s.cache.clone()) for s in self._step.shifts if s.cache is not None]
        graph = Graph(partial(self._compute, view), rows)
        self.reset()
        for cache, content in before:
            cache.copy_(content)
        return graph

    @torch.inference_mode(False)
    @torch.no_grad()
    def _compute(self, view: View, rows: Tensor) -> Tensor:
        steps = self._steps
        box = rows.narrow(1, view.left, view.width).permute(2, 0, 1)[None]
        box = box.to(torch.float32, memory_format=torch.contiguous_format)
        pixels = interpolate(box, steps.size, mode="bilinear", antialias=steps.antialias)
        frame = torch.addcmul(self._offset, pixels, self._scale)
        autocasts = self._dtype != torch.float32 and not self._is_fast
        with torch.autocast(self._device.type, self._dtype, enabled=autocasts):
            return self._step(frame)[0].float()


def _can_replay(model: TSM) -> bool:
    return model.classifier.weight.is_cuda and model.fused
