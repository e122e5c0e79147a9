"""Replays a function's kernels as one CUDA graph, which spares the host a launch for each."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from tsm.ops._capture import capturing, own_stream


class Graph:
    """`function` of one tensor, for inputs shaped like `example`. Threads and streams may share it.

    The function must not wait for the GPU. It is called twice, and never again.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        self._graph, self._lock = torch.cuda.CUDAGraph(), threading.Lock()
        with torch.cuda.device(example.device), torch.inference_mode(False), torch.no_grad():
            self._input, self._stream = example.clone(), torch.cuda.current_stream()
            side = own_stream(self._graph)
            side.wait_stream(self._stream)
            with torch.cuda.stream(side):  # a capture cannot compile, tune or make workspaces
                function(self._input)
            with capturing(self._graph, side):
                self._output = function(self._input)

    def __call__(self, x: Tensor) -> Tensor:
        with self._lock:
            stream = torch.cuda.current_stream(x.device)
            if stream != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
            self._input.copy_(x)
            self._graph.replay()
            return self._output.clone()
