"""Replays a function's kernels as one CUDA graph, which spares the host a launch for each."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from tsm.ops._capture import capturing, own_stream

Function = Callable[..., list[Tensor]]


class Graph:
    """`function`, for arguments shaped like `examples`. Threads and streams may share it.

    The function must not wait for the GPU. It is called twice, and never again.
    """

    def __init__(self, function: Function, *examples: Tensor) -> None:
        self._graph, self._lock = torch.cuda.CUDAGraph(), threading.Lock()
        with torch.cuda.device(examples[0].device), torch.inference_mode(False), torch.no_grad():
            self._inputs = [example.clone() for example in examples]
            self._stream, side = torch.cuda.current_stream(), own_stream(self._graph)
            self._place = examples[0].get_device(), self._stream.cuda_stream
            side.wait_stream(self._stream)
            with torch.cuda.stream(side):  # a capture cannot compile, tune or make workspaces
                function(*self._inputs)
            with capturing(self._graph, side):
                self._outputs = function(*self._inputs)

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        with self._lock:
            self.lend(*arguments)
            return [output.clone() for output in self._outputs]

    def lend(self, *arguments: Tensor) -> Tensor:
        """For a sole user: the first output, which the next call overwrites."""
        device, handle = self._place
        # The public form of this call takes ten times as long.
        if torch._C._cuda_getCurrentRawStream(device) != handle:
            (stream := torch.cuda.current_stream(device)).wait_stream(self._stream)
            self._stream, self._place = stream, (device, stream.cuda_stream)
        for place, argument in zip(self._inputs, arguments, strict=True):
            place.copy_(argument.detach() if argument.requires_grad else argument)
        self._graph.replay()
        return self._outputs[0]
