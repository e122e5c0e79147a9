"""Runs an exported file in ONNX Runtime, where the model that it came from would run in torch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tsm.checkpoints.model_file import ModelInfo
from tsm.config import MAX_CLIP_VALUES
from tsm.errors import ArgumentError, TSMError
from tsm.inference.engine import Engine
from tsm.inference.onnx_file import FRAMES, LOGITS, NEXT, NORMALISED, VIEWS, OnnxFile
from tsm.inference.onnx_preprocessing import OnnxPreprocessing
from tsm.inference.onnx_session import Session, choose_provider


class OnnxEngine(Engine):
    """Its `device` is the host, from which ONNX Runtime itself copies to a GPU.

    Of `Engine` it keeps only the steps of a window, which need no module.
    """

    def __init__(self, network: Session, is_causal: bool) -> None:
        self.device, self.dtype, self.is_causal = torch.device("cpu"), torch.float32, is_causal
        self._network = network
        self._input, *self._caches = network.inputs.values()
        self._widths = [math.prod(shape) for shape in self._caches]

    def current(self, model: Any) -> Engine:
        return self if model is self else Engine(model)

    def __call__(self, clips: Tensor) -> Tensor:
        if (size := clips.shape[-1]) != (fixed := self._input[-1]):
            raise ArgumentError(
                f"this ONNX file takes frames of {fixed} pixels, not {size}; "
                f"use --eval.size {fixed}, or the model file that it was exported from"
            )
        if not self.is_causal:
            return self._network(clips)[0]
        memory: list[Tensor] = []
        each = []
        for frames in clips.unbind(1):
            logits, memory = self.step(frames, memory, clips.shape[1])
            each.append(logits)
        return torch.stack(each).mean(0)

    def features(self, clips: Tensor) -> Tensor:
        raise TSMError("an ONNX file has no features; use the model file that it was exported from")

    def step(
        self, frames: Tensor, memory: Sequence[Tensor], num_segments: int
    ) -> tuple[Tensor, list[Tensor]]:
        if not self.is_causal:
            return super().step(frames, memory, num_segments)
        (rows,) = memory or [torch.zeros(len(frames), sum(self._widths))]
        parts = zip(rows.split(self._widths, 1), self._caches, strict=True)
        logits, *kept = self._network(frames, *(part.unflatten(1, shape) for part, shape in parts))
        return logits, [torch.cat([cache.flatten(1) for cache in kept], 1)]


def open_engine(file: OnnxFile, device: str | torch.device | None) -> tuple[Engine, ModelInfo]:
    """The file's network, and a description whose preprocessing is the file's own if it has one."""
    info, form, provider = file.info, file.form, choose_provider(device)
    steps = info.preprocessing

    def started(inputs: list[str], outputs: list[str], **options: Any) -> Session:
        try:
            session = Session(file.part(inputs, outputs), **options)
            is_whole = [*session.inputs] == inputs
        except TSMError:
            raise
        except Exception as error:  # a broken graph fails in many ways, which share no base
            raise file.damaged(error) from None
        if not is_whole:
            raise file.damaged("an input is a constant")
        return session

    inputs, outputs = [form.network_input, *file.caches], [LOGITS]
    network = started(inputs, outputs + [NEXT + name for name in file.caches], provider=provider)
    (first, *caches), frame = network.inputs.values(), [len(steps.mean), steps.size, steps.size]
    fits = first == (frame if form.streaming else [steps.num_segments, *frame])
    fits &= network.outputs[LOGITS] == [len(info.classes)]
    fits &= bool(caches) == form.streaming and _are_bounded(caches)
    if form.takes_pixels:
        cut, normalise = started([FRAMES], [VIEWS], threads=1), started([VIEWS], [NORMALISED])
        fits &= normalise.outputs[NORMALISED] == frame
        info = replace(info, preprocessing=OnnxPreprocessing.replacing(steps, cut, normalise))
    if not fits:
        raise file.damaged("its graph does not match its metadata")
    return OnnxEngine(network, form.streaming), info


def _are_bounded(shapes: list[list[Any]]) -> bool:
    are_fixed = all(shape and {*map(type, shape)} == {int} for shape in shapes)
    return are_fixed and sum(map(math.prod, shapes)) <= MAX_CLIP_VALUES
