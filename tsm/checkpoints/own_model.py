"""Describes and saves a model that was trained in somebody's own loop."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tsm.checkpoints.model_file import ModelInfo, save_model
from tsm.config import NO_ACTION, Config, Fit, ModelConfig, Sampling, require
from tsm.data.batch import IMAGENET_MEAN, IMAGENET_STD
from tsm.data.catalog.text import escaped
from tsm.data.preprocessing import Preprocessing, framing
from tsm.errors import ArgumentError, ArgumentTypeError
from tsm.files import new_file
from tsm.models.network import FLOW_MEAN, FLOW_STD, TSM
from tsm.models.twin import evaluating


def save(
    model: nn.Module,
    path: str | PathLike[str],
    classes: Sequence[str],
    size: int = 224,
    *,
    overwrite: bool = False,
    **preprocessing: Any,
) -> Path:
    """Writes a model file, for `tsm.load`. The commands take that of a `tsm.TSM`.

    Args:
        model: A `tsm.TSM`, or a module of your own from clips [B, T, 3, H, W] to logits.
        path: A new .safetensors file; with `overwrite` it may exist.
        classes: The names of the model's outputs, in order.
        size: The side of the frames that it was trained on.
        preprocessing: `crop_scale`, `sampling`, `clip_seconds`, `num_segments`, `mean`, `std`,
            `region`, `fit`, `window`, `multi_label` and `background`. By default they are those of
            `VideoDataset` and of the model.
    """
    path = new_file(path, ".safetensors", parents=True, may_exist=overwrite)
    model = unwrapped(model)
    save_model(path, model, describe(model, classes, size, **preprocessing), replace=overwrite)
    return path


def unwrapped(model: Any) -> nn.Module:
    """Without torch.compile's and DDP's wrappers, which rename the weights."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def describe(
    model: nn.Module,
    classes: Sequence[str],
    size: int = 224,
    *,
    crop_scale: float = 0.875,
    sampling: Sampling = "uniform",
    clip_seconds: float | None = None,
    num_segments: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    region: Sequence[float] | None = None,
    fit: Fit | None = None,
    window: float | None = None,
    multi_label: bool = False,
    background: str = NO_ACTION,
    **unknown: Any,
) -> ModelInfo:
    """It runs the model once, to see that it takes such clips and has that many outputs."""
    if unknown:
        raise ArgumentTypeError(f"there is no argument {min(unknown)}; see help(tsm.save)")
    names = [] if isinstance(classes, str) else list(classes)
    is_named = all(isinstance(name, str) for name in names) and 0 < len({*names}) == len(names)
    require(is_named, "classes", classes, "a list of different names")
    own: Any = model if isinstance(model, TSM) else None
    steps = Preprocessing(
        num_segments=num_segments or (own or ModelConfig).num_segments,
        size=size,
        crop_scale=crop_scale,
        mean=[*map(float, (own.mean if own else IMAGENET_MEAN) if mean is None else mean)],
        std=[*map(float, (own.std if own else IMAGENET_STD) if std is None else std)],
        sampling=sampling,
        region=None if region is None else [*region],
        fit=fit or ("stretch" if window or region else "crop"),
    )
    clips = next(model.parameters()).new_zeros(1, steps.num_segments, len(steps.mean), size, size)
    with torch.no_grad():
        shape = list(evaluating(model)(clips).shape)
    if shape != [1, len(names)]:
        raise ArgumentError(
            f"model turns clips {list(clips.shape)} into {shape}, "
            f"but the classes need [1, {len(names)}]"
        )
    return ModelInfo(
        # A subclass may compute something else, so it cannot be rebuilt from the file either.
        architecture=model.architecture if type(model) is TSM else None,
        classes=[escaped(str(name)) for name in names],
        preprocessing=steps,
        clip_seconds=clip_seconds if window is None else window,
        multi_label=multi_label,
        background=background,
        from_recordings=window is not None,
    )


def recipe_description(model: nn.Module, config: Config) -> dict[str, Any]:
    """What a recipe says of the arguments of `describe`. A `TSM` knows its own input."""
    data, channels = config.data, config.model.in_channels
    names = "size", "window", "multi_label", "background"
    description = {name: getattr(data, name) for name in names} | framing(data)
    if isinstance(model, TSM):
        return description
    flow = {"mean": [FLOW_MEAN] * channels, "std": [FLOW_STD] * channels} if channels != 3 else {}
    return {**description, **flow, "num_segments": config.model.num_segments}
