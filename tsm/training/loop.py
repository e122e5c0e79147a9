"""The training loop."""

import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tsm.checkpoints.model_file import MODEL_FILE, ModelInfo, save_model
from tsm.config import Config
from tsm.data.batch import Batch, BatchTransform
from tsm.data.dataset import VideoDataset
from tsm.data.loader import Loader, training_loader
from tsm.data.skipping import Skipped
from tsm.data.video import PREPARED_SUFFIX
from tsm.data.workers import explaining_deaths
from tsm.errors import TSMError
from tsm.inference.engine import Engine
from tsm.training.evaluation import score
from tsm.training.metrics import describe_scores
from tsm.training.progress import ProgressBar, say
from tsm.training.run_folder import write_metrics
from tsm.training.step import TrainingStep
from tsm.training.waiting import WaitMeter

PREPARE = "Run `tsm prepare DATA OUT` once, and train on OUT."
FEED_FASTER = "Give it more CPUs and --data.workers, a local disk, or a smaller --short_side."


@explaining_deaths()
def fit(
    model: nn.Module,
    info: ModelInfo,
    dataset: VideoDataset,
    val_loader: Loader | None,
    transform: BatchTransform,
    skipped: Skipped,
    config: Config,
    out: Path,
) -> dict[str, Any]:
    """Saves the epoch with the best mean class accuracy, or without validation the last one."""
    settings, device = config.train, transform.device
    batch_size = min(settings.batch_size, len(dataset))
    epochs, steps = range(1, settings.epochs + 1), len(dataset) // batch_size
    loader = training_loader(
        dataset, batch_size, config.data.workers, device, skipped, epochs=epochs, seed=settings.seed
    )
    batches = iter(loader)
    step = TrainingStep(model, settings, device, len(epochs) * steps)
    wait = WaitMeter(device, FEED_FASTER if dataset.paths[0].suffix == PREPARED_SUFFIX else PREPARE)
    metrics: dict[str, Any] = {"epochs": []}
    best = 0.0

    model.train()
    for epoch in epochs:
        title = f"epoch {epoch}/{settings.epochs}"
        with ProgressBar(title, steps * batch_size) as bar:
            loss = _train_on(wait.watch(islice(batches, steps)), transform, step, bar)
        speed = bar.clips_per_second
        if not math.isfinite(loss):
            raise TSMError(f"the loss became {loss} in {title}; lower --train.lr")
        val = None
        if val_loader is not None:
            val = score(Engine(model, settings.precision), val_loader, transform)
        accuracy = 0.0 if val is None else val["mean_class_accuracy"]
        if accuracy >= best:
            best, metrics["saved_epoch"] = accuracy, epoch
            save_model(out / MODEL_FILE, model, info)
        record = {"loss": loss, "clips_per_second": speed, "data_wait": wait.share, "val": val}
        metrics["epochs"].append({"epoch": epoch, **record})
        metrics["skipped"] = len(skipped)
        write_metrics(out, metrics)
        summary = (
            f"{title}: loss {loss:.3f}, {speed:.1f} clips/s, {wait.share:.0%} waiting for data"
        )
        say(summary if val is None else f"{summary}; val {describe_scores(val)}")
    return metrics


def _train_on(
    batches: Iterable[Batch | None], transform: BatchTransform, step: TrainingStep, bar: ProgressBar
) -> float:
    """Returns the mean loss."""
    loss_sum = torch.zeros((), device=transform.device)
    for batch in filter(None, batches):
        loss_sum += step(*transform(batch)) * len(batch)
        bar.advance(len(batch), loss_sum)
    if not bar.clips:
        raise TSMError("none of an epoch's videos could be read; `tsm inspect` lists the causes")
    return loss_sum.item() / bar.clips
