"""Takes labelled videos to a run folder."""

import zlib
from collections.abc import Collection
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from tsm.checkpoints.model_file import MODEL_FILE, load_model
from tsm.checkpoints.own_model import describe, recipe_description
from tsm.config import CONFIG_FILE, Config, ConfigSource, EvalConfig
from tsm.data.catalog.holdout import check_groups_apart, hold_out
from tsm.data.catalog.listing import UNSPLIT, Catalog
from tsm.data.catalog.sources import read_catalog
from tsm.data.catalog.split_file import read_split, write_split
from tsm.data.dataset import recipe_dataset, typical_duration
from tsm.data.skipping import Skipped
from tsm.device import choose_dtype, explaining_memory, place
from tsm.distributed import everyone, first_only, join, processes, rank
from tsm.errors import ArgumentError, TSMError
from tsm.evaluation.metrics import describe_scores
from tsm.evaluation.report import REPORT_FILE, write_report
from tsm.evaluation.scoring import Scorer
from tsm.evaluation.tables import write_tables
from tsm.inference.engine import Engine
from tsm.models.network import TSM
from tsm.progress import say, some
from tsm.training import run_folder
from tsm.training.checkpoint import read_checkpoint
from tsm.training.loop import Loop
from tsm.training.network import build_network, resolve_config, settings_of, start_training
from tsm.training.origin import (
    describe_origin,
    pack_videos,
    require_same_origin,
    require_same_videos,
    unpack_videos,
)
from tsm.training.record import Record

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
    # A given module need only fit the checkpoint's weights.
    ignored = {} if model is None else settings_of(model)
    device = join(config.device)
    name = data.stem if data.is_file() else data.resolve().name
    # The processes meet here, so all have read the recipe before the first writes it again.
    folder = first_only(lambda: run_folder.unused_folder(name) if out is None else Path(out))
    with run_folder.open_run(folder, config, resume, ignored), explaining_memory(LESS_MEMORY):
        if has_checkpoint := (folder / run_folder.CHECKPOINT_FILE).exists():
            catalog, skipped = _resumed_splits(data, config, folder, ignored)
        else:
            catalog, skipped = skip_missing(choose_splits(data, config, folder), config)
        torch.manual_seed(config.train.seed)
        if model is None:
            network = config.model
            if has_checkpoint:  # which has all the weights
                network = replace(network, pretrained=False)
            model = build_network(network, catalog.classes)
        if rank():  # for its own dropout and mixing
            torch.manual_seed(config.train.seed + rank())
        place(model, device)
        start_training(model, config.model.freeze)
        _fit(model, catalog, skipped, config, folder, device)
    return folder


def _fit(
    model: nn.Module,
    catalog: Catalog,
    skipped: Skipped,
    config: Config,
    out: Path,
    device: torch.device,
) -> None:
    dataset = recipe_dataset(catalog, "train", config, augment=True)
    info = describe(model, catalog.classes, **recipe_description(model, config))
    steps = replace(info.preprocessing, average=config.eval.average or "logits")
    info = replace(info, preprocessing=steps, clip_seconds=typical_duration(dataset))

    def scorer(split: str, protocol: EvalConfig) -> Scorer | None:
        if split not in catalog.splits:
            return None
        batch_size = config.train.batch_size
        return Scorer(catalog, split, info, protocol, config.data, device, batch_size, skipped)

    split = "test" if "test" in catalog.splits else "val"
    final, validation = scorer(split, config.eval), scorer("val", EvalConfig(clips=1))
    transform = steps.transform(device)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True

    _announce(model, catalog, config, device)
    origin = describe_origin(config, catalog, processes())
    record = Record(out, info, origin, pack_videos(catalog), device)
    loop = Loop(model, dataset, validation, transform, skipped, config, record)
    first_only(lambda: run_folder.write_config(out, config))  # resuming may have changed some
    loop.run()
    del loop, validation  # and their workers
    load_model(out, model)
    say(f"Saved epoch {record.metrics['saved_epoch']} as {out / MODEL_FILE}")
    _conclude(Engine(model, config.train.precision), final, split, skipped, record)


def _conclude(
    engine: Engine, scorer: Scorer | None, split: str, skipped: Skipped, record: Record
) -> None:
    """Scores the saved model under the recipe's protocol, and writes the report."""
    out, metrics = record.out, record.metrics
    if scorer is None:
        first_only(lambda: write_report(out, out.name, metrics["epochs"]))
    else:
        predictions = scorer.predict(engine, backwards=True)
        skipped.merge(everyone(lambda: skipped))
        metrics |= {split: predictions.scores(), "reversed_top1": predictions.backward_top1()}
        metrics["skipped"] = len(skipped)
        metrics["absent_classes"] = predictions.absent_classes
        say(f"{split} {describe_scores(metrics[split], predictions.absent_classes)}")
        title = f"{out.name}: epoch {metrics['saved_epoch']} on the {split} videos"
        first_only(lambda: run_folder.write_metrics(out, metrics))
        first_only(lambda: write_tables(out, predictions))
        first_only(lambda: write_report(out, title, metrics["epochs"], predictions, scorer.frames))
    if skipped:
        say(f"Skipped {len(skipped)} missing or unreadable video(s).")
    say(f"The report is {out / REPORT_FILE}")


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
        if rank() == 0 and not (out / run_folder.CHECKPOINT_FILE).exists():
            write_split(out, splits)
    elif config.data.group:
        check_groups_apart(splits, config.data.group)
    return replace(catalog, splits=splits)


def _resumed_splits(
    data: Path, config: Config, out: Path, ignored: Collection[str]
) -> tuple[Catalog, Skipped]:
    """Videos that are gone keep their places, so that the order of the others stays."""
    state = read_checkpoint(path := out / run_folder.CHECKPOINT_FILE)
    try:
        origin = dict(state["origin"])
        packed = state["videos"].numpy().tobytes() if "videos" in state else b""
        listed = read_catalog(data, config.data)
        kept = unpack_videos(packed, listed) if packed else None
    except (AttributeError, KeyError, zlib.error) as error:
        raise TSMError(f"{path} is damaged: {error!r}") from None
    if kept is None:  # an older checkpoint has only hashes
        if gone := sorted(set().union(*read_split(out).values()) - {*listed.names()}):
            raise TSMError(
                f"cannot resume {out}: the data no longer has {some(gone)}. "
                "Put them back, or empty files of their names, which are skipped."
            )
        kept, skipped = skip_missing(choose_splits(data, config, out), config)
    require_same_origin(out, origin, describe_origin(config, kept, processes()), ignored)
    if packed:
        splits = {"never there": require_same_videos(out, kept, listed), **kept.splits}
        _, skipped = skip_missing(replace(kept, splits=splits), config)
    return kept, skipped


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


def _announce(model: nn.Module, catalog: Catalog, config: Config, device: torch.device) -> None:
    splits = catalog.splits
    counts = ", ".join(f"{len(examples)} {name}" for name, examples in splits.items())
    dtype = str(choose_dtype(config.train.precision, device)).removeprefix("torch.")
    say(f"{len(catalog.classes)} classes; videos: {counts}; {dtype} on {device}")
    if processes() > 1:
        say(f"{processes()} processes train together.")
    if isinstance(model, TSM):
        say(model.describe(device))
    if late := [epoch for epoch in config.train.lr_drops if epoch >= config.train.epochs]:
        say(f"The run ends before the rate drops after epochs {late}; see --train.lr_drops.")
    if "val" not in splits:
        say("There are no validation videos, so the last epoch will be the model.")
    elif len({example.label for example in splits["val"]}) == 1:
        say("The validation videos are all of one class, so the last epoch will be the model.")
