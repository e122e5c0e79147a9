"""Scores a model on labelled videos."""

from dataclasses import replace
from pathlib import Path

import torch

from tsm.checkpoints.model_file import ModelInfo, load_model
from tsm.config import DataConfig, Precision
from tsm.data.batch import BatchTransform
from tsm.data.catalog import UNSPLIT, Catalog, Splits, ordered
from tsm.data.dataset import VideoDataset
from tsm.data.loader import Loader, ordered_loader
from tsm.data.skipping import Skipped
from tsm.data.sources import read_catalog
from tsm.data.workers import explaining_deaths
from tsm.device import choose_device, place
from tsm.errors import TSMError
from tsm.inference.engine import Engine, check_finite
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
    *,
    skip_unreadable: bool = False,
) -> tuple[str, Scores]:
    """Scores the model at `path` on `split`: by default test, else val, else what there is."""
    device = choose_device(device_name)
    model, info = load_model(path)
    place(model, device)
    catalog = read_catalog(data, config)
    if len(catalog.labelled_splits()) == 1:
        run = path if path.is_dir() else path.parent
        catalog = replace(catalog, splits=_apply_recorded_split(catalog, run, split))
    splits = catalog.labelled_splits() or catalog.splits
    split = split or next(name for name in ("test", "val", "train", UNSPLIT) if name in splits)
    examples = catalog.select(split)
    skipped = Skipped(len(examples), float(skip_unreadable), "--skip_unreadable scores the rest")
    loader = evaluation_loader(catalog, split, info, config, device, BATCH_SIZE, skipped)
    skipped.add_missing(replace(catalog, splits={split: examples}))
    transform = BatchTransform(device, mean=info.preprocessing.mean, std=info.preprocessing.std)
    return split, score(Engine(model, precision), loader, transform)


def evaluation_loader(
    catalog: Catalog,
    split: str,
    info: ModelInfo,
    config: DataConfig,
    device: torch.device,
    batch_size: int,
    skipped: Skipped,
) -> Loader:
    steps = info.preprocessing
    dataset = VideoDataset(
        catalog,
        split,
        classes=info.classes,
        num_segments=steps.num_segments,
        size=steps.size,
        crop_scale=(steps.crop_scale, steps.crop_scale),
        decoder=config.decoder,
    )
    return ordered_loader(dataset, batch_size, config.workers, device, skipped)


@explaining_deaths()
def score(engine: Engine, loader: Loader, transform: BatchTransform) -> Scores:
    outputs, truths = [], []
    with ProgressBar("scoring", loader.clips) as bar:
        for batch in filter(None, loader):
            clips, labels = transform(batch)
            outputs.append(engine(clips))
            truths.append(labels)
            bar.advance(len(labels))
    if not outputs:
        raise TSMError("none of the videos to score could be read; `tsm inspect` lists the causes")
    logits, labels = check_finite(torch.cat(outputs).cpu()), torch.cat(truths).cpu()
    return summarize(true_class_ranks(logits, labels), labels, loader.clips - bar.clips)


def _apply_recorded_split(catalog: Catalog, run: Path, split: str | None) -> Splits:
    """Finds again the videos that a run held out, or warns that its training videos are scored."""
    (examples,) = catalog.labelled_splits().values()
    recorded, present = read_split(run), set(catalog.names())
    trained = len(present & recorded.get("train", set()))
    if not trained:
        return catalog.splits
    if split in recorded and (missing := recorded[split] - present):
        path = catalog.path_of(min(missing))
        raise TSMError(f"{path} is missing from the {split} split that {run} recorded")
    if split in (None, UNSPLIT):
        remedy = "; --split val leaves them out" if "val" in recorded else ""
        say(f"The model was trained on {trained} of these videos{remedy}.")
        return catalog.splits
    return ordered({s: [e for e in examples if e.name in names] for s, names in recorded.items()})
