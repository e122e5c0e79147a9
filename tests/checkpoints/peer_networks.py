"""The peers' networks, built from torchvision's and slices, so they share no code with ours."""

import pickle
import re

import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from tests.models.weights import randomised

CLASSES = 5


class Wrapper(nn.Module):
    """Applies `change` to clips [B, T, C, H, W] before `net`."""

    def __init__(self, net, frames, change):
        super().__init__()
        self.net, self.frames, self.change = net, frames, change

    def forward(self, x):
        return self.net(self.change(x.unflatten(0, (-1, self.frames))).flatten(0, 1))


def shift(div, future_first):
    def change(clips):
        channels = clips.shape[2]
        first = channels // div
        second = 2 * first if future_first else 2 * channels // div
        groups = [slice(0, first), slice(first, second)]
        from_future, from_past = groups if future_first else reversed(groups)
        out = clips.clone()
        out[:, :, :second] = 0
        out[:, :-1, from_future] = clips[:, 1:, from_future]
        out[:, 1:, from_past] = clips[:, :-1, from_past]
        return out

    return change


def pool(clips):
    return F.max_pool3d(clips.transpose(1, 2), (3, 1, 1), (2, 1, 1), (1, 0, 0)).transpose(1, 2)


def resnet(name, frames, div=8, *, every=1, pooled=False, future_first=True):
    """A clip, the logits for it and the weights. With `every` at 0, nothing shifts."""
    net = randomised(torchvision.models.get_model(name, num_classes=CLASSES)).eval()
    for stage in net.layer1, net.layer2, net.layer3, net.layer4:
        length = frames // 2 if pooled and stage is not net.layer1 else frames
        for index, block in enumerate(stage):
            getattr(block, "bn3", block.bn2).weight.data *= 0.3  # or a deep sum would explode
            if every and index % every == 0:
                block.conv1 = Wrapper(block.conv1, length, shift(div, future_first))
    if pooled:
        net.layer2 = Wrapper(net.layer2, frames, pool)
    clip = torch.randn(frames, 3, 32, 32)
    with torch.no_grad():
        return clip, net(clip).mean(0), net.state_dict()


def as_paper(weights):
    named = {f"module.base_model.{key}": tensor for key, tensor in weights.items()}
    return {key.replace("base_model.fc", "new_fc"): tensor for key, tensor in named.items()}


def as_mmaction2(weights):
    def name(key):
        key = re.sub(r"(conv\d)", r"\1.conv", key)
        key = re.sub(r"bn(\d)", r"conv\1.bn", key)
        key = key.replace("downsample.0", "downsample.conv").replace("sample.1", "sample.bn")
        return f"backbone.{key}".replace("backbone.fc", "cls_head.fc_cls")

    return {name(key): tensor for key, tensor in weights.items()}


def save_as_paddlevideo(weights, path, protocol):
    """For a ResNet-101, whose third stage is numbered, not lettered."""
    arrays = {"StructuredToParameterName@@": {}}
    for key, tensor in weights.items():
        *block, layer, field = key.replace(".net", "").replace("sample.", "sample").split(".")
        if field == "num_batches_tracked":
            continue
        field = {"running_mean": "_mean", "running_var": "_variance"}.get(field, field)
        kind = "_conv" if layer.startswith("conv") or layer == "downsample0" else "_batch_norm"
        if layer == "fc":
            name, tensor = "head.fc", tensor.t()
        elif not block:
            name = f"backbone.conv.{kind}"
        else:
            stage, index = int(block[0][-1]) + 1, int(block[1])
            letter = f"b{index}" if stage == 4 and index else "abcd"[index]
            unit = "short" if layer.startswith("down") else f"conv{int(layer[-1]) - 1}"
            name = f"backbone.res{stage}{letter}.{unit}.{kind}"
        arrays[f"{name}.{field}"] = tensor.numpy()
    path.write_bytes(pickle.dumps(arrays, protocol))
