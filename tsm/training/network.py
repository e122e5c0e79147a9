"""Makes the network that the settings describe, and freezes parts of it."""

from dataclasses import asdict
from typing import Any

from torch import nn

from tsm.checkpoints.transfer import transfer
from tsm.config import ModelConfig
from tsm.errors import ArgumentError
from tsm.models.network import TSM

# These belong to a run, not to the weights that it starts from.
ALWAYS_SET = ("num_segments", "dropout", "fused")


def build_network(config: ModelConfig, classes: list[str]) -> TSM:
    """In fine-tuning, a setting that is at its default leaves the file's network as it is."""
    arguments, defaults = _arguments(config), _arguments(ModelConfig())
    if config.start_from is None:
        return TSM(len(classes), **arguments)
    changes = {k: v for k, v in arguments.items() if k in ALWAYS_SET or v != defaults[k]}
    changes.pop("pretrained", None)
    wanted = changes.pop("backbone", None)
    model = transfer(config.start_from, classes, **changes)
    found = model.architecture["backbone"]
    if wanted and wanted.partition(".")[0] != found.partition(".")[0]:
        raise ArgumentError(f"model.backbone is {wanted}, but {config.start_from} holds a {found}")
    return model


def _arguments(config: ModelConfig) -> dict[str, Any]:
    return {k: v for k, v in asdict(config).items() if k not in ("start_from", "freeze")}


def start_training(model: nn.Module, freeze: str) -> None:
    model.train()
    if freeze == "backbone":
        if not isinstance(model, TSM):
            raise ArgumentError(
                "model.freeze backbone needs a tsm.TSM; freeze your module yourself"
            )
        model.freeze_backbone()
    elif freeze == "batch_norm":
        for norm in [m for m in model.modules() if isinstance(m, nn.BatchNorm2d)][1:]:
            norm.requires_grad_(False).eval()
