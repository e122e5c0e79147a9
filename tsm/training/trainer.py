"""Takes labelled videos to a run folder."""

from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from tsm.checkpoints.model_file import MODEL_FILE, ModelInfo, Preprocessing, load_model
from tsm.config import Config, ConfigSource, load_config
from tsm.data.batch import IMAGENET_MEAN, IMAGENET_STD, BatchTransform
from tsm.data.catalog import UNSPLIT, Catalog
from tsm.data.dataset import VideoDataset, typical_duration
from tsm.data.holdout import check_groups_apart, hold_out
from tsm.data.skipping import Skipped
from tsm.data.sources import read_catalog
from tsm.device import choose_device, choose_dtype, place
from tsm.errors import ArgumentError, TSMError
from tsm.inference.engine import Engine, infer
from tsm.models.network import TSM
from tsm.training import run_folder
from tsm.training.evaluation import evaluation_loader, score
from tsm.training.loop import fit
from tsm.training.metrics import describe_scores
from tsm.training.progress import say


def train(
    data: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    config: ConfigSource = None,
    model: nn.Module | None = None,
) -> Path:
    """Trains a model and returns the run folder.

    Args:
        data: A folder of class folders, an annotation file or a folder of them, or prepared data.
        out: A new or empty folder; by default a new one under runs/.
        config: A recipe's name, a YAML file, or a nested dict such as {"train": {"epochs": 5}}.
        model: A module of your own from clips [B, T, 3, H, W] to logits [B, classes], the classes
            being in the data's order. It ends up with the weights that were saved.
    """
    config, data = load_config(config), Path(data)
    device = choose_device(config.device)
    name = data.stem if data.is_file() else data.resolve().name
    out = run_folder.unused_folder(name) if out is None else Path(out)
    with run_folder.new_run(out, config):
        catalog, skipped = skip_missing(choose_splits(data, config, out), config)
        classes = catalog.classes
        torch.manual_seed(config.train.seed)
        if model is None:
            model = TSM(len(classes), **asdict(config.model))
        place(model, device)
        steps = _preprocessing(model, config)
        _check_output(model, steps, len(classes), device)
        dataset = VideoDataset(
            catalog,
            "train",
            augment=True,
            num_segments=steps.num_segments,
            size=steps.size,
            crop_scale=config.data.crop_scale,
            mirror=config.data.mirror,
            jitter=config.data.jitter,
            decoder=config.data.decoder,
            seed=config.train.seed,
        )
        info = ModelInfo(
            # A subclass may compute something else, so it cannot be rebuilt from the file either.
            architecture=model.architecture if type(model) is TSM else None,
            classes=classes,
            preprocessing=steps,
            clip_seconds=typical_duration(dataset),
        )
        loaders = {
            name: evaluation_loader(
                catalog, name, info, config.data, device, config.train.batch_size, skipped
            )
            for name in catalog.splits.keys() - {"train"}
        }
        transform = BatchTransform(device, mean=steps.mean, std=steps.std)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True

        _announce(model, catalog, config, device)
        val_loader = loaders.pop("val", None)
        metrics = fit(model, info, dataset, val_loader, transform, skipped, config, out)
        load_model(out, model)
        say(f"Saved epoch {metrics['saved_epoch']} as {out / MODEL_FILE}")
        if "test" in loaders:
            metrics["test"] = score(
                Engine(model, config.train.precision), loaders["test"], transform
            )
            metrics["skipped"] = len(skipped)
            run_folder.write_metrics(out, metrics)
            say(f"test {describe_scores(metrics['test'])}")
        if skipped:
            say(f"Skipped {len(skipped)} missing or unreadable video(s).")
    return out


def choose_splits(data: Path, config: Config, out: Path) -> Catalog:
    catalog = read_catalog(data, config.data)
    if not (splits := catalog.labelled_splits()).keys() & {"train", UNSPLIT}:
        present = " and ".join(catalog.splits)
        raise TSMError(f"{data} has {present} videos, but no labelled ones in a train split")
    if len(catalog.classes) < 2:
        raise TSMError(
            f"{data} has one class, {catalog.classes[0]!r}; training needs at least two. "
            "If a file lists the labels, give that file as DATA."
        )
    if len(splits) == 1:
        (examples,) = splits.values()
        splits = hold_out(examples, config.data.val_fraction, config.data.group, config.train.seed)
        run_folder.write_split(out, splits)
    elif config.data.group:
        check_groups_apart(splits, config.data.group)
    return replace(catalog, splits=splits)


def skip_missing(catalog: Catalog, config: Config) -> tuple[Catalog, Skipped]:
    """A split that is scored keeps its missing videos, so that its scores count them."""
    share = config.data.max_unreadable
    remedy = f"--data.max_unreadable allows a share of {share:g}"
    skipped = Skipped(sum(map(len, catalog.splits.values())), share, remedy)
    missing = skipped.add_missing(catalog)
    splits = {
        split: present if split == "train" else examples
        for split, examples in catalog.splits.items()
        if (present := [example for example in examples if example.name not in missing])
    }
    if "train" not in splits:
        raise TSMError("every training video is missing; --data.root says where the videos lie")
    return replace(catalog, splits=splits), skipped


def _preprocessing(model: nn.Module, config: Config) -> Preprocessing:
    ours = model if isinstance(model, TSM) else None
    return Preprocessing(
        num_segments=config.model.num_segments if ours is None else ours.num_segments,
        size=config.data.size,
        crop_scale=fmean(config.data.crop_scale),
        mean=list(IMAGENET_MEAN if ours is None else ours.mean),
        std=list(IMAGENET_STD if ours is None else ours.std),
    )


def _check_output(
    model: nn.Module, steps: Preprocessing, num_classes: int, device: torch.device
) -> None:
    clips = torch.zeros(1, steps.num_segments, 3, steps.size, steps.size, device=device)
    if (shape := list(infer(model, clips).shape)) != [1, num_classes]:
        raise ArgumentError(
            f"model turns clips {list(clips.shape)} into {shape}, "
            f"but the data's classes need [1, {num_classes}]"
        )


def _announce(model: nn.Module, catalog: Catalog, config: Config, device: torch.device) -> None:
    splits = catalog.splits
    counts = ", ".join(f"{len(examples)} {name}" for name, examples in splits.items())
    dtype = str(choose_dtype(config.train.precision, device)).removeprefix("torch.")
    say(f"{len(catalog.classes)} classes; videos: {counts}; {dtype} on {device}")
    if isinstance(model, TSM):
        say(model.describe(device))
    if "val" not in splits:
        say("There are no validation videos, so the last epoch will be the model.")
