"""Scores a model on labelled videos."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader

from tsm.checkpoints.model_file import ModelInfo, load_model
from tsm.config import DataConfig, Precision
from tsm.data.batch import BatchTransform
from tsm.data.dataset import VideoDataset
from tsm.data.loader import make_loader
from tsm.data.splits import UNSPLIT, Splits, find_splits
from tsm.device import choose_device, place
from tsm.errors import TSMError
from tsm.inference.engine import Engine
from tsm.training.metrics import Scores, summarize, true_class_ranks
from tsm.training.progress import ProgressBar, say
from tsm.training.run_folder import read_split

BATCH_SIZE = 8


def evaluate(
    path: Path,
    data: Path,
    split: str | None,
    config: DataConfig,
    device_name: str | None = None,
    precision: Precision = "auto",
) -> tuple[str, Scores]:
    """Scores the model at `path` on `split`: by default test, else val, else what there is."""
    device = choose_device(device_name)
    model, info = load_model(path)
    place(model, device)
    splits = find_splits(data)
    if len(splits) == 1:
        splits = _apply_recorded_split(splits, path if path.is_dir() else path.parent, data, split)
    split = split or next(name for name in ("test", "val", "train", UNSPLIT) if name in splits)
    loader = evaluation_loader(splits, split, info, config, device, BATCH_SIZE)
    transform = BatchTransform(device, mean=info.preprocessing.mean, std=info.preprocessing.std)
    return split, score(Engine(model, precision), loader, transform)


def evaluation_loader(
    splits: Splits,
    split: str,
    info: ModelInfo,
    config: DataConfig,
    device: torch.device,
    batch_size: int,
) -> DataLoader:
    steps = info.preprocessing
    dataset = VideoDataset(
        splits,
        split,
        classes=info.classes,
        num_segments=steps.num_segments,
        size=steps.size,
        crop_scale=(steps.crop_scale, steps.crop_scale),
        decoder=config.decoder,
    )
    return make_loader(dataset, batch_size, config.workers, device)


def score(engine: Engine, loader: DataLoader, transform: BatchTransform) -> Scores:
    ranks, truths = [], []
    with ProgressBar("scoring", len(loader.dataset)) as bar:  # type: ignore[arg-type]
        for batch in loader:
            clips, labels = transform(batch)
            ranks.append(true_class_ranks(engine(clips), labels))
            truths.append(labels)
            bar.advance(len(labels))
    return summarize(torch.cat(ranks).cpu(), torch.cat(truths).cpu())


def _apply_recorded_split(splits: Splits, run: Path, data: Path, split: str | None) -> Splits:
    """Finds again the videos that a run held out, or warns that its training videos are scored."""
    (examples,) = splits.values()
    recorded = read_split(run, data)
    present = {example.path for example in examples}
    trained = len(present & recorded.get("train", set()))
    if not trained:
        return splits
    if split in recorded and (missing := recorded[split] - present):
        raise TSMError(f"{min(missing)} is missing from the {split} split that {run} recorded")
    if split in (None, UNSPLIT):
        remedy = "; --split val leaves them out" if "val" in recorded else ""
        say(f"The model was trained on {trained} of these videos{remedy}.")
        return splits
    return {
        name: [example for example in examples if example.path in paths]
        for name, paths in recorded.items()
    }
