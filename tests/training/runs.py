"""Training runs for other processes to make. As a script, it is what torchrun starts."""

import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch
from torch import nn

import tsm
from tests.evaluation.scored import predictions_of
from tests.toys import ColourModel, toy_config
from tsm.training.checkpoint import read_checkpoint
from tsm.training.precise_norms import measure_norms

# Everything that has a state or draws random numbers. 12 videos make three steps an epoch.
STATEFUL = {
    **{"train__epochs": 3, "train__batch_size": 2, "train__accumulate": 2, "train__ema": 0.9},
    **{"train__mixup": 0.5, "train__cutmix": 0.5, "train__checkpoint_seconds": 0},
    **{"train__balance": True, "data__rand_augment": 5},
}
JOINED = {"train__epochs": 2, "train__optimizer": "sgd", "train__lr": 0.01, "train__clip_norm": 1}
VIEWS = {"eval": {"crops": 3, "clips": 2}, "data": {"workers": 0}, "device": "cpu"}


class FrozenColourModel(ColourModel):
    """Without dropout and batch statistics, a clip's loss does not depend on its batch."""

    def train(self, mode=True):
        return nn.Module.train(self, False)


def train(data, out, kind=ColourModel, at_batch=(0, None), resume=False, **settings):
    """`at_batch` is a number, and what to call before the training batch of that number."""
    torch.manual_seed(0)
    model, batches, (number, act) = kind(), count(1), at_batch
    model.register_forward_pre_hook(
        lambda module, _: act() if module.training and next(batches) == number else None
    )
    return tsm.train(data, out, config=toy_config(**settings), model=model, resume=resume)


def features_config(cache, **settings):
    network = {"backbone": "test_resnet", "shift": "none", "freeze": "backbone"}
    config = {f"model__{name}": value for name, value in network.items()}
    config |= {"model__heads": ["context"], "train__on_features": True, "data__cache": cache}
    config |= {"train__epochs": 3, "train__batch_size": 2, "train__lr": 0.02}
    return toy_config(**config | settings)


def write_teacher(path, classes=("red", "green", "blue"), **description):
    """It gives its first class for everything."""
    model = tsm.TSM(3, "test_resnet", 2)
    nn.init.zeros_(model.classifier.weight)
    model.classifier.bias.data = torch.tensor([4.0, -4, -4])
    return tsm.save(model, path, classes, 16, **description)


def signal_group(name):
    """From outside, to this process and its workers, as a terminal or a scheduler does."""
    subprocess.run(
        ["sh", "-c", f"kill -{name} -{os.getpgrp()}"], start_new_session=True, check=True
    )


def train_until(data, out, mishap, number):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    renames, rename = count(1), Path.replace
    acts = {
        "sigterm": lambda: signal_group("TERM"),
        "ctrl_c": lambda: signal_group("INT"),
        "kill": lambda: os.killpg(0, signal.SIGKILL),
        "full_disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
        "no_room_for_curves": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)),
    }
    if mishap == "kill_at_rename":
        Path.replace = lambda *paths: acts["kill"]() if next(renames) == number else rename(*paths)
    at_batch = (number, acts[mishap]) if mishap in acts else (0, None)
    try:
        train(data, out, at_batch=at_batch, data__workers=int(mishap in acts), **STATEFUL)
    except KeyboardInterrupt:
        sys.exit(130)
    except tsm.TSMError as error:
        sys.exit(3 if "cannot write" in str(error) else str(error))


def resume_elsewhere(data, out):
    try:
        train(data, out, resume=True, **STATEFUL)
    except tsm.TSMError as error:
        sys.exit(4 if "another run is at work" in str(error) else str(error))


def train_together(folder):
    data, rank = folder / "data", int(os.environ["RANK"])
    train(
        data,
        folder / "joined",
        FrozenColourModel,
        train__batch_size=1,
        train__accumulate=2,
        **JOINED,
    )
    predictions = predictions_of(folder / "model.safetensors", data, VIEWS)
    seen = {"logits": predictions.logits.tolist()}

    train(data, folder / "unbroken", **STATEFUL | {"train__accumulate": 1})
    stop = (5 if rank else 0), lambda: signal.raise_signal(signal.SIGTERM)
    try:
        train(data, folder / "resumed", at_batch=stop, **STATEFUL | {"train__accumulate": 1})
    except SystemExit as end:
        seen["status"] = end.code
    train(data, folder / "resumed", resume=True, **STATEFUL | {"train__accumulate": 1})

    # Only one process finds a checkpoint due, as their clocks differ.
    hasty = STATEFUL | {"train__accumulate": 1, "train__checkpoint_seconds": 0 if rank else 1000}
    with suppress(ZeroDivisionError):
        train(data, folder / "crashed", at_batch=(6, lambda: 1 / 0), **hasty)
    seen["steps"] = read_checkpoint(folder / "crashed/checkpoint.safetensors")["steps"]
    train(data, folder / "crashed", resume=True, **hasty)

    config = features_config(folder / "cache", train__batch_size=1, **JOINED)
    tsm.train(data, folder / "features", config=config)
    taught = {"train__teacher": folder / "teacher.safetensors", "train__batch_size": 2}
    train(data, folder / "taught", FrozenColourModel, **taught, **JOINED)
    measure_norms(norm := nn.BatchNorm1d(1), [torch.full((2 + rank, 1), 5.0 * rank)], torch.float32)
    seen["statistics"] = norm.running_mean.item(), norm.running_var.item()

    alone = {"train__batch_size": 1, "train__epochs": 3}
    train(folder / "bad", folder / "skipping", FrozenColourModel, **alone)
    try:
        train(folder / "bad", folder / "strict", FrozenColourModel, data__max_unreadable=0, **alone)
    except tsm.TSMError as error:
        seen["error"] = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    train_together(Path(sys.argv[1]))
