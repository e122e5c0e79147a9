"""Writes a model as ONNX, and proves the result in ONNX Runtime."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from tsm.checkpoints.model_file import METADATA_KEY, ModelInfo
from tsm.errors import TSMError
from tsm.files import new_file, write_file
from tsm.inference.recognizer import File, Model, as_recognizer
from tsm.models.causal import exchanging, with_cached_shifts
from tsm.models.network import TSM, runs_frame_by_frame

VERSION = 2
OPSET = 18
PACKAGES = ("onnx", "onnxruntime", "onnxscript")
TOLERANCE = 1e-3
# The check takes another batch size than the trace, which proves that the size is free.
TRACED_BATCH, CHECKED_BATCH = 2, 3


class _Step(nn.Module):
    """A causal model on one frame, with its caches as arguments and results."""

    def __init__(self, model: TSM) -> None:
        super().__init__()
        self.backbone, self.classifier = with_cached_shifts(model.backbone), model.classifier

    def forward(self, frame: Tensor, caches: list[Tensor]) -> tuple[Tensor, ...]:
        with exchanging(caches) as kept:
            return self.classifier(self.backbone(frame)), *kept


def export(model: Model, path: File, *, streaming: bool = False, **description: Any) -> float:
    """Writes a new .onnx file. Returns the most that one of its logits differed from PyTorch's.

    Args:
        model: A model file, a run folder, what `tsm.load` returns, or a module.
        streaming: Write a causal model's step, which takes a frame and caches.
        description: For a module, the arguments of `tsm.save`.
    """
    path = new_file(path, ".onnx")
    if not all(map(find_spec, PACKAGES)):
        raise TSMError(f"export needs more packages: pip install {' '.join(PACKAGES)}")
    recognizer = as_recognizer(model, "cpu", "fp32", description)
    network = copy.deepcopy(recognizer._model).to("cpu", torch.float32).eval()
    content, difference = _convert(network, recognizer._info(), streaming)
    write_file(path, content)
    return difference


@torch.no_grad()
def _convert(model: Any, info: ModelInfo, streaming: bool) -> tuple[bytes, float]:
    if streaming and not runs_frame_by_frame(model):
        raise TSMError(
            "only a model with the causal shift, and without heads, non-local blocks or temporal "
            "pooling, has a streaming step; export this one without --streaming"
        )
    steps = info.preprocessing
    shape = (steps.num_segments, len(steps.mean), steps.size, steps.size)
    example, clips = torch.randn(TRACED_BATCH, *shape), torch.randn(CHECKED_BATCH, *shape)
    program = _trace_step(model, example[:, 0].clone()) if streaming else _trace(model, example)
    # A reader of version 1 takes the centre of the frame, and the softmax.
    version = VERSION if info.multi_label or steps.region or steps.fit != "crop" else 1
    metadata = {"version": version, "streaming": streaming, **asdict(info)}
    program.model.metadata_props[METADATA_KEY] = json.dumps(metadata)
    content = program.model_proto.SerializeToString()

    if streaming:
        frames = model.frames_of(clips)
        expected = model.classifier(model.backbone(frames)).unflatten(0, clips.shape[:2])
    else:
        expected = model(clips)
    difference = (_run(content, clips, streaming) - expected).abs().max().item()
    if not difference <= TOLERANCE * max(1, expected.abs().max().item()):
        raise TSMError(
            f"the export failed its check: a logit differs from PyTorch's by {difference:.3g}"
        )
    return content, difference


def _trace(model: nn.Module, clips: Tensor) -> Any:
    return _to_onnx(model, (clips,), ({0: "batch"},), ["clips"], ["logits"])


def _trace_step(model: TSM, frame: Tensor) -> Any:
    step = _Step(model).eval()
    _, *caches = step(frame, [])
    names = [f"cache_{number}" for number in range(len(caches))]
    return _to_onnx(
        step,
        (frame, caches),
        ({0: "batch"}, [{0: "batch"} for _ in caches]),
        ["frame", *names],
        ["logits", *(f"next_{name}" for name in names)],
    )


def _to_onnx(
    module: nn.Module, example: tuple, free_axes: tuple, inputs: list[str], outputs: list[str]
) -> Any:
    with _quiet():
        program: Any = torch.onnx.export(
            module,
            example,
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=free_axes,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of the user's files
    return program


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and the check says more than it can."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _run(content: bytes, clips: Tensor, streaming: bool) -> Tensor:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    if not streaming:
        return torch.from_numpy(session.run(None, {"clips": clips.numpy()})[0])
    inputs, logits = session.get_inputs(), []
    caches = [torch.zeros(len(clips), *cache.shape[1:]).numpy() for cache in inputs[1:]]
    for frame in clips.unbind(1):
        values = zip(inputs, [frame.numpy(), *caches], strict=True)
        frame_logits, *caches = session.run(None, {entry.name: value for entry, value in values})
        logits.append(torch.from_numpy(frame_logits))
    return torch.stack(logits, dim=1)
