"""Brings a traced network to int8 with ONNX Runtime's quantiser."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from torch import Tensor

from tsm.errors import TSMError
from tsm.exporting.trace import quiet
from tsm.files import scratch_folder
from tsm.inference.onnx_session import Session

# The second line is what a shift consists of. With it, a ResNet's blocks never leave int8.
OPS = [
    *("Conv", "Add", "Relu", "Clip", "MaxPool", "AveragePool"),
    *("Reshape", "Slice", "Split", "Concat"),
]


class _Reader(CalibrationDataReader):
    def __init__(self, feeds: Iterator[dict[str, Any]]) -> None:
        self._feeds = feeds

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def quantise(model: onnx.ModelProto, clips: Iterable[Tensor]) -> onnx.ModelProto:
    """The range of each tensor is measured on `clips`, each `[T, C, H, W]`."""
    nodes = list(model.graph.node)
    convolutions = [at for at, node in enumerate(nodes) if node.op_type == "Conv"]
    if len(convolutions) < 2:
        raise TSMError("--int8 is for networks of several convolutions; export this one without it")
    # The first convolution suffers most and gains least. What follows the last takes no time.
    in_float = nodes[: convolutions[0] + 1] + nodes[convolutions[-1] + 1 :]
    with scratch_folder() as folder, quiet():
        onnx.save(model, source := folder / "float32.onnx")
        quantize_static(
            source,
            result := folder / "int8.onnx",
            _Reader(_feeds(model, clips)),
            op_types_to_quantize=OPS,
            nodes_to_exclude=[node.name for node in in_float],
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # with 8-bit weights, sums overflow on x86 CPUs without VNNI
        )
        return onnx.load(result)


def _feeds(model: onnx.ModelProto, clips: Iterable[Tensor]) -> Iterator[dict[str, Any]]:
    """A step's caches are those that the clip's earlier frames have left."""
    names = [value.name for value in model.graph.input]
    if len(names) == 1:
        yield from ({names[0]: clip[None].numpy()} for clip in clips)
        return
    step = Session(model.SerializeToString())
    for clip in clips:
        memory = [torch.zeros(1, *step.inputs[name]) for name in names[1:]]
        for frame in clip.split(1):
            yield {name: x.numpy() for name, x in zip(names, [frame, *memory], strict=True)}
            memory = step(frame, *memory)[-len(memory) :]
