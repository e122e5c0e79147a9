"""Where in each frame a network finds its evidence for a class."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tsm.errors import TSMError
from tsm.models.families import family_of
from tsm.models.network import TSM
from tsm.models.shift import first_layer
from tsm.models.twin import twin


class _Tap(nn.Module):
    """Keeps what passes through it, for gradients to stop at."""

    def forward(self, x: Tensor) -> Tensor:
        self.features = x.detach().requires_grad_()
        return self.features


@torch.enable_grad()
def class_activations(model: TSM, clip: Tensor, labels: set[int]) -> dict[int, Tensor]:
    """Grad-CAM `[T, h, w]`. Under the plain average head, that is the class activation map."""
    features, pooled = _feature_map(model, model.frames_of(clip))
    logits, maps = model.classify(pooled)[0], {}
    for label in labels:
        (weights,) = torch.autograd.grad(logits[label], features, retain_graph=True)
        heat = _sum_channels(weights * features.detach(), model).relu().cpu()
        maps[label] = heat / heat.max().clamp_min(torch.finfo(heat.dtype).tiny)
    return maps


def _feature_map(model: TSM, frames: Tensor) -> tuple[Tensor, Tensor]:
    """The last features of each place that reach the classifier, and the backbone's result."""
    backbone: Any = model.backbone
    if getattr(backbone, "global_pool", None) != "token":
        with torch.no_grad():
            features = backbone.forward_features(frames)
        if not isinstance(features, Tensor):
            raise _no_map(model)
        return features.requires_grad_(), backbone.forward_head(features)

    # Only the class token goes on, so the places last count in what the last attention reads.
    family = family_of(model.architecture["backbone"])
    if not (family and family.has_tokens):
        raise _no_map(model)
    backbone, tap = twin(backbone), _Tap()
    block = backbone.blocks[-1]
    name = first_layer(block)
    block.set_submodule(name, nn.Sequential(block.get_submodule(name), tap))
    pooled = backbone(frames)
    return tap.features, pooled


def _sum_channels(values: Tensor, model: TSM) -> Tensor:
    backbone = model.backbone
    if values.dim() == 4:
        return values.sum(-1 if getattr(backbone, "output_fmt", None) == "NHWC" else 1)
    if values.dim() == 3:
        patches = values[:, getattr(backbone, "num_prefix_tokens", 0) :].sum(-1)
        if (side := math.isqrt(patches.shape[1])) ** 2 == patches.shape[1]:
            return patches.unflatten(1, (side, side))
    raise _no_map(model)


def _no_map(model: TSM) -> TSMError:
    return TSMError(
        f"there is no heat map for a {model.architecture['backbone']}, because its last features "
        "are not a grid of places; write the timeline as a table or as subtitles"
    )
