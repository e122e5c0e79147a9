"""Runs a model for inference alone, on the fastest path that suits it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tsm.config import Precision
from tsm.device import choose_inference_dtype
from tsm.errors import TSMError
from tsm.inference.graphs import Graph
from tsm.models.fast.folded import FoldedResNet
from tsm.models.fast.resnet import (
    LIBRARIES,
    has_global_hooks,
    is_bare,
    is_bare_throughout,
    read_resnet,
)
from tsm.models.network import TSM
from tsm.ops import _dispatch

# Past this many values in a batch, the GPU takes longer than the host's launches.
_GRAPH_VALUES = 64 * 3 * 224 * 224
_MAX_GRAPHS = 4


class Engine:
    """Turns clips `[B, T, 3, H, W]` into float32 logits, as `model` does in evaluation mode.

    It may work on a copy of the weights: after the model has changed, use `current`.
    """

    def __init__(self, model: nn.Module, precision: Precision = "auto") -> None:
        self._model: Any = model
        self._precision = precision
        self.device = next(model.parameters()).device
        self.dtype = choose_inference_dtype(precision, self.device)
        self._folded: FoldedResNet | None = None
        self._graphs: dict[torch.Size, Graph | None] = {}
        self._replayable = False
        self._fingerprint: object = None
        has_kernels = _dispatch.has_kernels(next(model.parameters()))
        if has_kernels and type(model) is TSM and model.fused and is_bare(model):
            self._prepare(model)

    @torch.no_grad()
    def _prepare(self, model: TSM) -> None:
        if parts := read_resnet(model.backbone):
            self._folded = FoldedResNet(parts, self.dtype)
        packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
        self._replayable = (
            self.device.type == "cuda" and is_bare_throughout(model) and packages <= set(LIBRARIES)
        )
        self._fingerprint = _fingerprint(model)
        self._read_by_graphs = model.state_dict()  # kept alive, whatever becomes of the model

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graphs": {}}  # a copy captures its own

    def current(self, model: nn.Module) -> "Engine":
        """This engine if it still computes what `model` does, or else a new one."""
        unchanged = self._fingerprint is not None and self._fingerprint == _fingerprint(model)
        return self if unchanged else Engine(model, self._precision)

    def __call__(self, clips: Tensor) -> Tensor:
        if not (self._replayable and 0 < clips.numel() <= _GRAPH_VALUES):
            return self._run(clips)
        # A shape is captured when it comes a second time.
        graph = self._graphs.get(clips.shape)
        if graph is None and clips.shape in self._graphs:
            graph = self._graphs[clips.shape] = Graph(self._run, clips)
        elif graph is None and len(self._graphs) < _MAX_GRAPHS:
            self._graphs[clips.shape] = None
        return self._run(clips) if graph is None else graph(clips)

    @torch.no_grad()
    def _run(self, clips: Tensor) -> Tensor:
        model, kind = self._model, self.device.type
        reduced = self.dtype != torch.float32
        # A graph must not hold on to weights that autocast has cached, and will free.
        with _evaluating(model), torch.autocast(kind, self.dtype, reduced, cache_enabled=False):
            if self._folded is None or not len(clips):
                return model(clips).float()
            features = model.backbone.forward_head(self._folded(model.frames_of(clips)))
            with torch.autocast(kind, enabled=False):
                return model.classify(features.float())


def check_finite(outputs: Tensor) -> Tensor:
    """Of a tensor on the host. Without it an overflow would look like an ordinary wrong answer."""
    if not np.isfinite(outputs.numpy()).all():  # one operation, where torch takes four
        raise TSMError(
            "the model's output is not finite: in half precision, try --precision fp32; "
            "otherwise its weights are damaged"
        )
    return outputs


@torch.no_grad()
def infer(model: nn.Module, clips: Tensor) -> Tensor:
    """The plain module's logits in evaluation mode."""
    with _evaluating(model):
        return model(clips).float()


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Each submodule gets its mode back, for further training."""
    training = [module for module in model.modules() if module.training]
    if training:
        model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


@torch.no_grad()
def _fingerprint(model: nn.Module) -> object:
    """Version counters miss writes through `.data` and BatchNorm's; norms miss permutations."""
    modules = list(model.modules())
    tensors = [
        tensor
        for module in modules
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None and tensor.is_floating_point()
    ]
    return (
        [(module, type(module), is_bare(module), _settings(module)) for module in modules],
        [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors],
        torch.stack(torch._foreach_norm(tensors, 1)).tolist(),
        has_global_hooks(),
    )


def _settings(module: nn.Module) -> list[object]:
    plain = (bool, int, float, str, tuple)
    return [
        value
        for name, value in vars(module).items()
        if (type(value) in plain or callable(value)) and name != "training"
    ]
