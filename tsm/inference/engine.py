"""Decides how a network runs when nothing is learnt: plain or folded, eagerly or as a graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tsm.config import Precision
from tsm.data.sampling import sample_segments
from tsm.device import choose_inference_dtype
from tsm.errors import TSMError
from tsm.inference.graphs import Function, Graph
from tsm.models.causal import exchanging, with_cached_shifts
from tsm.models.families import is_foldable
from tsm.models.fast.folded import fold
from tsm.models.fast.fused import frame_features
from tsm.models.network import TSM, runs_frame_by_frame
from tsm.models.stock import (
    has_global_hooks,
    is_bare,
    is_bare_throughout,
    is_library_method,
    is_stock,
)
from tsm.models.twin import evaluating
from tsm.ops import _dispatch
from tsm.ops.resnet._clip_logits import clip_logits

# Past this many values in a batch, the GPU takes longer than the host's launches.
_GRAPH_VALUES = 64 * 3 * 224 * 224
_MAX_GRAPHS = 4

Layers = Callable[[Tensor], Tensor]


class Engine:
    """Computes what `model` does in evaluation mode, in float32, for any number of threads.

    It may work on a copy of the weights: after the model has changed, use `current`.
    """

    encodes_frames = False
    """Whether `classify` of each frame's `encode` gives a clip's logits."""

    def __init__(self, model: nn.Module, precision: Precision = "auto") -> None:
        weight = next(model.parameters())
        self.device, self._precision = weight.device, precision
        self.dtype = choose_inference_dtype(precision, self.device)
        self.is_causal = runs_frame_by_frame(model)
        self.encodes_frames = _keeps_frames_apart(model)
        self._model: Any = evaluating(model)
        self._folds = (
            _dispatch.has_kernels(weight)
            and type(model) is TSM
            and model.fused
            and is_bare(model)
            and is_foldable(model._architecture["backbone"], model.backbone)
        )
        is_ours = self._folds and is_stock(model)
        self._replays = is_ours and weight.is_cuda
        self._fuses_classifier = is_ours and _has_plain_classifier(model)
        self._fingerprint = _fingerprint(model) if self._folds else None
        self._read_by_graphs = self._replays and model.state_dict()  # whatever becomes of the model
        self._graphs: dict[str, dict[torch.Size, Graph | None]] = defaultdict(dict)
        self._cache_shapes: dict[torch.Size, list[torch.Size]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graphs": defaultdict(dict)}  # a copy captures its own

    def current(self, model: nn.Module) -> "Engine":
        """This engine if it still computes what `model` does, or else a new one."""
        unchanged = self._folds and self._fingerprint == _fingerprint(model)
        return self if unchanged else Engine(model, self._precision)

    def __call__(self, clips: Tensor) -> Tensor:
        """Clips `[B, T, C, H, W]` to logits `[B, classes]`."""
        return self._run(self._logits, clips)[0]

    def features(self, clips: Tensor) -> Tensor:
        """Clips to the vectors `[B, T, D]` that the classifier would average."""
        if not isinstance(self._model, TSM):
            raise TSMError("only a tsm.TSM has features, not a module of your own")
        return self._run(self._features, clips)[0]

    def encode(self, frames: Tensor) -> Tensor:
        """Frames `[N, C, H, W]` through the backbone alone, to `[N, D]`."""
        return self._run(self._encoded, frames)[0]

    @torch.no_grad()
    def classify(self, encoded: Tensor) -> Tensor:
        """Clips of encoded frames `[B, T, D]` to logits."""
        with torch.autocast(self.device.type, enabled=False):
            return evaluating(self._model).classify(encoded.flatten(0, 1))

    def step(
        self, frames: Tensor, memory: Sequence[Tensor], num_segments: int
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits after each stream's next frame `[B, C, H, W]`, and the memory for the next.

        The memory starts empty. It holds a causal model's caches, a row a stream, or else the
        latest clip's frames, encoded if they can be, and repeated evenly until there are enough.
        """
        if self.is_causal:
            logits, *caches = (
                self._run(self._step, frames, *memory) if memory else self._step(frames)
            )
            return logits, caches
        keep, network = (self.encode, self.classify) if self.encodes_frames else (torch.clone, self)
        recent = [*memory, keep(frames)][-num_segments:]
        clip = [recent[index] for index in sample_segments(len(recent), num_segments)]
        return network(torch.stack(clip, dim=1)), recent

    def _run(self, function: Function, x: Tensor, *memory: Tensor) -> list[Tensor]:
        """A shape is captured when it comes a second time."""
        if not (self._replays and 0 < x.numel() <= _GRAPH_VALUES):
            return function(x, *memory)
        graphs = self._graphs[function.__name__]
        if x.shape not in graphs:
            graphs[x.shape] = None
        elif not graphs[x.shape] and sum(map(bool, [*graphs.values()])) < _MAX_GRAPHS:
            graphs[x.shape] = Graph(function, x, *memory)
        return (graphs[x.shape] or function)(x, *memory)

    @torch.no_grad()
    def _logits(self, clips: Tensor) -> list[Tensor]:
        model = evaluating(self._model)
        if self._folds and len(clips):
            head = partial(_fused_classify, model) if self._fuses_classifier else model.classify
            return [self._through(self._backbone, head, model.frames_of(clips))]
        with self._autocast():
            return [model(clips).float()]

    def _features(self, clips: Tensor) -> list[Tensor]:
        model = evaluating(self._model)
        frames = model.frames_of(clips)
        return [self._through(self._backbone_for(model, frames), model.embed, frames)]

    def _encoded(self, frames: Tensor) -> list[Tensor]:
        backbone = self._backbone_for(evaluating(self._model), frames)
        return [self._through(backbone, nn.Identity(), frames)]

    def _backbone_for(self, model: TSM, frames: Tensor) -> Layers:
        plain = partial(frame_features, model.backbone, fused=model.fused)
        return self._backbone if self._folds and len(frames) else plain

    def _step(self, frames: Tensor, memory: Tensor | None = None) -> list[Tensor]:
        """The caches travel as one tensor, since the host takes long over each."""
        caches = []
        if memory is not None:
            shapes = self._cache_shapes[frames.shape[1:]]
            parts = zip(memory.split([shape.numel() for shape in shapes], 1), shapes, strict=True)
            caches = [part.unflatten(1, shape).movedim(-1, 1) for part, shape in parts]
        with exchanging(caches) as kept:
            logits = self._through(self._causal_backbone, self._model.classifier, frames)
        kept = [cache.movedim(1, -1) for cache in kept]
        self._cache_shapes[frames.shape[1:]] = [cache.shape[1:] for cache in kept]
        return [logits, torch.cat([cache.flatten(1) for cache in kept], 1)] if kept else [logits]

    @torch.no_grad()
    def _through(self, backbone: Layers, head: Layers, frames: Tensor) -> Tensor:
        with self._autocast():
            features = backbone(frames)
        with torch.autocast(self.device.type, enabled=False):
            return head(features.float())

    def _autocast(self) -> torch.autocast:
        # A graph must not hold on to weights that autocast has cached, and will free.
        is_reduced = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype, is_reduced, cache_enabled=False)

    @cached_property
    def _backbone(self) -> Layers:
        return fold(self._model.backbone, self.dtype)

    @cached_property
    def _causal_backbone(self) -> Layers:
        backbone = with_cached_shifts(self._model.backbone, fused=self._folds)
        return fold(backbone, self.dtype) if self._folds else backbone


def check_finite(outputs: Tensor) -> Tensor:
    """Of a tensor on the host. Without it an overflow would look like an ordinary wrong answer."""
    if not np.isfinite(outputs.numpy()).all():  # one operation, where torch takes four
        raise TSMError(
            "the model's output is not finite: in half precision, try --precision fp32; "
            "otherwise its weights are damaged"
        )
    return outputs


def _has_plain_classifier(model: nn.Module) -> bool:
    layers = type(model.dropout), type(model.classifier)
    return layers == (nn.Dropout, nn.Linear) and is_library_method(model.classify)


def _fused_classify(model: TSM, features: Tensor) -> Tensor:
    return clip_logits(model.embed(features), model.classifier.weight, model.classifier.bias)


def _keeps_frames_apart(model: nn.Module) -> bool:
    """Hooks and a user's modules may bring frames together anywhere, or would be bypassed."""
    if type(model) is not TSM:
        return False
    network = model._architecture
    they_meet = network["shift"] != "none" or network["non_local"] or network["temporal_pool"]
    return not they_meet and is_bare_throughout(model)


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
