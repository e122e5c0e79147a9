"""Builds a timm image model without its classifier, with ImageNet weights if they are wanted."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
import timm

from tsm.errors import ArgumentError, TSMError

_WEIGHTS_FILE = "model.safetensors"
_HUB_TIMEOUT_SECONDS = 5


def create_backbone(name: str, pretrained: bool | str | os.PathLike[str]) -> Any:
    """`pretrained` is True for the weights that timm has under the name, or a file of weights."""
    config = _pretrained_config(name)
    if not pretrained:
        # timm would zero each residual branch, and the shift with it: a short run never recovers.
        is_resnet = name.partition(".")[0] in timm.list_models(module="resnet")
        options: dict[str, Any] = {"zero_init_last": False} if is_resnet else {}
        return timm.create_model(name, num_classes=0, **options)

    file = _download(name, config.hf_hub_id) if pretrained is True else Path(pretrained)
    if not file.is_file():
        raise ArgumentError(f"pretrained must be true, false or a file, but {file} is not a file")
    try:
        return timm.create_model(
            name, pretrained=True, num_classes=0, pretrained_cfg_overlay={"file": str(file)}
        )
    except Exception as error:  # each file format fails in ways of its own
        reason = " ".join(str(error).split())[:200]
        raise ArgumentError(f"{file} does not hold weights for {name}: {reason}") from error


def _pretrained_config(name: str) -> Any:
    # Names such as hf-hub:x would let a model file make timm read from the network.
    known = isinstance(name, str) and ":" not in name and timm.is_model(name)
    try:
        config = timm.models.get_pretrained_cfg(name) if known else None
    except RuntimeError:  # an unknown tag after the dot
        config = None
    if config is None:
        raise ArgumentError(
            f"backbone must be a timm name such as resnet50 or resnet50.tv_in1k, got {name!r}"
        )
    return config


def _download(name: str, repository: str | None) -> Path:
    remedy = "give a local file with --model.pretrained FILE, or use --model.pretrained false"
    if repository is None:
        raise ArgumentError(f"timm has no ImageNet weights for {name}: {remedy}")
    cached = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS_FILE)
    if isinstance(cached, str):
        return Path(cached)
    url = huggingface_hub.hf_hub_url(repository, _WEIGHTS_FILE)
    try:
        # One request first, because the download itself keeps retrying when there is no network.
        huggingface_hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_SECONDS)
        return Path(huggingface_hub.hf_hub_download(repository, _WEIGHTS_FILE))
    except Exception as error:  # the hub's HTTP library, and so its errors, vary with its version
        raise TSMError(
            f"cannot download the ImageNet weights for {name} from {url} "
            f"({type(error).__name__}): {remedy}"
        ) from error
