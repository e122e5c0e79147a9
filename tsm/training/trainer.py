"""Takes labelled videos to a run folder."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from tsm.checkpoints.model_file import MODEL_FILE, load_model, save_model
from tsm.checkpoints.own_model import describe, recipe_description
from tsm.config import CONFIG_FILE, Config, ConfigSource, EvalConfig
from tsm.data.catalog.listing import Catalog
from tsm.data.catalog.sources import read_catalog
from tsm.data.dataset import recipe_dataset, typical_duration
from tsm.data.loader import Decoding
from tsm.data.recordings import settled
from tsm.data.skipping import Skipped
from tsm.device import (
    as_current,
    choose_device,
    choose_dtype,
    explaining_memory,
    explaining_small_frames,
    place,
)
from tsm.distributed import first_only, join, processes, rank
from tsm.errors import ArgumentError
from tsm.evaluation.scoring import Scorer
from tsm.evaluation.subject import Subject
from tsm.inference.engine import Engine
from tsm.models.network import TSM
from tsm.progress import say
from tsm.stopwatch import Stopwatch, describe_seconds, phase, timing
from tsm.training import run_folder
from tsm.training.caching import require_cache_outside, use_cache
from tsm.training.conclusion import conclude
from tsm.training.features import TrainingFeatures, require_fixed_features
from tsm.training.loop import Loop
from tsm.training.network import build_network, resolve_config, settings_of, start_training
from tsm.training.origin import describe_origin, pack_videos
from tsm.training.precise_norms import refine_norms
from tsm.training.record import Record
from tsm.training.splits import check_learnable, new_splits, resumed_splits
from tsm.training.stopping import resumable
from tsm.training.teacher import Teacher

LESS_MEMORY = "start a new run with half the --train.batch_size and twice the --train.accumulate"


def train(
    data: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    config: ConfigSource = None,
    model: nn.Module | None = None,
    resume: bool = False,
) -> Path:
    """Trains a model and returns the run folder.

    Args:
        data: A folder of class folders, an annotation file or a folder of them, or prepared data.
        out: A new or empty folder; by default a new one under runs/.
        config: A recipe's name, a YAML file, or a nested dict such as {"train": {"epochs": 5}}.
        model: A module of your own from clips [B, T, 3, H, W] to logits [B, classes], the classes
            being in the data's order. It ends up with the weights that were saved.
        resume: Continue the run in `out` from its checkpoint, or start it if there is none.
            Settings that `config` leaves out are the run's own.
    """
    if resume and out is None:
        raise ArgumentError("--resume needs --out, the folder of the run to continue")
    resumed = Path(out, CONFIG_FILE) if resume and out is not None else None
    config, data = resolve_config(config, model, resumed), Path(data)
    folder = choose_folder(out, name_of(data), config)
    with resumable(folder):
        train_on(partial(read_learnable, data, config), folder, config, model, resume)
    return folder


def choose_folder(out: str | PathLike[str] | None, name: str, config: Config) -> Path:
    """The processes meet here, so all have read the recipe before the first writes it again."""
    join(config.device)
    return first_only(lambda: run_folder.unused_folder(name) if out is None else Path(out))


def read_learnable(data: Path, config: Config) -> Catalog:
    check_learnable(catalog := read_catalog(data, config.data), config, data)
    return catalog


def name_of(data: Path) -> str:
    return data.stem if data.is_file() else data.resolve().name


def train_on(
    read: Callable[[], Catalog], folder: Path, config: Config, model: nn.Module | None, resume: bool
) -> None:
    # A given module need only fit the checkpoint's weights.
    ignored = {} if model is None else settings_of(model)
    device = join(config.device)
    require_cache_outside(folder, config)
    if config.train.on_features:
        require_fixed_features(config, model)
    with (
        timing() as stopwatch,
        as_current(device),
        run_folder.open_run(folder, config, resume, ignored),
        explaining_memory(LESS_MEMORY),
        explaining_small_frames(),
    ):
        was_cached = None
        if has_checkpoint := (folder / run_folder.CHECKPOINT_FILE).exists():
            catalog, skipped, was_cached = resumed_splits(read(), config, folder, ignored)
        else:
            catalog, skipped = new_splits(read(), config, folder)
        torch.manual_seed(config.train.seed)
        if model is None:
            network = config.model
            if has_checkpoint:  # which has all the weights
                network = replace(network, pretrained=False)
            model = build_network(network, catalog.classes, config.data.size)
        if rank():  # for its own dropout and mixing
            torch.manual_seed(config.train.seed + rank())
        place(model, device)
        start_training(model, config.model.freeze)
        _fit(model, catalog, skipped, config, folder, device, was_cached, stopwatch)


def _fit(
    model: nn.Module,
    catalog: Catalog,
    skipped: Skipped,
    config: Config,
    out: Path,
    device: torch.device,
    was_cached: bool | None,
    stopwatch: Stopwatch,
) -> None:
    _announce(model, catalog, config, device)
    recipe = replace(config, data=settled(catalog, config.data))
    dataset = recipe_dataset(catalog, "train", recipe, augment=True)
    info = describe(model, catalog.classes, **recipe_description(model, recipe))
    steps = replace(info.preprocessing, average=config.eval.average or "logits")
    settings, features, teacher = config.train, None, None
    if settings.teacher:
        teacher = Teacher(settings.teacher, info, device, settings.precision)
    if settings.on_features:
        features = TrainingFeatures(catalog, steps, recipe.data, device)
        is_cached = bool(config.data.cache)
    else:
        is_cached = use_cache(dataset, catalog, recipe, device, was_cached)
    info = replace(info, preprocessing=steps, clip_seconds=typical_duration(dataset))

    def scorer(split: str, protocol: EvalConfig, decoding: Decoding | None = None) -> Scorer | None:
        if split not in catalog.splits:
            return None
        place, inputs = (catalog, split, info), (decoding, features.encodings if features else None)
        return Scorer(*place, protocol, recipe.data, device, settings.batch_size, skipped, *inputs)

    # The final scores never come from cached JPEGs, so they are those of `tsm evaluate`.
    final = scorer(split := "test" if "test" in catalog.splits else "val", config.eval)
    validation = scorer("val", EvalConfig(clips=1), dataset._decoding)
    transform = steps.transform(device)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True

    if info.from_recordings:
        say(f"An epoch draws {len(dataset)} windows of {info.clip_seconds:g} s.")
    origin = describe_origin(config, catalog, processes())
    record = Record(out, info, origin, pack_videos(catalog), device)
    run = skipped, config, record, stopwatch
    loop = Loop(model, dataset, validation or None, transform, *run, features, teacher)
    record.metrics["cached"] = is_cached
    first_only(lambda: run_folder.write_config(out, config))  # resuming may have changed some
    if features:  # only now, as a resumed backbone has its weights from the checkpoint
        scored = [plan for each in (validation, final) if each for plan in each.plans]
        with phase("caching"):
            features.fill(model, dataset, scored, settings)
    loop.run()
    with phase("scoring"):
        del loop, validation, teacher  # and their workers and memory
        load_model(out, model)
        if settings.precise_bn:
            refine_norms(model, dataset, transform, skipped, config)
            first_only(lambda: save_model(out / MODEL_FILE, model, info))
        say(f"Saved epoch {record.metrics['saved_epoch']} as {out / MODEL_FILE}")
        engine = Engine(model, config.train.precision)
        subject = Subject(model, engine, info, catalog, split, recipe.data, skipped)
        conclude(subject, final or None, config.eval.iou, record)
    record.metrics["seconds"] = stopwatch.seconds()
    first_only(lambda: run_folder.write_metrics(out, record.metrics))
    say(describe_seconds(record.metrics["seconds"]))


def _announce(model: nn.Module, catalog: Catalog, config: Config, device: torch.device) -> None:
    splits = catalog.splits
    noun, sizes = ("recordings", catalog.extents) if catalog.extents else ("videos", splits)
    counts = ", ".join(f"{len(each)} {name}" for name, each in sizes.items())
    dtype = str(choose_dtype(config.train.precision, device)).removeprefix("torch.")
    say(f"{len(catalog.classes)} classes; {noun}: {counts}; {dtype} on {device}")
    if processes() > 1:
        say(f"{processes()} processes train together.")
    if isinstance(model, TSM):
        say(model.describe(device))
    if _could_be_quick(config, device):
        say("There is no GPU. `--config quick` is far faster here, though less accurate.")
    if late := [epoch for epoch in config.train.lr_drops if epoch >= config.train.epochs]:
        say(f"The run ends before the rate drops after epochs {late}; see --train.lr_drops.")
    if "val" not in splits:
        say("There are no validation videos, so the last epoch will be the model.")
    elif len({example.label for example in splits["val"]}) == 1 and not catalog.extents:
        say("The validation videos are all of one class, so the last epoch will be the model.")


def _could_be_quick(config: Config, device: torch.device) -> bool:
    """Not a run from scratch, on flow or from the user's own weights, which it would not serve."""
    is_usual = config.model.pretrained is True and config.model.in_channels == 3
    has_cpu_alone = device.type == choose_device().type == "cpu"
    return is_usual and has_cpu_alone and not config.train.on_features
