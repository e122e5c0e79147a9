"""Makes the network that the settings describe, and freezes parts of it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from torch import nn

from tsm.checkpoints.model_file import load_model
from tsm.checkpoints.transfer import inherited_arguments, transfer
from tsm.config import (
    FOR_ANY_MODULE,
    OWN_MODULE,
    Config,
    ConfigSource,
    ModelConfig,
    given_settings,
    load_config,
)
from tsm.errors import ArgumentError
from tsm.models.backbone import default_size
from tsm.models.network import TSM
from tsm.models.temporal import NonLocal


def resolve_config(
    source: ConfigSource, model: nn.Module | None = None, resumed: Path | None = None
) -> Config:
    """The recipe of a `resumed` run, and a file to fine-tune, take the place of the defaults."""
    given = given_settings(resumed if resumed and resumed.is_file() else None)
    given |= given_settings(source)
    config = load_config(given)
    if model is not None:
        if config.model.start_from:
            raise ArgumentError("give either model.start_from or a model; tsm.transfer makes one")
        usual = {"data.size": model.size} if isinstance(model, TSM) else {}
        return load_config(usual | given | settings_of(model))
    if config.model.backbone.startswith(OWN_MODULE):
        raise ArgumentError(
            f"the settings are those of the {config.model.backbone}, which only Python can give: "
            "tsm.train(..., model=module)"
        )
    if (path := config.model.start_from) is None:
        return load_config({"data.size": default_size(config.model.backbone)} | given)
    source_model = cast(TSM, load_model(Path(path))[0])
    network = _as_settings(source_model)
    found = network["backbone"]
    wanted = given.get("model.backbone", found)
    if wanted.partition(".")[0] != found.partition(".")[0]:
        raise ArgumentError(f"model.backbone is {wanted}, but {path} holds a {found}")
    inherited = {"model": network, "data": {"size": source_model.size}}
    return load_config(inherited, given | {"model.pretrained": False})


def _as_settings(model: TSM) -> dict[str, Any]:
    """Its size is a setting of the data."""
    return {k: v for k, v in inherited_arguments(model).items() if k != "size"}


def settings_of(model: nn.Module) -> dict[str, Any]:
    """By dotted name, the settings that a given module decides or has no use for."""
    network = {k: v for k, v in asdict(ModelConfig()).items() if k not in FOR_ANY_MODULE}
    if isinstance(model, TSM):
        network |= _as_settings(model) | {"pretrained": False, "fused": model.fused}
    if (kind := type(model)) is not TSM:
        network["backbone"] = f"{OWN_MODULE}{kind.__module__}.{kind.__qualname__}"
    return {f"model.{name}": value for name, value in network.items()}


def build_network(config: ModelConfig, classes: list[str], size: int | None = None) -> TSM:
    """`size` is `data.size`."""
    arguments = {k: v for k, v in asdict(config).items() if k not in ("start_from", "freeze")}
    if size is not None:
        arguments["size"] = size
    if config.start_from is None:
        return TSM(len(classes), **arguments)
    del arguments["backbone"], arguments["pretrained"]
    return transfer(config.start_from, classes, **arguments)


def start_training(model: nn.Module, freeze: str) -> None:
    model.train()
    if freeze == "backbone":
        if not isinstance(model, TSM):
            raise ArgumentError(
                "model.freeze backbone needs a tsm.TSM; freeze your module yourself"
            )
        model.freeze_backbone()
    elif freeze == "batch_norm":
        # Its scale starts at zero, so freezing it would switch a non-local block off for good.
        spared = {m.norm for m in model.modules() if isinstance(m, NonLocal)}
        for norm in [m for m in model.modules() if isinstance(m, nn.BatchNorm2d)][1:]:
            if norm not in spared:
                norm.requires_grad_(False).eval()
