"""The preprocessing as ONNX nodes, for frames of any size.

The geometry is not stated again here: `Preprocessing.seen` runs on numbers that record their
arithmetic as nodes.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from tsm.data.augmentation import region_view
from tsm.data.batch import MAX_SURPLUS
from tsm.data.preprocessing import PADDING, Preprocessing
from tsm.inference.onnx_file import FRAMES, NORMALISED, PIXELS, VIEWS


class _Nodes:
    def __init__(self) -> None:
        self.added: list[onnx.NodeProto] = []

    def __call__(self, op: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Adds a node, and returns its output's name. An input that is no name is a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = output or f"{PIXELS}_{len(self.added)}"
        self.added.append(helper.make_node(op, names, [output], output, **attributes))
        return output

    def number(self, op: str, *numbers: Any) -> Any:
        return _Number(self, self(op, *map(_operand, numbers)))

    def integers(self, *numbers: Any) -> str:
        return self("Cast", self("Concat", *map(_operand, numbers), axis=0), to=TensorProto.INT64)

    def shape(self, x: str) -> list[Any]:
        sides = self("Cast", self("Shape", x), to=TensorProto.DOUBLE)
        return [_Number(self, self("Gather", sides, np.array([axis]))) for axis in range(4)]

    def _constant(self, value: Any) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(value)))


@dataclass(frozen=True)
class _Number:
    """A float64, as Python's are. Both round a half to the even side."""

    nodes: _Nodes
    name: str

    def __add__(self, other: Any) -> Any:
        return self.nodes.number("Add", self, other)

    def __sub__(self, other: Any) -> Any:
        return self.nodes.number("Sub", self, other)

    def __mul__(self, other: Any) -> Any:
        return self.nodes.number("Mul", self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        return self.nodes.number("Floor", self.nodes.number("Div", self, other))

    def __round__(self) -> Any:
        return self.nodes.number("Round", self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        nodes = next(number.nodes for number in args if isinstance(number, cls))
        return nodes.number({torch.sym_min: "Min", torch.sym_max: "Max"}[function], *args)


def _operand(number: Any) -> Any:
    return number.name if isinstance(number, _Number) else np.array([number], np.float64)


def with_preprocessing(traced: onnx.ModelProto, steps: Preprocessing) -> onnx.ModelProto:
    """A copy that takes uint8 pixels in place of its first input, and hides its first output."""
    graph = (model := copy.deepcopy(traced)).graph
    first, add, size = graph.input[0], _Nodes(), steps.size
    clip = [steps.num_segments] * (len(first.type.tensor_type.shape.dim) - 4)
    frame = add("Shape", PIXELS, start=-3)
    add("Reshape", PIXELS, add("Concat", np.array([-1]), frame, axis=0), output=FRAMES)
    add("Identity", _shrunk(add, _seen(add, FRAMES, steps), steps), output=VIEWS)
    add("Identity", _normalised(add, VIEWS, steps), output=NORMALISED)
    add("Reshape", NORMALISED, np.array([-1, *clip, 3, size, size]), output=first.name)

    nodes = [*add.added, *graph.node]
    graph.ClearField("node")
    graph.node.extend(nodes)
    uint8, declare = TensorProto.UINT8, helper.make_tensor_value_info
    graph.value_info.extend(
        [
            declare(FRAMES, uint8, ["frames", "height", "width", 3]),
            declare(VIEWS, uint8, ["frames", "rows", "columns", 3]),
            declare(NORMALISED, TensorProto.FLOAT, ["frames", 3, size, size]),
            first,
            graph.output.pop(0),
        ]
    )
    first.CopyFrom(declare(PIXELS, uint8, ["batch", *clip, "height", "width", 3]))
    return model


def _seen(add: _Nodes, frames: str, steps: Preprocessing) -> str:
    _, *sides, _ = add.shape(frames)
    seen = steps.seen(*sides)
    box = region_view(sides[0], sides[1], steps.region) if steps.fit == "pad" else seen
    bottom, right = box.top + box.height, box.left + box.width
    corners = add.integers(box.top, box.left), add.integers(bottom, right)
    frames = add("Slice", frames, *corners, np.array([1, 2]))
    if steps.fit != "pad":
        return frames
    before = box.top - seen.top, box.left - seen.left
    after = seen.top + seen.height - bottom, seen.left + seen.width - right
    return add("Pad", frames, add.integers(0, *before, 0, 0, *after, 0), np.uint8(PADDING))


def _shrunk(add: _Nodes, views: str, steps: Preprocessing) -> str:
    """Where `cut_views` or `Clip.compact` resize in uint8, which rounds after each axis."""
    count, height, width, _ = add.shape(views)
    small = add.integers(count, steps.size, steps.size, 3)
    if steps.antialias:
        is_large = add("Greater", _operand(height * width), _operand(MAX_SURPLUS * steps.size**2))
        return _resize(add, views, add("Where", is_large, small, add("Shape", views)), True)
    # On uint8, ONNX Runtime's plain resize would round down.
    views = add("Cast", views, to=TensorProto.FLOAT)
    for shape in add.integers(count, height, steps.size, 3), small:
        views = add("Floor", add("Add", _resize(add, views, shape, False), np.float32(0.5)))
    return add("Cast", views, to=TensorProto.UINT8)


def _normalised(add: _Nodes, views: str, steps: Preprocessing) -> str:
    planes = add("Cast", add("Transpose", views, perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    planes = _resize(add, planes, add.integers(add.shape(views)[0], 3, *[steps.size] * 2), True)
    mean, std = 255 * np.array([steps.mean, steps.std], np.float32).reshape(2, 3, 1, 1)
    return add("Div", add("Sub", planes, mean), std)


def _resize(add: _Nodes, x: str, shape: str, antialias: bool) -> str:
    """torch's filter gives no weight to what lies past an edge, where ONNX's repeats the edge."""
    filtering: dict[str, Any] = {"antialias": 1, "exclude_outside": 1} if antialias else {}
    return add("Resize", x, "", "", shape, mode="linear", **filtering)
