"""The training loop."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

from tsm.checkpoints.model_file import MODEL_FILE, ModelInfo, save_model
from tsm.config import Config
from tsm.data.batch import BatchTransform
from tsm.data.dataset import VideoDataset
from tsm.data.loader import make_loader
from tsm.device import choose_dtype
from tsm.errors import TSMError
from tsm.inference.engine import Engine
from tsm.training.evaluation import score
from tsm.training.metrics import describe_scores
from tsm.training.optimizer import make_optimizer, warmup_cosine
from tsm.training.progress import ProgressBar, say
from tsm.training.run_folder import write_metrics


def fit(
    model: nn.Module,
    info: ModelInfo,
    dataset: VideoDataset,
    val_loader: DataLoader | None,
    transform: BatchTransform,
    config: Config,
    out: Path,
) -> dict[str, Any]:
    """Saves the epoch with the best mean class accuracy, or without validation the last one."""
    settings, device = config.train, transform.device
    # Its order depends on the seed and the epoch alone.
    sampler: DistributedSampler[int] = DistributedSampler(dataset, 1, 0, seed=settings.seed)
    # Whole batches only: a few leftover clips would give BatchNorm wild statistics.
    batch_size = min(settings.batch_size, len(dataset))
    workers = config.data.workers
    loader = make_loader(dataset, batch_size, workers, device, sampler=sampler, drop_last=True)
    optimizer = make_optimizer(model, settings, device)
    schedule = warmup_cosine(optimizer, settings.epochs * len(loader), settings.warmup)
    dtype = choose_dtype(settings.precision, device)
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
    metrics: dict[str, Any] = {"epochs": []}
    best = 0.0

    model.train()
    for epoch in range(1, settings.epochs + 1):
        sampler.set_epoch(epoch)
        dataset.set_epoch(epoch)
        title = f"epoch {epoch}/{settings.epochs}"
        loss_sum = torch.zeros((), device=device)
        with ProgressBar(title, len(loader) * batch_size) as bar:
            for batch in loader:
                clips, labels = transform(batch)
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    logits = model(clips).float()
                loss = cross_entropy(logits, labels, label_smoothing=settings.label_smoothing)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                schedule.step()
                loss_sum += loss.detach() * batch_size
                bar.advance(batch_size, loss_sum)

        mean_loss, speed = loss_sum.item() / bar.clips, bar.clips_per_second
        if not math.isfinite(mean_loss):
            raise TSMError(f"the loss became {mean_loss} in {title}; lower --train.lr")
        val = None
        if val_loader is not None:
            val = score(Engine(model, settings.precision), val_loader, transform)
        accuracy = 0.0 if val is None else val["mean_class_accuracy"]
        if accuracy >= best:
            best, metrics["saved_epoch"] = accuracy, epoch
            save_model(out / MODEL_FILE, model, info)
        record = {"epoch": epoch, "loss": mean_loss, "clips_per_second": speed, "val": val}
        metrics["epochs"].append(record)
        write_metrics(out, metrics)
        summary = f"{title}: loss {mean_loss:.3f}, {speed:.1f} clips/s"
        say(summary if val is None else f"{summary}; val {describe_scores(val)}")
    return metrics
