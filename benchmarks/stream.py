"""Times a causal stream's step, from a uint8 frame on the host to probabilities on the host.

The peer is the same step in eager PyTorch, in the faster of float32 and channels_last float16.

    python -m benchmarks.stream [--frames 100000] [--device cpu --size 32]
"""

import argparse
import copy
import resource
import statistics
import sys
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tsm import TSM
from tsm.checkpoints.model_file import ModelInfo
from tsm.data.augmentation import centre_view
from tsm.data.preprocessing import Preprocessing
from tsm.inference.recognizer import Recognizer
from tsm.models.causal import exchanging, with_cached_shifts

CLASSES, CROP_SCALE = 400, 0.875
MAX_MILLISECONDS, TIMES_EAGER = 1, 5


def untrained(backbone: str, size: int, device: str) -> tuple[TSM, ModelInfo]:
    """With BatchNorm statistics that fit its weights, or float16 would overflow."""
    torch.manual_seed(0)
    model = TSM(CLASSES, backbone, shift="causal", fused=False).to(device)
    steps = Preprocessing(
        num_segments=8, size=size, crop_scale=CROP_SCALE, mean=[*model.mean], std=[*model.std]
    )
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            # A deep untrained network amplifies rounding, unless its layers are mostly linear.
            torch.nn.init.constant_(module.weight, 0.5)
            torch.nn.init.constant_(module.bias, 1.0)
    with torch.no_grad():
        model(torch.randn(1, 8, 3, size, size, device=device))
    model.fused = True
    classes = [str(label) for label in range(CLASSES)]
    info = ModelInfo(
        architecture=model.architecture, classes=classes, preprocessing=steps, clip_seconds=2.0
    )
    return model.eval(), info


def eager_step(model: TSM, size: int, dtype: torch.dtype) -> Callable[[np.ndarray], Tensor]:
    layout = torch.channels_last if dtype == torch.float16 else torch.contiguous_format
    model, device = copy.deepcopy(model).to(dtype), model.classifier.weight.device
    backbone = with_cached_shifts(model.backbone.to(memory_format=layout))
    caches: list[Tensor] = []
    mean, std = 255 * torch.tensor([model.mean, model.std], device=device).view(2, 3, 1, 1)

    @torch.inference_mode()
    def run(frame: np.ndarray) -> Tensor:
        top, left, side, _, _ = centre_view(frame.shape[0], frame.shape[1], CROP_SCALE)
        box = torch.from_numpy(frame[top : top + side]).to(device)[:, left : left + side]
        pixels = interpolate(
            box.permute(2, 0, 1)[None].float(), size, mode="bilinear", antialias=True
        )
        with exchanging(caches) as kept:
            features = backbone(((pixels - mean) / std).to(dtype, memory_format=layout))
        caches[:], logits = kept, model.classifier(features)
        return logits[0].float().softmax(0).cpu()

    return run


def milliseconds(step: Callable[[np.ndarray], object], frames: list[np.ndarray]) -> list[float]:
    """By the wall clock, as a step ends with its result on the host."""
    times = []
    for frame in frames:
        start = time.perf_counter()
        step(frame)
        times.append(1000 * (time.perf_counter() - start))
    return times


def megabytes(device: str) -> str:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    text = f"{pages * resource.getpagesize() / 2**20:.1f} MiB on the host"
    if device == "cuda":
        text += f", {torch.cuda.memory_reserved() / 2**20:.1f} MiB on the GPU"
    return text


def measure(backbone: str, size: int, device: str, count: int) -> bool:
    """Whether the step meets its targets."""
    model, info = untrained(backbone, size, device)
    frames = list(np.random.default_rng(0).integers(256, size=(16, 480, 640, 3), dtype=np.uint8))
    stream = Recognizer(model, info, "auto").stream()
    dtypes = [torch.float32, torch.float16] if device == "cuda" else [torch.float32]
    peers = {dtype: eager_step(model, size, dtype) for dtype in dtypes}
    error = 0.0
    for frame in frames[:4]:
        stream.push(frame)
        expected, *_ = (peer(frame) for peer in peers.values())
        assert stream.logits is not None
        error = max(error, (stream.logits.log_softmax(0) - expected.log()).abs().max().item())
    if not error < 0.05:
        raise SystemExit(f"{backbone}: a log-probability is off by {error}")

    eager = {
        dtype: statistics.median(milliseconds(peer, 2 * frames)) for dtype, peer in peers.items()
    }
    times = milliseconds(stream.push, list(islice(cycle(frames), min(count, 1000))))
    ours, slow = statistics.median(times), np.percentile(times, 99)
    print(f"{backbone}: {ours:.3f} ms (99th percentile {slow:.3f}); error {error:.1e}")
    print("  eager:", ", ".join(f"{dtype} {ms:.2f} ms" for dtype, ms in eager.items()))
    print(f"  {min(eager.values()) / ours:.1f} times as fast")
    print(f"  after {len(times)} frames: {megabytes(device)}", flush=True)
    for frame in islice(cycle(frames), count - len(times)):
        stream.push(frame)
    print(f"  after {count} frames: {megabytes(device)}", flush=True)
    return device == "cpu" or (
        ours < MAX_MILLISECONDS and min(eager.values()) >= TIMES_EAGER * ours
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbones", nargs="+", default=["resnet50", "mobilenetv2_100"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--frames", type=int, default=2000, help="to watch the memory over")
    arguments = parser.parse_args()
    name = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}; frames of 640x480, scaled to {arguments.size}")
    settings = arguments.size, arguments.device, arguments.frames
    met = [measure(backbone, *settings) for backbone in arguments.backbones]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
