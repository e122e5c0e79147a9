"""Builds a timm image model without its classifier, with ImageNet weights if they are wanted."""

import inspect
import os
import textwrap
from pathlib import Path
from typing import Any

import huggingface_hub
from torch import Tensor, nn

from tsm.errors import ArgumentError, TSMError
from tsm.models.families import family_of, usual_size
from tsm.ops import Im2ColConv2d

_WEIGHTS_FILE = "model.safetensors"
_HUB_TIMEOUT_SECONDS = 5
_LEAST_LAYER_SCALE = 0.1


def create_backbone(
    name: str,
    pretrained: bool | str | os.PathLike[str],
    in_channels: int,
    leaky_relu: bool,
    size: int,
) -> Any:
    """`pretrained` is True for the weights that timm has under the name, or a file of weights."""
    config, family = _pretrained_config(name), family_of(name)
    options = {"num_classes": 0, "in_chans": in_channels, **(family.options if family else {})}
    if leaky_relu:
        if not (family and family.name == "ResNet"):
            raise ArgumentError("leaky_relu needs a ResNet or ResNeXt backbone")
        options["act_layer"] = nn.LeakyReLU
    if config.fixed_input_size:
        options["img_size"] = size
    backbone = _create(name, options)
    if not pretrained:
        # A short run never recovers from silent branches, and the shift is in them.
        for key, parameter in backbone.named_parameters():
            if family and key.endswith(family.scales):
                parameter.data.clamp_(min=_LEAST_LAYER_SCALE)
        return backbone

    file = _download(name, config.hf_hub_id) if pretrained is True else Path(pretrained)
    if not file.is_file():
        raise ArgumentError(f"pretrained must be true, false or a file, but {file} is not a file")
    try:
        _load_weights(backbone, file, in_channels)
    except Exception as error:  # each file format fails in ways of its own
        reason = textwrap.shorten(str(error), 200)
        raise ArgumentError(f"{file} does not hold weights for {name}: {reason}") from error
    return backbone


def default_size(name: str) -> int:
    """The side of the frames for a backbone, unless the user names one."""
    return usual_size(name, max(_pretrained_config(name).input_size[1:]))


def _create(name: str, options: dict[str, Any]) -> Any:
    import timm  # slow to import, and an ONNX file runs without it

    try:
        backbone: Any = timm.create_model(name, **options)
    except (AssertionError, ZeroDivisionError) as error:
        if "img_size" not in options:
            raise
        raise ArgumentError(
            f"{name} cannot be built for a size of {options['img_size']} ({error}); "
            f"its own is {default_size(name)}"
        ) from error
    if "img_size" in options and options.get("dynamic_img_pad"):
        # Frames are padded to whole patches, and the last patch needs a position too.
        size, patch = options["img_size"], backbone.patch_embed.patch_size[0]
        if size % patch:
            return _create(name, options | {"img_size": size + -size % patch})
    return backbone


def _load_weights(backbone: Any, file: Path, in_channels: int) -> None:
    """timm's own loading would pass over missing weights, once the classifier is gone."""
    from timm.models import load_state_dict

    weights = fit_weights(load_state_dict(str(file), weights_only=True), backbone, in_channels)
    classifiers = tuple(f"{name}." for name in _named(backbone, "classifier"))
    own = backbone.state_dict()
    backbone.load_state_dict(
        {k: v for k, v in weights.items() if k in own or not k.startswith(classifiers)}
    )


def fit_weights(weights: dict[str, Tensor], backbone: Any, in_channels: int) -> dict[str, Tensor]:
    """The weights of the same model for other frames, made to fit `backbone`."""
    # timm's converter resamples position embeddings, and knows the names of a model's authors.
    if convert := getattr(inspect.getmodule(type(backbone)), "checkpoint_filter_fn", None):
        takes_model = len(inspect.signature(convert).parameters) > 1
        weights = convert(weights, backbone) if takes_model else convert(weights)
    stems = [f"{name}.weight" for name in _named(backbone, "first_conv")]
    return weights | {stem: adapt_stem(weights[stem], in_channels) for stem in stems}


def _named(backbone: Any, role: str) -> list[str]:
    names = backbone.pretrained_cfg.get(role) or ()
    return [names] if isinstance(names, str) else list(names)


def adapt_stem(weight: Tensor, in_channels: int) -> Tensor:
    """For another kind of input, each channel gets the mean filter, unscaled, as in the paper."""
    if weight.shape[1] == in_channels:
        return weight
    return weight.mean(dim=1, keepdim=True).expand(-1, in_channels, -1, -1)


def use_im2col_stem(backbone: nn.Module) -> None:
    """Makes the first convolution an `Im2ColConv2d`, with the weights that it has."""
    conv = next((module for module in backbone.modules() if isinstance(module, nn.Conv2d)), None)
    if type(conv) is not nn.Conv2d:
        raise ArgumentError(
            f"stem='im2col' needs a backbone that starts with an nn.Conv2d, "
            f"got a {type(conv).__name__}"
        )
    conv.__class__ = Im2ColConv2d


def _pretrained_config(name: str) -> Any:
    import timm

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
        if getattr(error, "filename", None):
            remedy = f"set HF_HOME to a folder that you can write to, {remedy}"
        raise TSMError(
            f"cannot download the ImageNet weights for {name} from {url} "
            f"({type(error).__name__}): {remedy}"
        ) from error
