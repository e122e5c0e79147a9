"""The TSM network: an image backbone with temporal shifts, averaged over a clip's frames."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tsm.errors import ArgumentError
from tsm.models.backbone import create_backbone, use_im2col_stem
from tsm.models.fused import describe_path, frame_features
from tsm.models.heads import create_heads
from tsm.models.shift import add_shift, residual_blocks
from tsm.ops._checks import check_int, check_tensor
from tsm.ops._temporal_shift import STEPS, Direction


class TSM(nn.Module):
    """Classifies normalised clips: `[B, num_segments, 3, H, W]` to logits `[B, num_classes]`.

    Args:
        num_classes: The number of logits.
        backbone: The timm name of a ResNet, ResNeXt or MobileNetV2/V3.
        num_segments: Frames in a clip.
        pretrained: True downloads timm's ImageNet weights; a path reads them from that file.
        shift: The direction of the temporal shift, or `none`.
        shift_ratio: The share of the channels in each moving group.
        shift_blocks: The names of the backbone's blocks that shift. By default, all residual ones.
        dropout: The share of the features dropped before the classifier, in training.
        heads: Any of `context`, `adaptive` and `attention`, run in that list's order on the
            frames' features before they are averaged.
        stem: `im2col` computes the first convolution with `Im2ColConv2d`.
        fused: Use the fused kernels where they apply. The attribute of this name may be changed at
            any time; double backward needs it off.
    """

    def __init__(
        self,
        num_classes: int,
        backbone: str = "resnet50",
        num_segments: int = 8,
        pretrained: bool | str | os.PathLike[str] = False,
        *,
        shift: Direction | Literal["none"] = "past_first",
        shift_ratio: float = 0.125,
        shift_blocks: Sequence[str] | None = None,
        dropout: float = 0.0,
        heads: Sequence[str] = (),
        stem: Literal["conv", "im2col"] = "conv",
        fused: bool = True,
    ) -> None:
        super().__init__()
        check_int("num_classes", num_classes, least=1)
        check_int("num_segments", num_segments, least=1)
        if shift not in (*STEPS, "none"):
            raise ArgumentError(f"shift must be one of {', '.join(STEPS)}, none, got {shift!r}")
        if stem not in ("conv", "im2col"):
            raise ArgumentError(f"stem must be conv or im2col, got {stem!r}")
        if not 0 <= dropout < 1:
            raise ArgumentError(f"dropout must be at least 0 and below 1, got {dropout}")

        self.backbone = create_backbone(backbone, pretrained)
        if stem == "im2col":
            use_im2col_stem(self.backbone)
        blocks = list(residual_blocks(self.backbone))
        if shift == "none":
            shift_blocks = []
        else:
            add_shift(self.backbone, num_segments, shift_ratio, shift, blocks=shift_blocks)
            shift_blocks = shift_blocks or blocks
        features = self.backbone.head_hidden_size
        self.heads = create_heads(heads, features, num_segments)
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(features, num_classes)

        self.fused = fused
        self.mean: tuple[float, ...] = tuple(self.backbone.pretrained_cfg["mean"])
        self.std: tuple[float, ...] = tuple(self.backbone.pretrained_cfg["std"])
        self._architecture: dict[str, Any] = {
            "num_classes": int(num_classes),
            "backbone": backbone,
            "num_segments": int(num_segments),
            "shift": shift,
            "shift_ratio": float(shift_ratio),
            "shift_blocks": list(shift_blocks),
            "dropout": float(dropout),
            "heads": list(heads),
            "stem": stem,
        }

    @property
    def num_segments(self) -> int:
        return self._architecture["num_segments"]

    @property
    def architecture(self) -> dict[str, Any]:
        """The arguments that build this network again, as plain data."""
        return {**self._architecture, "num_classes": self.classifier.out_features}

    def forward(self, clips: Tensor) -> Tensor:
        return self.classify(frame_features(self.backbone, self.frames_of(clips), self.fused))

    def frames_of(self, clips: Tensor) -> Tensor:
        """What comes before the backbone: checked clips, as frames `[B * T, C, H, W]`."""
        check_tensor("clips", clips, dims=5)
        if clips.shape[1:3] != (self.num_segments, 3):
            raise ArgumentError(
                f"clips must be [B, {self.num_segments}, 3, H, W] for a model with "
                f"num_segments={self.num_segments}, got shape {tuple(clips.shape)}"
            )
        return clips.flatten(0, 1)

    def classify(self, features: Tensor) -> Tensor:
        """What comes after the backbone: the frames' features `[B * T, D]` to logits."""
        features = self.heads(features.unflatten(0, (-1, self.num_segments)))
        return self.classifier(self.dropout(features.mean(dim=1)))

    def describe(self, device: torch.device | str) -> str:
        """One line that says what the network is, and what runs it on a device."""
        network = "{backbone}, {num_segments} frames, shift {shift}".format(**self._architecture)
        return f"{network}; {describe_path(self.backbone, device, self.fused)}"
