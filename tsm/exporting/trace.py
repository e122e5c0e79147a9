"""Traces a network, or a causal one's step, into an ONNX graph."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tsm.checkpoints.model_file import ModelInfo
from tsm.errors import TSMError
from tsm.inference.onnx_file import CACHE, HISTORY, LOGITS, NEXT, PROBABILITIES, Form
from tsm.models.causal import exchanging, with_cached_shifts
from tsm.models.network import TSM
from tsm.models.tasks import Task

OPSET = 18
TRACED_BATCH = 2  # a size of one would be taken for a constant


class _Step(nn.Module):
    """A causal model on one frame, with its caches as arguments and results."""

    def __init__(self, model: TSM) -> None:
        super().__init__()
        self.backbone, self.classifier = with_cached_shifts(model.backbone), model.classifier

    def forward(self, frame: Tensor, caches: list[Tensor]) -> tuple[Tensor, ...]:
        with exchanging(caches) as kept:
            return self.classifier(self.backbone(frame)), *kept


class _Answering(nn.Module):
    """Adds the probabilities, after the logits. A step's are those of its latest clip."""

    def __init__(self, network: nn.Module, task: Task) -> None:
        super().__init__()
        self.network, self._task = network, task

    def forward(self, x: Tensor, memory: list[Tensor] | None = None) -> tuple[Tensor, ...]:
        if memory is None:
            return (logits := self.network(x)), self._task.probabilities(logits)
        *caches, history = memory
        logits, *kept = self.network(x, caches)
        # A row ends with a one, so that the sum also counts the frames since the start.
        history = torch.cat([history, pad(logits, (0, 1), value=1)[:, None]], 1)[:, 1:]
        sums = history.sum(1)
        return logits, self._task.probabilities(sums[:, :-1] / sums[:, -1:]), *kept, history


@torch.no_grad()
def trace(model: Any, info: ModelInfo, form: Form) -> onnx.ModelProto:
    """It takes normalised frames. Its first output is the logits, even if probabilities follow."""
    steps, memory = info.preprocessing, {}
    clip = [] if form.streaming else [steps.num_segments]
    x = torch.randn(TRACED_BATCH, *clip, len(steps.mean), steps.size, steps.size)
    if form.streaming:
        model = _Step(model).eval()
        memory = {f"{CACHE}{number}": cache for number, cache in enumerate(model(x, [])[1:])}
    if form.streaming and form.takes_pixels:
        memory[HISTORY] = torch.ones(TRACED_BATCH, steps.num_segments, len(info.classes) + 1)
    answers = [LOGITS, PROBABILITIES] if form.takes_pixels else [LOGITS]
    free = {0: "batch"}
    with quiet(), _explaining():
        program: Any = torch.onnx.export(
            _Answering(model, info.task).eval() if form.takes_pixels else model,
            (x, [*memory.values()]) if memory else (x,),
            input_names=[form.network_input, *memory],
            output_names=[*answers, *(NEXT + name for name in memory)],
            dynamic_shapes=(free, [free] * len(memory)) if memory else (free,),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of the user's files
    return program.model_proto


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TSMError(
            f"PyTorch cannot trace this module for ONNX ({reason:.300}); it must use ops that "
            "ONNX has, and neither branch on a tensor's values nor loop over the batch"
        ) from error


@contextmanager
def quiet() -> Iterator[None]:
    """ONNX's tools warn of their own internals, and the export's check says more than they can."""
    logging.disable(max(disabled := logging.root.manager.disable, logging.WARNING))
    logging.root.addHandler(handler := logging.NullHandler())  # or they would install their own
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(disabled)
