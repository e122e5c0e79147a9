"""Runs an ONNX graph in ONNX Runtime, on tensors that lie on the host."""

from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from tsm.device import choose_device
from tsm.errors import ArgumentError, TSMError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL = 4  # any lesser message would repeat an exception

Provider = tuple[str, dict[str, int]]


class Session:
    """It can be pickled. By default it takes as many threads as torch does."""

    def __init__(self, graph: bytes, provider: Provider = (CPU, {}), threads: int = 0) -> None:
        self._graph, self._provider, self._threads = graph, provider, threads

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self._graph, self._provider, self._threads)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        arrays = (np.ascontiguousarray(x.detach().numpy()) for x in inputs)
        feed = dict(zip(self.inputs, arrays, strict=True))
        try:
            return [*map(torch.from_numpy, self.runtime.run(None, feed))]
        except Exception as error:  # ONNX Runtime's errors have no base of their own
            reason = " ".join(str(error).split())
            raise TSMError(f"ONNX Runtime cannot run the model: {reason:.300}") from None

    @cached_property
    def inputs(self) -> dict[str, list[Any]]:
        """The shape of each, without its batch."""
        return {value.name: value.shape[1:] for value in self.runtime.get_inputs()}

    @cached_property
    def outputs(self) -> dict[str, list[Any]]:
        return {value.name: value.shape[1:] for value in self.runtime.get_outputs()}

    @cached_property
    def runtime(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL
        options.intra_op_num_threads = self._threads or torch.get_num_threads()
        # Between runs, its threads would spin on the cores that decode.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        runtime = onnxruntime.InferenceSession(
            self._graph, options, [self._provider], enable_fallback=False
        )
        if self._provider[0] not in runtime.get_providers():
            raise TSMError("ONNX Runtime cannot start CUDA; check its libraries, or use the CPU")
        return runtime


def choose_provider(device: str | torch.device | None) -> Provider:
    """The CPU, unless CUDA is asked for."""
    if device is None or device == "auto":
        return CPU, {}
    if str(device).startswith("cuda") and CUDA not in onnxruntime.get_available_providers():
        raise ArgumentError(
            "this ONNX Runtime has no CUDA provider; use --device cpu, "
            "or install onnxruntime-gpu in place of onnxruntime"
        )
    chosen = choose_device(device)
    if chosen.type == "cuda":
        index = torch.cuda.current_device() if chosen.index is None else chosen.index
        return CUDA, {"device_id": index}
    if chosen.type != "cpu":
        raise ArgumentError(f"an ONNX file runs on cpu or cuda, not on {chosen}")
    return CPU, {}
