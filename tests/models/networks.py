from torch import nn

import tsm
from tests.models.weights import made_once, randomised

RESNETS = {
    "basic": {},
    "bottleneck": {"backbone": "resnet26", "shift": "future_first"},
    "resnext": {"backbone": "resnext50_32x4d", "shift": "causal"},
    "resnet-d": {"backbone": "resnet18d", "shift": "none"},
    "ragged groups": {"shift_ratio": 0.1},
    "all ops": {"stem": "im2col", "heads": ["context", "adaptive", "attention"]},
}


@made_once
def small_tsm(backbone="resnet18", **options):
    """Three frames, random weights, and residual branches damped as training damps them.

    Undamped, a deep network is chaotic, and rounding alone scrambles its gradients.
    """
    model = randomised(tsm.TSM(16, backbone, num_segments=3, **options))
    for block in model.modules():
        if hasattr(block, "bn2") and "resne" in backbone:
            getattr(block, "bn3", block.bn2).weight.data *= 0.2
    return model


def first_stages(model):
    """A ResNet without its last two stages, which are slow to emulate."""
    model.backbone.layer3 = model.backbone.layer4 = nn.Sequential()
    model.classifier = nn.Linear(model.classifier.in_features // 4, 16)
    return model
