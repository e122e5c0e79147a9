"""Replays the fused path's forward and backward passes as CUDA graphs, once they repeat.

Launching a ResNet-50's kernels takes Python as long as a fast GPU needs for 32 clips.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tsm.models.fast.resnet import Block, Layer, Parts
from tsm.ops._capture import SideWork, capturing, own_stream, side_stream
from tsm.ops.resnet._batch_norm import refuse_double_backward

_FIRST_REPEATS = 3
# A capture costs several steps. After a graph that did not win them back, the next waits longer.
_PAYING_REPLAYS = 10
_LATER_REPEATS = 50
# A graph keeps its memory. There must be room beside it for validation, and to spare.
_MEMORY_FACTOR = 3

Pass = Callable[[Tensor, SideWork], Iterable[list[Tensor]]]
"""Yields what the stem and then each stage hands on."""


class _Graphs:
    """One pass, captured. Its activations serve one forward pass at a time.

    Each stage has a backward graph of its own, so that DDP sends its gradients during the next.
    """

    def __init__(self, run: Pass, frames: Tensor, parts: Parts) -> None:
        layers = parts.layers
        self.frames = frames.to(computing_dtype(frames), copy=True)
        self.statistics = [buffer.detach() for _, norm in layers for buffer in norm.buffers()]
        self.forward = torch.cuda.CUDAGraph()
        self.backward: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]] = {}
        self.owner: Callable[[], object] = lambda: None

        with _aliased(layers), self.statistics_kept():  # cuDNN cannot tune in a capture
            out = _result(run, self.frames)
            self.grad_out = torch.zeros_like(out)
            torch.autograd.grad(out, _trained(layers), self.grad_out)
        del out
        torch.cuda.empty_cache()  # the graphs have a pool of their own
        with _aliased(layers) as self.leaves:
            self._capture(run, [*map(_trained, parts.layers_by_stage)])

    def _capture(self, run: Pass, trained: list[list[Tensor]]) -> None:
        stream, side = own_stream(self), SideWork(side_stream(self.frames.device))
        with capturing(self.forward, stream):
            inputs: list[list[Tensor]] = [[], *run(self.frames, side)]
        outputs = inputs.pop()
        self.out, grads = outputs[0].detach(), [self.grad_out]
        while outputs:
            taken, own = [x for x in inputs.pop() if x.requires_grad], trained.pop()
            with capturing(graph := torch.cuda.CUDAGraph(), stream, self.forward.pool()):
                try:
                    found = torch.autograd.grad(outputs, own + taken, grads)
                finally:
                    side.join()
            self.backward[len(trained)] = graph, found[: len(own)]
            outputs, grads = taken, list(found[len(own) :])

    @contextmanager
    def statistics_kept(self) -> Iterator[None]:
        kept = [tensor.clone() for tensor in self.statistics]
        try:
            yield
        finally:
            for tensor, value in zip(self.statistics, kept, strict=True):
                tensor.data.copy_(value)


@contextmanager
def _aliased(layers: list[Layer]) -> Iterator[list[Tensor]]:
    """Stands fresh leaves in for the parameters, whose hooks and streams a capture must avoid."""
    slots = _slots(layers)
    parameters = [owner[name] for owner, name in slots]
    leaves: list[Tensor] = [nn.Parameter(x.detach(), x.requires_grad) for x in parameters]
    try:
        for (owner, name), leaf in zip(slots, leaves, strict=True):
            owner[name] = leaf
        yield leaves
    finally:
        for (owner, name), parameter in zip(slots, parameters, strict=True):
            owner[name] = parameter


def _slots(layers: list[Layer]) -> list[tuple[dict[str, Any], str]]:
    return [
        (module._parameters, name)
        for conv, norm in layers
        for module, name in ((conv, "weight"), (norm, "weight"), (norm, "bias"))
    ]


def _trained(layers: list[Layer]) -> list[Tensor]:
    return [x for owner, name in _slots(layers) if (x := owner[name]).requires_grad]


def _replayed(graphs: _Graphs, frames: Tensor, parts: Parts) -> Tensor:
    """Autograd gets a node for each stage. Empty tensors link them, and lead it from the result."""
    link, trained = None, [*map(_trained, parts.layers_by_stage)]
    for stage in sorted(graphs.backward):
        link = _Stage.apply(graphs, stage, link, *trained[stage])
    return _Replay.apply(graphs, frames, link, [x for own in trained for x in own])


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graphs: _Graphs, stage: int, link: Tensor | None, *trained: Tensor
    ) -> Tensor:
        ctx.graphs, ctx.stage = graphs, stage
        return graphs.out.new_empty(0)

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        graph, grads = ctx.graphs.backward[ctx.stage]
        graph.replay()
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.graphs = None
        copies = torch._foreach_mul(grads, 1) if grads else ()
        return None, None, link if ctx.needs_input_grad[2] else None, *copies


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graphs: _Graphs, frames: Tensor, link: Tensor, trained: list[Tensor]
    ) -> Tensor:
        ctx.graphs, ctx.spent, graphs.owner = graphs, False, weakref.ref(ctx)
        ctx.save_for_backward(*trained)
        graphs.frames.copy_(frames)
        graphs.forward.replay()
        return graphs.out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        _ = ctx.saved_tensors  # raises if the weights have changed, or the graph has been freed
        graphs = ctx.graphs
        if ctx.spent:  # the last backward pass reused the activations' memory
            with graphs.statistics_kept():
                graphs.forward.replay()
        graphs.grad_out.copy_(grad)
        ctx.spent = True
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.graphs, graphs.owner = None, lambda: None
        return None, None, grad.new_empty(0), None


@dataclass
class _History:
    """How often the last pass has come in a row, and its graphs."""

    graphs: _Graphs | None = None
    key: object = None
    repeats: int = 0
    needed_repeats: int = _FIRST_REPEATS
    activation_bytes: int = 0


# Not attributes, so that a model can still be copied and pickled.
_HISTORIES: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()


def run_or_replay(run: Pass, frames: Tensor, backbone: nn.Module, parts: Parts) -> Tensor:
    """The result of `run`, which computes the backbone's `parts`."""
    if not (frames.is_cuda and torch.is_grad_enabled()):
        return _result(run, frames)
    parameters: list[Any] = [owner.get(name) for owner, name in _slots(parts.layers)]
    if not _may_capture(frames, parts, parameters):
        release_graphs(backbone)
        return _result(run, frames)

    key, history = _key(frames, parts, parameters), _HISTORIES.setdefault(backbone, _History())
    if key != history.key:
        if history.graphs:  # another pass beside them would double the memory
            has_paid = history.repeats - history.needed_repeats >= _PAYING_REPLAYS
            history.needed_repeats = _FIRST_REPEATS if has_paid else _LATER_REPEATS
            history.graphs = None
            torch.cuda.empty_cache()
        history.key, history.repeats = key, 0
    history.repeats += 1
    is_due = history.repeats == history.needed_repeats
    if is_due and _MEMORY_FACTOR * history.activation_bytes < _spare_bytes(frames.device):
        with torch.cuda.device(frames.device), suppress(torch.OutOfMemoryError):
            history.graphs = _Graphs(run, frames, parts)
    if history.graphs and history.graphs.owner() is None:
        return _replayed(history.graphs, frames, parts)
    if history.repeats != history.needed_repeats - 1:
        return _result(run, frames)
    before = torch.cuda.memory_allocated(frames.device)
    out = _result(run, frames)
    history.activation_bytes = torch.cuda.memory_allocated(frames.device) - before
    return out


def _result(run: Pass, frames: Tensor) -> Tensor:
    return deque(run(frames, SideWork()), maxlen=1)[0][0]


def computing_dtype(frames: Tensor) -> torch.dtype:
    kind = frames.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32


def release_graphs(backbone: nn.Module) -> None:
    _HISTORIES.pop(backbone, None)


def _may_capture(frames: Tensor, parts: Parts, parameters: list[Tensor]) -> bool:
    return (
        not frames.requires_grad
        and parts.is_standard
        and any(parameter.requires_grad for parameter in parameters)
        and len(set(map(id, parameters))) == len(parameters)
        and all(norm.momentum is not None for _, norm in parts.layers)  # or the host reads a count
        and not torch.cuda.is_current_stream_capturing()
        and not torch.is_anomaly_enabled()
        and not torch._C._len_torch_dispatch_stack()
        # Checkpointing and offloading want the activations, and may run within a backward pass.
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        and torch._C._current_graph_task_id() == -1
    )


def _key(frames: Tensor, parts: Parts, parameters: list[Tensor]) -> object:
    """All that a capture fixes."""
    cudnn: Any = torch.backends.cudnn
    layers = parts.layers
    return (
        (frames.shape, frames.dtype, computing_dtype(frames), threading.get_ident()),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),
        torch.backends.cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
        [(x.data_ptr(), x.requires_grad) for x in parameters],
        [
            (conv.stride, conv.padding, conv.dilation, norm.training, norm.momentum, norm.eps)
            for conv, norm in layers
        ],
        [x is not None and x.data_ptr() for _, norm in layers for x in norm._buffers.values()],
        [
            (repr(b.pool), b.shift and b.shift.extra_repr())
            for b in parts.blocks
            if isinstance(b, Block)
        ],
    )


def _spare_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
