"""The TSM network: an image backbone with temporal shifts, averaged over a clip's frames."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeGuard

import torch
from torch import Tensor, nn

from tsm.config import MAX_SIZE, require_choice, require_within
from tsm.errors import ArgumentError
from tsm.models.backbone import create_backbone, default_size, use_im2col_stem
from tsm.models.families import USUAL_SIZE
from tsm.models.fast.fused import describe_path, frame_features
from tsm.models.fast.replay import release_graphs
from tsm.models.heads import create_heads
from tsm.models.shift import choose_layers, shift_layers
from tsm.models.stock import is_bare_throughout
from tsm.models.temporal import Affinity, add_non_local, add_temporal_pool
from tsm.ops._checks import check_int, check_tensor
from tsm.ops._temporal_shift import STEPS, Direction

FLOW_MEAN, FLOW_STD = 0.5, 0.226


class TSM(nn.Module):
    """Classifies normalised clips: `[B, num_segments, C, H, W]` to logits `[B, num_classes]`.

    Args:
        num_classes: The number of logits.
        backbone: A timm name. The shift finds its own places in a ResNet, RegNet, MobileNet,
            EfficientNet, ConvNeXt or ViT; another model needs `shift_blocks`, or no shift.
        num_segments: Frames in a clip.
        pretrained: True downloads timm's ImageNet weights; a path reads them from that file.
        size: The side of the frames that position embeddings are made for; by default the
            backbone's usual one. The attribute of this name is `tsm.train`'s default.
        shift: The direction of the temporal shift, or `none`.
        shift_ratio: The share of the channels in each moving group.
        shift_blocks: The stages and blocks that shift, such as `["layer3", "layer4.0"]`, or
            `"alternate"` for every other block of each stage. By default, all residual blocks.
            It may also name layers, such as `["layers.*.blocks.*.norm1"]`.
        shift_gate: Give each shift a learnt weight a channel that starts at zero, so that
            pretrained weights at first compute what they did without it.
        non_local: The blocks that a non-local block follows; True for the paper's choice.
        non_local_affinity: How a non-local block compares two positions.
        temporal_pool: Halve the number of frames before a ResNet's second stage.
        in_channels: C; 10 for the paper's stacks of five optical-flow fields.
        leaky_relu: Replace a ResNet's ReLUs with leaky ones, as PP-TSM does.
        dropout: The share of the features dropped before the classifier, in training.
        heads: Any of `context`, `adaptive`, `attention` and `timing`, run in that list's order
            on the frames' features before they are averaged.
        stem: `im2col` computes the first convolution with `Im2ColConv2d`.
        fused: Use the fused kernels where they apply. The attribute of this name may be changed at
            any time; double backward needs it off.
    """

    size = USUAL_SIZE  # for a pickle that lacks it

    def __init__(
        self,
        num_classes: int,
        backbone: str = "resnet50",
        num_segments: int = 8,
        pretrained: bool | str | os.PathLike[str] = False,
        *,
        size: int | None = None,
        shift: Direction | Literal["none"] = "past_first",
        shift_ratio: float = 0.125,
        shift_blocks: Sequence[str] | None = None,
        shift_gate: bool = False,
        non_local: bool | Sequence[str] = False,
        non_local_affinity: Affinity = "embedded_gaussian",
        temporal_pool: bool = False,
        in_channels: int = 3,
        leaky_relu: bool = False,
        dropout: float = 0.0,
        heads: Sequence[str] = (),
        stem: Literal["conv", "im2col"] = "conv",
        fused: bool = True,
    ) -> None:
        super().__init__()
        check_int("num_classes", num_classes, least=1)
        check_int("num_segments", num_segments, least=1)
        check_int("in_channels", in_channels, least=1)
        if size is not None:
            check_int("size", size)
            require_within("size", size, most=MAX_SIZE)
        if shift not in (*STEPS, "none"):
            raise ArgumentError(f"shift must be one of {', '.join(STEPS)}, none, got {shift!r}")
        if stem not in ("conv", "im2col"):
            raise ArgumentError(f"stem must be conv or im2col, got {stem!r}")
        require_choice("non_local_affinity", non_local_affinity, Affinity)
        switches = {"temporal_pool": temporal_pool, "leaky_relu": leaky_relu, "fused": fused}
        for name, switch in (switches | {"shift_gate": shift_gate}).items():
            require_choice(name, switch, bool)
        if not 0 <= dropout < 1:
            raise ArgumentError(f"dropout must be at least 0 and below 1, got {dropout}")

        self.size = int(size or default_size(backbone))
        self.backbone = create_backbone(backbone, pretrained, in_channels, leaky_relu, self.size)
        if stem == "im2col":
            use_im2col_stem(self.backbone)
        layers = {}
        if shift != "none":
            layers = choose_layers(self.backbone, shift_blocks, "shift_blocks")
            shift_layers(layers, num_segments, shift_ratio, shift, shift_gate)
        if non_local:
            non_local = add_non_local(self.backbone, non_local, num_segments, non_local_affinity)
        self._output_frames = num_segments
        if temporal_pool:
            self._output_frames = add_temporal_pool(self.backbone, num_segments)
        features = self.backbone.head_hidden_size
        self.heads = create_heads(heads, features, self._output_frames)
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(features, num_classes)

        self.fused = fused
        self.mean: tuple[float, ...] = tuple(self.backbone.pretrained_cfg["mean"])
        self.std: tuple[float, ...] = tuple(self.backbone.pretrained_cfg["std"])
        if in_channels != 3:
            self.mean, self.std = (FLOW_MEAN,) * in_channels, (FLOW_STD,) * in_channels
        self._frozen = False
        self._architecture: dict[str, Any] = {
            "num_classes": int(num_classes),
            "backbone": backbone,
            "num_segments": int(num_segments),
            "shift": shift,
            "shift_ratio": float(shift_ratio),
            "shift_blocks": list(layers),
            "non_local": non_local or [],
            "non_local_affinity": non_local_affinity,
            "temporal_pool": bool(temporal_pool),
            "in_channels": int(in_channels),
            "leaky_relu": bool(leaky_relu),
            "dropout": float(dropout),
            "heads": list(heads),
            "stem": stem,
        }
        # Only where they matter, since an earlier tsm refuses a file that has them.
        if self.backbone.pretrained_cfg.get("fixed_input_size"):
            self._architecture["size"] = self.size
        if shift_gate:
            self._architecture["shift_gate"] = True

    @property
    def num_segments(self) -> int:
        return self._architecture["num_segments"]

    @property
    def in_channels(self) -> int:
        return self._architecture["in_channels"]

    @property
    def architecture(self) -> dict[str, Any]:
        """The arguments that build this network again, as plain data."""
        return {**self._architecture, "num_classes": self.classifier.out_features}

    def freeze_backbone(self) -> Self:
        """From now on, training changes neither the backbone's weights nor its statistics."""
        self._frozen = True
        self.backbone.requires_grad_(False).eval()
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._frozen:
            self.backbone.eval()
        return self

    def forward(self, clips: Tensor) -> Tensor:
        return self.classify(frame_features(self.backbone, self.frames_of(clips), self.fused))

    def frames_of(self, clips: Tensor) -> Tensor:
        """What comes before the backbone: checked clips, as frames `[B * T, C, H, W]`."""
        check_tensor("clips", clips, dims=5)
        if clips.shape[1:3] != (self.num_segments, self.in_channels):
            raise ArgumentError(
                f"clips must be [B, {self.num_segments}, {self.in_channels}, H, W] for a model "
                f"with num_segments={self.num_segments}, got shape {tuple(clips.shape)}"
            )
        size = self._architecture.get("size")
        is_rigid = size and not getattr(self.backbone, "dynamic_img_size", False)
        if is_rigid and clips.shape[3:] != (size, size):
            raise ArgumentError(
                f"this {self._architecture['backbone']} was built with size={size} and takes no "
                f"other, got frames of {clips.shape[3]}x{clips.shape[4]}"
            )
        return clips.flatten(0, 1)

    def classify(self, features: Tensor) -> Tensor:
        """What comes after the backbone: the frames' features `[B * T, D]` to logits."""
        return self.classifier(self.dropout(self.embed(features).mean(dim=1)))

    def embed(self, features: Tensor) -> Tensor:
        """`[B * T, D]` through the heads, as `[B, T, D]`. Temporal pooling has halved this T."""
        return self.heads(features.unflatten(0, (-1, self._output_frames)))

    def _apply(self, *args: Any, **options: Any) -> Any:
        """Graphs of the weights as they were would keep the GPU's memory after a move."""
        release_graphs(self.backbone)
        return super()._apply(*args, **options)

    def describe(self, device: torch.device | str) -> str:
        """One line that says what the network is, and what runs it on a device."""
        network = "{backbone}, {num_segments} frames, shift {shift}".format(**self._architecture)
        return f"{network}; {describe_path(self.backbone, device, self.fused)}"


def runs_frame_by_frame(model: nn.Module) -> TypeGuard[TSM]:
    """Whether each frame has logits of its own, which depend on no later frame.

    A model with hooks or a user's modules never counts: they may look ahead, or be bypassed.
    """
    if type(model) is not TSM:
        return False
    network = model._architecture
    looks_ahead = network["heads"] or network["non_local"] or network["temporal_pool"]
    return network["shift"] == "causal" and not looks_ahead and is_bare_throughout(model)
