"""Starts a model for new classes from a trained one."""

import sys
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from tsm.checkpoints.model_file import load_model
from tsm.config import require
from tsm.errors import ArgumentError
from tsm.models.backbone import fit_weights
from tsm.models.network import TSM


def transfer(path: str | PathLike[str], classes: Sequence[str], **changes: Any) -> TSM:
    """The network of a model file or a run folder, ready to be fine-tuned on `classes`.

    The classifier is replaced unless the file knows every one of `classes` by name. `changes` are
    arguments of `TSM`; they may add heads and non-local blocks, but not drop trained weights.
    """
    is_list = not isinstance(classes, str) and 0 < len(classes) == len(set(classes))
    require(is_list, "classes", classes, "a list of distinct names")
    loaded, info = load_model(Path(path), draws=True)
    source = cast(TSM, loaded)
    arguments = inherited_arguments(source)
    allowed = arguments.keys() - {"backbone"} | {"fused", "size", "shift_gate"}
    for name in changes:
        require(name in allowed, "a change", name, f"one of {', '.join(sorted(allowed))}")
    model = TSM(len(classes), **arguments | changes)
    if model.in_channels == source.in_channels:
        model.mean, model.std = source.mean, source.std

    backbone = fit_weights(source.backbone.state_dict(), model.backbone, model.in_channels)
    weights = source.state_dict() | {f"backbone.{name}": each for name, each in backbone.items()}
    classifier = {name: weights.pop(name) for name in ("classifier.weight", "classifier.bias")}
    _check_nothing_is_lost(path, weights, model)
    if _are_known(classes, info.classes):
        rows = [info.classes.index(name) for name in classes]
        weights |= {name: tensor[rows] for name, tensor in classifier.items()}
        outcome = f"keeping its classifier for {len(classes)} of its {len(info.classes)} classes"
    else:
        outcome = f"replacing its classifier of {len(info.classes)} classes with a new one"
    model.load_state_dict(weights, strict=False)
    print(f"Starting from {path}, {outcome}.", file=sys.stderr)
    for name in inherited_arguments(model):
        if (before := source.architecture.get(name, False)) != (after := model.architecture[name]):
            print(f"Its {name} changes from {before} to {after}.", file=sys.stderr)
    return model


def inherited_arguments(model: TSM) -> dict[str, Any]:
    """The arguments of `TSM`, besides the number of classes, that build this network again."""
    arguments = model.architecture
    del arguments["num_classes"]
    # A model without a shift lists no blocks, and one that gains a shift should get all.
    return arguments | {"shift_blocks": arguments["shift_blocks"] or None}


def _are_known(classes: Sequence[str], known: Sequence[str]) -> bool:
    """Lists without names number their classes, and one dataset's 0 is not another's."""
    if all(name.isdecimal() for name in classes):
        return set(classes) == set(known)
    return set(classes) <= set(known)


def _check_nothing_is_lost(path: object, weights: dict[str, Tensor], model: TSM) -> None:
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for name, tensor in weights.items():
        if shapes.get(name) != tensor.shape:
            raise ArgumentError(f"the changed network has no place for {name} of {path}")
