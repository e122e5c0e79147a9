"""Replays a function's kernels as one CUDA graph, which spares the host a launch for each."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from tsm.ops._capture import capturing, own_stream

Function = Callable[..., list[Tensor]]
"""From an input and any number of caches, to an output and as many caches."""


class Graph:
    """`function`, for arguments shaped like `examples`. Threads and streams may share it.

    The function must not wait for the GPU. It is called twice, and never again.
    """

    def __init__(self, function: Function, *examples: Tensor) -> None:
        self._graph, self._lock = torch.cuda.CUDAGraph(), threading.Lock()
        with torch.cuda.device(examples[0].device), torch.inference_mode(False), torch.no_grad():
            self._input, *self._caches = inputs = [example.clone() for example in examples]
            self._stream, side = torch.cuda.current_stream(), own_stream(self._graph)
            side.wait_stream(self._stream)
            with torch.cuda.stream(side):  # a capture cannot compile, tune or make workspaces
                function(*inputs)
            with capturing(self._graph, side):
                self._output, *self._next_caches = function(*inputs)

    def __call__(self, x: Tensor, *caches: Tensor) -> list[Tensor]:
        with self._lock:
            stream = torch.cuda.current_stream(x.device)
            if stream != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
            self._input.copy_(x.detach())
            if caches:
                torch._foreach_copy_(self._caches, caches)
            self._graph.replay()
            copies = torch._foreach_mul(self._next_caches, 1) if caches else ()
            return [self._output.clone(), *copies]
