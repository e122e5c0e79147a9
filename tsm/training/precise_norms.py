"""Replaces BatchNorm's moving averages with the statistics of the final weights."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from tsm.config import Config
from tsm.data.batch import BatchTransform
from tsm.data.dataset import VideoDataset
from tsm.data.skipping import Skipped
from tsm.data.workers import explaining_deaths
from tsm.device import choose_dtype
from tsm.distributed import everyone, processes
from tsm.progress import say
from tsm.training.batches import training_batches
from tsm.training.loop import fitted_settings


def refine_norms(
    model: nn.Module,
    dataset: VideoDataset,
    transform: BatchTransform,
    skipped: Skipped,
    config: Config,
) -> None:
    """On the clips that further epochs would draw."""
    if not learning_norms(model):
        say("train.precise_bn has no effect, since the model has no BatchNorm that learns.")
        return
    settings = fitted_settings(replace(config.train, accumulate=1), len(dataset), processes())
    count, device = settings.precise_bn, transform.device
    epochs = math.ceil(count / (len(dataset) // (settings.batch_size * processes())))
    further = replace(settings, epochs=settings.epochs + epochs)
    batches = training_batches(
        dataset, further, config.data.workers, device, skipped, settings.epochs + 1
    )
    say(f"Measuring BatchNorm's statistics on {count} batches.")
    with explaining_deaths():
        clips = (transform(batch)[0] for batch in islice(batches, count) if batch)
        measure_norms(model, clips, choose_dtype(settings.precision, device))


def learning_norms(model: nn.Module) -> list[_BatchNorm]:
    """Of a model in training. A frozen one is in evaluation mode."""
    norms = (module for module in model.modules() if isinstance(module, _BatchNorm))
    return [norm for norm in norms if norm.training and norm.track_running_stats]


@torch.no_grad()
def measure_norms(model: nn.Module, batches: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Gives each learning BatchNorm the mean and variance of its input, over every process's clips.

    Averaging the batches' variances would leave out how much the batches differ. That is a lot
    in video, where a batch has few clips and their frames are alike.
    """
    norms, moments = learning_norms(model), defaultdict(list)

    def note(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].float()
        variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        count = torch.full_like(mean, x.numel() // len(mean))
        moments[norm].append(torch.stack([count, mean, variance]))

    with ExitStack() as ending:
        for module in model.modules():
            ending.callback(setattr, module, "training", module.training)
            module.training = module in norms  # no dropout, as when the model is used
        for norm in norms:  # the fused path leaves a layer with a hook to torch
            ending.enter_context(norm.register_forward_pre_hook(note))

        def own_share() -> list[np.ndarray]:
            for clips in batches:
                with torch.autocast(clips.device.type, dtype, dtype != torch.float32):
                    model(clips)
            return [_sums(moments[norm], norm.num_features) for norm in norms]

        shares = everyone(own_share)
    for norm, *own in zip(norms, *shares, strict=True):
        count, total, squares = torch.from_numpy(np.sum(own, axis=0))
        if count.all():
            assert norm.running_mean is not None and norm.running_var is not None
            norm.running_mean.copy_(mean := total / count)
            norm.running_var.copy_((squares / count - mean**2).clamp(0))


def _sums(moments: list[Tensor], channels: int) -> np.ndarray:
    """`[3, channels]` in float64: the number of values, their sum and the sum of their squares."""
    if not moments:
        return np.zeros((3, channels))
    count, mean, variance = torch.stack(moments, 1).cpu().double().numpy()
    return np.stack([count, count * mean, count * (variance + mean**2)]).sum(1)
