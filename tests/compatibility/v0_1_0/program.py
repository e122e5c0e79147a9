"""A user's program for tsm 0.1.0 (commit 34967d1), which every later version must still run.

Each scenario yields named results. It runs in the folder that `stored.write` filled, and depends
on no other scenario. Numbers are computed on the CPU, whatever the machine has.
"""

import copy
import csv
import io
import json
import pickle
import re
import runpy
import shlex
import shutil
import sys
import zlib
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
import yaml
from safetensors import safe_open
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import tsm
from tsm import inference, training
from tsm.cli import main
from tsm.errors import VideoError

CLIP, CAUSAL = "runs/clip", "causal.safetensors"
VIDEO = "videos/left/s0_a.mov"
LAYERS = ["ContextProjection", "ConvShift", "FillDiagonal", "Im2ColConv2d", "TemporalShift"]
RECIPES = [
    *("all_ops", "demo", "hmdb51", "jester", "ssv2", "ucf101", "utd_mhad"),
    *("kinetics400_mobilenetv2", "kinetics400_resnet50_8", "kinetics400_resnet50_16"),
]
OWN_SETTINGS = {
    "model": {"num_segments": 2},
    "data": {"size": 24, "mirror": True, "workers": 0},
    "train": {"epochs": 3, "batch_size": 3, "lr": 0.02},
    "device": "cpu",
}
STOPPED_COMMAND = (
    "tsm train videos --out runs/stopped --config recipe.yaml --model.heads [adaptive] "
    "--train.ema 0.5 --resume"
)


def documented_members():
    """The objects that the manual hands to users, and what it tells them to use of each."""
    recognizer = tsm.load(CLIP, "cpu")
    return {
        "Recognizer": (recognizer, "predict stream timeline features model classes clip_seconds"),
        "Stream": (recognizer.stream(), "push reset mode interval logits"),
        "Segment": (recognizer.timeline(VIDEO)[0], "start end label confidence"),
        "Video": (tsm.data.open_video(VIDEO), "read close duration times"),
        "VideoDataset": (tsm.data.VideoDataset("videos"), "set_epoch classes paths labels"),
        "BatchTransform": (tsm.data.BatchTransform("cpu"), "__call__"),
        "TSM": (
            recognizer.model,
            "forward freeze_backbone backbone classifier architecture mean std num_segments fused",
        ),
        "TemporalShift": (tsm.TemporalShift(2), "forward"),
        "ConvShift": (tsm.ConvShift(), "forward"),
        "ContextProjection": (tsm.ContextProjection(1, 3), "forward padding_weight"),
        "FillDiagonal": (tsm.FillDiagonal(), "forward"),
        "Im2ColConv2d": (tsm.Im2ColConv2d(1, 1, 1), "forward"),
    }


class OwnModel(nn.Module):
    """Sees the order of the frames, and where things are in them."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2 * 3 * 2 * 2, 3)

    def forward(self, clips):
        return self.linear(nn.functional.adaptive_avg_pool3d(clips, (3, 2, 2)).flatten(1))


def numbers(*shape, seed=0):
    """Between -1 and 1, and the same everywhere. They repeat, so files of them compress well."""
    period = np.random.RandomState(seed).permutation(np.arange(-125, 126, dtype=np.float32)) / 128
    count = int(np.prod(shape))
    return torch.from_numpy(np.tile(period, count // 251 + 1)[:count].reshape(shape))


def filled(model):
    """With weights that follow from their names, and that leave no layer as the identity."""
    for name, weight in model.state_dict().items():
        values = numbers(*weight.shape, seed=zlib.crc32(name.encode()))
        if weight.dim() > 1:
            weight.copy_(values * (5 / weight[0].numel()) ** 0.5)
        elif weight.dim():
            weight.copy_(values / 10 + name.endswith(("weight", "running_var")))
    return model


def run(command, status=0, entry=main):
    """What a command prints."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            ended = entry(shlex.split(command)[1:])
        except SystemExit as stop:
            ended = stop.code
    assert ended == status, f"`{command}` ended with {ended}"
    return printed.getvalue()


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def read_json(path):
    return json.loads(Path(path).read_text())


def read_csv(path):
    def cell(text):
        return float(text) if re.fullmatch(r"[\d.]+", text) else text

    rows = csv.DictReader(Path(path).read_text().splitlines())
    return [{column: cell(text) for column, text in row.items()} for row in rows]


def without_percentages(text):
    return re.sub(r"[\d.]+%", "N%", text).splitlines()


def about_model(path):
    with safe_open(path, "pt") as file:
        return without_version(json.loads(file.metadata()["tsm"]))


def without_version(stored):
    """A format's version may rise."""
    assert stored.pop("version") >= 1
    return stored


def settings_of(folder):
    return without_version(yaml.safe_load(Path(folder, "config.yaml").read_text()))


def results_of(folder):
    """All of a finished run but its settings and its timings."""
    folder = Path(folder)
    metrics = without_version(read_json(folder / "metrics.json"))
    for epoch in metrics["epochs"]:
        del epoch["clips_per_second"], epoch["data_wait"]
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if not name.startswith("backbone")]  # noqa: SIM118
        weights = {name: file.get_tensor(name) for name in names}
    return {
        "files": {path.name.partition(".out.")[0]: True for path in folder.iterdir()},
        "metrics": metrics,
        "model": about_model(folder / "model.safetensors"),
        "weights": weights,
        "predictions": read_csv(folder / "predictions.csv"),
        "classes": read_csv(folder / "classes.csv"),
    }


def with_gradients(function, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, numbers(*out.shape, seed=9))]


def frames_of(path):
    with tsm.data.open_video(path) as video:
        return video.read(range(len(video)))


def batch_of(dataset, **statistics):
    samples = [dataset[index] for index in range(len(dataset))]
    return tsm.data.BatchTransform("cpu", **statistics)(tsm.data.collate(samples))


def functions():
    ops, frames, rows = tsm.ops, numbers(6, 8, 2, 2), numbers(5, 2)
    cases = {
        "temporal_shift": (lambda x: ops.temporal_shift(x, 3), frames),
        "future_first": (lambda x: ops.temporal_shift(x, 3, 0.25, "future_first"), frames),
        "causal": (lambda x: ops.temporal_shift(x=x, num_segments=2, direction="causal"), frames),
        "conv_shift": (lambda x, y: ops.conv_shift(x=x, y=y), numbers(2, 5), numbers(2, 3, seed=1)),
        "context_projection": (lambda x: ops.context_projection(x, None, 3), numbers(2, 3, 2)),
        "padded": (
            lambda x, w: ops.context_projection(x, [0, 2, 5], 3, -2, w),
            rows,
            numbers(2, 2),
        ),
        "im2col": (lambda x: ops.im2col(x, 2), numbers(1, 2, 3, 3)),
        "strided": (lambda x: ops.im2col(x, (2, 3), 2, (1, 0, 2, 1), (2, 1)), numbers(1, 2, 5, 6)),
        "col2im": (lambda x: ops.col2im(x, (3, 3)), numbers(1, 2, 2, 2, 2, 2)),
        "fill_diagonal": (lambda x: ops.fill_diagonal(x, 7.0), numbers(3, 3)),
        "off the diagonal": (lambda x, y: ops.fill_diagonal(x, y, 1, 2, 3), frames, numbers(1)),
    }
    for name, case in cases.items():
        yield name, with_gradients(*case)
    image = ops.col2im(numbers(1, 3, 3, 2, 2, 2), 5, 2, 1, 2, memory_format=torch.channels_last)
    yield "channels_last", [image, image.stride()]


def layers():
    x = numbers(4, 8, 3, 3)
    yield "same", [getattr(tsm, name) is getattr(tsm.ops, name) for name in LAYERS]
    yield "TemporalShift", [tsm.TemporalShift(2)(x=x), tsm.TemporalShift(4, 0.25, "causal")(x)]
    yield "ConvShift", tsm.ConvShift()(x=numbers(2, 5), y=numbers(2, 3))
    yield "FillDiagonal", [tsm.FillDiagonal()(x=x, y=2), tsm.FillDiagonal(-1, 2, 3)(x, numbers(2))]
    yield "ContextProjection", tsm.ContextProjection(2, 3)(x=numbers(3, 2), offsets=[0, 2, 3])
    learning = filled(tsm.ContextProjection(2, 3, 0, True))
    yield "padding", [learning(numbers(1, 3, 2)), learning.padding_weight]
    yield "Im2ColConv2d", tsm.Im2ColConv2d(8, 2, 3)(input=x).shape
    conv = filled(tsm.Im2ColConv2d(8, 4, 2, 2, 1, 2, 2, False, "reflect", "cpu", torch.float64))
    yield "convolution", [isinstance(conv, nn.Conv2d), conv(x.double())]

    def blocks():
        return nn.Sequential(*(torchvision.models.resnet.BasicBlock(8, 8) for _ in range(2)))

    yield "add_shift", filled(tsm.add_shift(blocks(), 2)).eval()(x)
    network = tsm.add_shift(blocks(), 4, 0.25, "future_first", blocks=["1"])
    yield "some blocks", [filled(network).eval()(x), list(network.state_dict())]


def networks():
    def results(model, channels=3):
        clips = numbers(2, model.num_segments, channels, 32, 32)
        shapes = sorted((name, *weight.shape) for name, weight in model.state_dict().items())
        return {
            "logits": filled(model).eval()(clips),
            "checksum of the weights' names and shapes": zlib.crc32(repr(shapes).encode()),
            "architecture": model.architecture,
            "statistics": [model.mean, model.std],
        }

    yield "mobilenetv2", results(tsm.TSM(3, "mobilenetv2_035", 2, shift_blocks="alternate"))
    yield "mobilenetv3", results(tsm.TSM(3, "mobilenetv3_small_050", 2, shift="causal"))
    yield "flow", results(tsm.TSM(3, "test_resnet", shift="none", in_channels=4), channels=4)
    for affinity in "embedded_gaussian", "gaussian", "dot_product":
        model = tsm.TSM(
            num_classes=3,
            backbone="test_resnet",
            num_segments=4,
            shift="future_first",
            shift_ratio=0.25,
            shift_blocks=["layer1", "layer3.0"],
            non_local=["layer2.0"],
            non_local_affinity=affinity,
            temporal_pool=True,
            leaky_relu=True,
            dropout=0.5,
            heads=["attention", "context", "adaptive"],
            stem="im2col",
            fused=False,
        )
        yield affinity, results(model)

    model = tsm.TSM(3, "test_resnet", 2, "backbone.safetensors")
    yield "pretrained", [model.backbone.eval()(numbers(2, 3, 32, 32)), model.fused]
    yield "by keyword", tsm.TSM(2, "test_resnet", 2)(clips=numbers(1, 2, 3, 32, 32)).shape
    groups = tsm.parameter_groups(model) + training.parameter_groups(model, weight_decay=0.2)
    yield "groups", [(len(group["params"]), group["weight_decay"]) for group in groups]
    model.freeze_backbone().train()
    learning = [name for name, weight in model.named_parameters() if weight.requires_grad]
    yield "frozen", [learning, model.backbone.training, model.classifier.training]

    clips = numbers(1, 4, 3, 32, 32)
    yield "transfer", tsm.transfer(CLIP, ["still", "left"]).eval()(clips)
    changed = tsm.transfer(path=CAUSAL, classes=["a", "b"], num_segments=2, heads=["context"])
    yield "changed", [changed.architecture, changed.backbone.eval()(clips[0])]


def videos():
    with tsm.data.open_video(VIDEO) as video:
        yield "file", [len(video), video.duration, video.times, video.read([0, 5, 5, 2])]
        yield "indices", [video.read(indices=x) for x in ([], np.array([1]), torch.tensor([3]))]
        yield "pickled", pickle.loads(pickle.dumps(video)).read(range(2))
    folder = tsm.data.open_video(path=Path("frames"), decoder="pyav")
    yield "folder", [len(folder), folder.duration, folder.times, folder.read([3, 0])]
    folder.close()


def datasets():
    def listed(dataset):
        paths = [Path(path).resolve().relative_to(Path.cwd()) for path in dataset.paths]
        return [len(dataset), dataset.classes, paths, dataset.labels]

    small = {"num_segments": 2, "size": 24}
    cases = {
        "class folders": tsm.data.VideoDataset("videos", **small),
        "table": tsm.data.VideoDataset("table.csv", "val", sampling="dense", **small),
        "list": tsm.data.VideoDataset("list.txt", root="videos", decoder="pyav", **small),
        "official": tsm.data.VideoDataset("ucf", split="test", root="videos", fold=2, **small),
        "classes": tsm.data.VideoDataset(
            data=Path("videos"), classes=["still", "up", "right", "left"], **small
        ),
        "multi_scale": tsm.data.VideoDataset("videos", augment=True, multi_scale=True, **small),
        "augmented": tsm.data.VideoDataset(
            "videos",
            augment=True,
            num_segments=3,
            size=24,
            crop_scale=(0.5, 0.9),
            mirror=True,
            swap_directions=True,
            jitter=0.3,
            seed=4,
        ),
    }
    for name, dataset in cases.items():
        yield name, [listed(dataset), batch_of(dataset)]
    cases["augmented"].set_epoch(epoch=1)
    yield "next epoch", batch_of(cases["augmented"])
    flow = tsm.data.VideoDataset("flow", in_channels=4, augment=True, mirror=True, **small)
    yield "flow", batch_of(flow, mean=[0.5] * 4, std=[0.226] * 4)
    yield "defaults", batch_of(tsm.data.VideoDataset("list.txt", root="videos"))[0].shape


def own_loop():
    dataset = tsm.data.VideoDataset("videos", augment=True, num_segments=2, size=24)
    sampler = DistributedSampler(dataset, num_replicas=2, rank=1, shuffle=False)
    loader = DataLoader(dataset, batch_size=3, sampler=sampler, collate_fn=tsm.data.collate)
    transform = tsm.data.BatchTransform(device="cpu", mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))
    model = filled(OwnModel())
    optimizer = torch.optim.AdamW(tsm.parameter_groups(model=model), lr=0.02)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        for batch in loader:
            clips, labels = transform(batch)
            loss = nn.functional.cross_entropy(model(clips), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield f"epoch {epoch}", loss.item()
    yield "labels", tsm.data.BatchTransform("cpu")(batch=tsm.data.collate(samples=[dataset[-1]]))[1]


def recognizers():
    recognizer = tsm.load(CLIP, device="cpu")
    yield "about", [recognizer.classes, recognizer.clip_seconds, recognizer.model.architecture]
    yield "model", [type(recognizer.model) is tsm.TSM, recognizer.model(numbers(1, 4, 3, 32, 32))]
    pixels = frames_of(VIDEO)
    for name, video in {"file": VIDEO, "folder": Path("frames"), "tensor": pixels}.items():
        yield name, recognizer.predict(video)
    yield "array", recognizer.predict(video=pixels.numpy()[:3], top_k=2)
    yield "timeline", [tuple(segment) for segment in recognizer.timeline("long.mov")]
    yield "features", recognizer.features("long.mov")
    for per in "frame", "video":
        yield f"features per {per}", recognizer.features(video="long.mov", per=per)
    recognizer.clip_seconds = 2.5
    segments = recognizer.timeline(video=Path("long.mov"), threshold=0.6)
    yield "slower", [(s.start, s.end, s.label, s.confidence) for s in segments]
    with torch.no_grad():
        recognizer.model.classifier.bias[2] += 1
    yield "changed weights", recognizer.predict(VIDEO)
    yield "causal", inference.load(path=Path(CAUSAL), device="cpu").predict(VIDEO)
    dense = tsm.load("dense.safetensors", "cpu")
    yield "dense", [dense.predict("long.mov"), dense.predict(VIDEO), dense.timeline("long.mov")]
    yield "pooled features", [dense.features("long.mov", per=per) for per in ("frame", "video")]
    flow = tsm.load("flow.safetensors", "cpu")
    yield "flow", [flow.predict("flow/left/a"), flow.features("flow/left/a", per="video")]
    own = tsm.load("runs/own", torch.device("cpu"), model=OwnModel(), precision="fp32")
    yield "own module", [own.predict(VIDEO), own.timeline("long.mov")]
    yield "own stream", own.stream().push(pixels[0])


def streams():
    pixels = frames_of("long.mov")[16:32]
    for path in CLIP, CAUSAL:
        recognizer = tsm.load(path, "cpu")
        stream = recognizer.stream()
        yield f"{path}: new", [stream.mode, stream.interval, stream.logits]
        other = recognizer.stream(top_k=1, threshold=0.6, smoothing=2)
        answers = [
            (stream.push(frame, number / 8), other.push(frame=frame.numpy(), time=None))
            for number, frame in enumerate(pixels)
        ]
        yield f"{path}: side by side", [answers, stream.logits, other.logits]
        stream.reset()
        yield f"{path}: reset", [stream.push(pixels[0], 0.0), stream.logits]


def mistakes():
    def kinds(call):
        with pytest.raises(tsm.TSMError) as caught:
            call()
        # It may become more kinds of error, but must stay these.
        return {
            kind.__name__: True
            for kind in (ValueError, TypeError, VideoError)
            if isinstance(caught.value, kind)
        }

    yield "value", kinds(lambda: tsm.ops.temporal_shift(numbers(3, 8, 1, 1), 2))
    yield "type", kinds(lambda: tsm.ops.conv_shift([1.0], numbers(1)))
    yield "video", kinds(lambda: tsm.data.open_video("broken/left/text.mp4"))
    yield "prediction", kinds(lambda: tsm.load(CLIP, "cpu").predict("missing.mp4"))
    yield "model file", kinds(lambda: tsm.load("missing.safetensors"))
    yield "setting", kinds(lambda: tsm.train("videos", config={"train": {"epochs": 0}}))
    run("tsm predict runs/clip long.mov --no_such_flag", status=2)
    run("tsm evaluate runs/clip broken --device cpu --data.workers 0", status=1)
    run("tsm demo --out videos", status=1)
    run("tsm export runs/clip refused.onnx --streaming", status=1)


def pickles():
    for path in sorted(Path("pickles").glob("*_model.pt")):
        model = torch.load(path, weights_only=False)
        clips = numbers(2, model.num_segments, 3, 32, 32)
        about = [type(model) is tsm.TSM, model.architecture, model.mean, model.std, model.fused]
        yield path.name, [about, copy.deepcopy(model).eval()(clips), list(model.state_dict())[-9:]]
        model.eval()(clips).square().sum().backward()
        yield f"{path.name}: gradient", model.classifier.weight.grad
        yield f"{path.name}: training", [model.train()(clips).shape, model.backbone.training]
    x = numbers(4, 8, 3, 3)
    inputs = {
        "TemporalShift": [x],
        "ConvShift": [numbers(2, 5), numbers(2, 3)],
        "ContextProjection": [numbers(1, 4, 2)],
        "FillDiagonal": [x, 5.0],
        "Im2ColConv2d": [x],
        "add_shift": [x],
    }
    for name, layer in torch.load("pickles/layers.pt", weights_only=False).items():
        yield name, layer(*inputs[name])
    model = torch.load("pickles/frozen_model.pt", weights_only=False)
    settings = {"data": {"size": 32, "workers": 0, "val_fraction": 0}, "train": {"epochs": 1}}
    folder = tsm.train("videos", config=settings | {"device": "cpu"}, model=model)
    yield "trained", [folder, tsm.load(folder, "cpu").predict(VIDEO)]


def training_in_python():
    model = filled(OwnModel())
    folder = training.train("videos", "runs/new_own", config=OWN_SETTINGS, model=model)
    yield "run", [folder, results_of(folder), model.state_dict()]
    yield "split", without_version(read_json(folder / "split.json"))
    yield "settings", {k: v for k, v in settings_of(folder).items() if k != "model"}


def training_commands():
    printed = run(
        "tsm train videos --out runs/tuned --config runs/clip/config.yaml --device cpu "
        "--model.start_from causal.safetensors --model.freeze backbone "
        "--data.size 32 --data.sampling uniform --data.crop_scale [0.6,0.9] --data.mirror true "
        "--data.swap_directions true --data.jitter 0.2 --data.val_fraction 0.5 "
        r"--data.group 's(\d)_' --data.max_unreadable 0 --data.decoder pyav --data.workers 0 "
        "--train.epochs 2 --train.batch_size 2 --train.accumulate 2 --train.balance true "
        "--train.optimizer sgd --train.lr 0.004 --train.reference_batch 8 --train.warmup 0.5 "
        "--train.lr_drops [1] --train.clip_norm 2 --train.weight_decay 0.1 --train.ema 0.5 "
        "--train.label_smoothing 0.05 --train.checkpoint_seconds 0 --train.precision fp32 "
        "--train.seed 3 --eval.crops 10 --eval.clips 2 --eval.average probabilities"
    )
    yield "fine-tuned", [printed, settings_of("runs/tuned"), results_of("runs/tuned")]
    yield "split", without_version(read_json("runs/tuned/split.json"))

    # Its numbers hang on torch's random draws, which differ between versions and processors.
    run(
        "tsm train ucf --out runs/varied --config demo --data.root videos --data.fold 2 "
        "--model.backbone test_resnet --model.pretrained backbone.safetensors "
        "--model.freeze batch_norm --model.num_segments 4 --model.shift future_first "
        "--model.shift_ratio 0.25 --model.shift_blocks alternate --model.non_local true "
        "--model.non_local_affinity dot_product --model.temporal_pool true "
        "--model.leaky_relu true --model.in_channels 3 --model.dropout 0.1 --model.stem im2col "
        "--model.heads [context,attention] --model.fused false --data.multi_scale true "
        "--data.sampling dense --data.rand_augment 5 --train.mixup 0.2 --train.cutmix 1 "
        "--train.epochs 1 --device cpu"
    )
    yield "varied", [settings_of("runs/varied"), about_model("runs/varied/model.safetensors")]
    yield "tested", read_json("runs/varied/metrics.json")["test"]["videos"]


def resuming():
    yield "printed", run(STOPPED_COMMAND)
    yield "command", [settings_of("runs/stopped"), results_of("runs/stopped")]
    model, folder = OwnModel(), Path("runs/own_stopped")
    tsm.train(data="videos", out=folder, config=OWN_SETTINGS, model=model, resume=True)
    yield "own module", results_of(folder)


def evaluating():
    scores = run(
        "tsm evaluate runs/clip videos --split val --json --out results --device cpu "
        "--data.workers 0"
    )
    tables = [read_csv("results/predictions.csv"), read_csv("results/classes.csv")]
    yield "held out", [json.loads(scores), tables, Path("results/report.html").exists()]
    scores = run(
        "tsm evaluate causal.safetensors ucf --data.root videos --data.fold 2 --eval.crops 10 "
        "--eval.clips 2 --eval.average probabilities --json --out views --config recipe.yaml "
        "--ensemble '[{model: runs/clip, weight: 1.5, data: ucf, root: videos}]' --device cpu "
        "--precision fp32 --model.fused false --data.decoder pyav --data.workers 1"
    )
    yield "views", [json.loads(scores), read_csv("views/predictions.csv")]
    scores = run(
        "tsm evaluate runs/clip broken --skip_unreadable --json --device cpu --data.workers 0"
    )
    yield "skipping", json.loads(scores)
    run(
        "tsm evaluate dense.safetensors unlabelled --split test --out dense --device cpu "
        "--data.workers 0"
    )
    yield "without labels", read_csv("dense/predictions.csv")
    # Only a model that sees the whole short side got its own size in three crops.
    run(
        "tsm evaluate causal.safetensors unlabelled --split test --eval.crops 3 --out crops "
        "--device cpu --data.workers 0"
    )
    yield "three crops", read_csv("crops/predictions.csv")


def predicting():
    printed = run(
        "tsm predict runs/clip long.mov missing.mp4 frames --json --top_k 2 --device cpu "
        "--precision fp32 --model.fused false",
        status=1,
    )
    yield "json", [line for line in json_lines(printed) if line["video"] != "missing.mp4"]
    yield "text", without_percentages(run("tsm predict causal.safetensors long.mov --device cpu"))

    yield "window", json_lines(run("tsm stream runs/clip videos/left/s0_a.mov --device cpu"))
    printed = run(
        "tsm stream causal.safetensors long.mov --top_k 1 --threshold 0.6 --smoothing 2 "
        "--clip_seconds 2 --device cpu --precision fp32 --model.fused false"
    )
    yield "causal", json_lines(printed)

    run("tsm features runs/clip long.mov videos/left/s0_a.mov --out clips.npz --device cpu")
    yield "features", without_version(dict(np.load("clips.npz")))
    run(
        "tsm features causal.safetensors missing.mp4 long.mov --out frames.npz --per frame "
        "--clip_seconds 3 --device cpu --precision fp32 --model.fused false",
        status=1,
    )
    yield "features per frame", without_version(dict(np.load("frames.npz")))


def timelines():
    yield "text", without_percentages(run("tsm timeline runs/clip long.mov --device cpu"))
    printed = run(
        "tsm timeline causal.safetensors long.mov --json --threshold 0.5 --clip_seconds 2 "
        "--device cpu --precision fp32 --model.fused false "
        "--out day.json day.csv day.srt day.vtt --out day.png day.svg day.pdf day.mp4"
    )
    yield "json", [without_version(json.loads(printed)), without_version(read_json("day.json"))]
    yield "csv", read_csv("day.csv")
    for name in "day.srt", "day.vtt":
        yield name, without_percentages(Path(name).read_text())
    for name in "day.png", "day.svg", "day.pdf":
        yield name, Path(name).read_bytes()[:4].hex()
    yield "day.mp4", len(frames_of("day.mp4"))


def inspecting():
    printed = run(
        "tsm inspect ucf --data.root videos --data.fold 2 --data.workers 0 --json "
        "--config recipe.yaml --sheet sheet.png"
    )
    yield "official", [json.loads(printed), Path("sheet.png").exists()]
    yield "table", json.loads(run("tsm inspect table.csv --json --data.workers 0"))
    report = json.loads(run("tsm inspect broken --json --data.workers 0"))
    yield "broken", report | {"errors": len(report["errors"])}


def prepared_data():
    def about_frames(path):
        content = Path(path).read_bytes()
        header = json.loads(content[-16 - int.from_bytes(content[-16:-8], "little") : -16])
        del header["source"]
        return without_version(header)

    dataset = tsm.data.VideoDataset("prepared", "val", num_segments=2, size=24)
    yield "stored", [dataset.classes, dataset.labels, batch_of(dataset)]
    with tsm.data.open_video("prepared/long.mov.frames") as video:
        yield "frames", [len(video), video.duration, video.times, video.read([0, 30, 71]) / 255]
    yield "timeline", tsm.load(CLIP, "cpu").timeline("prepared/long.mov.frames")
    shutil.copytree("prepared", "updated")
    yield "again", run("tsm prepare table.csv updated --data.workers 0")
    yield "index", without_version(read_json("updated/prepared.json"))
    yield "defaults", about_frames("updated/long.mov.frames")
    run(
        "tsm prepare ucf smaller --data.root videos --data.fold 2 --data.workers 0 "
        "--short_side 16 --quality 95 --fps 4"
    )
    yield "options", without_version(read_json("smaller/prepared.json"))
    path = "smaller/left/s0_a.mov.frames"
    yield "smaller", [about_frames(path), frames_of(path) / 255]


def lossy_paths():
    """Their last digits are up to FFmpeg, torchvision and the processor."""
    yield "mpeg4", frames_of("lossy.mp4") / 255
    augmented = tsm.data.VideoDataset("videos", augment=True, rand_augment=9, size=24)
    yield "rand_augment", batch_of(augmented)
    yield "shrunk early", batch_of(tsm.data.VideoDataset("videos", size=8))
    for precision in "fp16", "bf16":
        yield precision, tsm.load(CAUSAL, "cpu", precision=precision).predict(VIDEO, 1)


def decord():
    pytest.importorskip("decord")
    with tsm.data.open_video("lossy.mp4", decoder="decord") as video:
        yield "frames", [len(video), video.read([7, 0]) / 255]


def importing():
    with torch.device("meta"):
        network = torchvision.models.resnet18(num_classes=7)
    weights = {}
    for name, weight in filled(network.to_empty(device="cpu")).state_dict().items():
        name = re.sub(r"(layer\d\.\d\.conv1)", r"\1.net", f"module.base_model.{name}")
        weights[name.replace("base_model.fc", "new_fc")] = weight if weight.dim() else weight * 0
    torch.save({"state_dict": weights}, "paper.pth")
    Path("names.txt").write_text("\n".join("abcdefg"))
    run(
        "tsm import paper.pth imported.safetensors --classes names.txt --num_segments 2 "
        "--shift_div 4 --sampling dense --clip_seconds 1.5"
    )
    yield "model", about_model("imported.safetensors")
    yield (
        "prediction",
        json.loads(run("tsm predict imported.safetensors frames --json --device cpu")),
    )


def exported(command, path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run(command)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    about = without_version(json.loads(session.get_modelmeta().custom_metadata_map["tsm"]))
    inputs = {x.name: numbers(1, *x.shape[1:]).numpy() for x in session.get_inputs()}
    names = [output.name for output in session.get_outputs()]
    return [about, list(inputs), dict(zip(names, session.run(None, inputs), strict=True))]


def exporting():
    yield "clip", exported("tsm export runs/clip clip.onnx", "clip.onnx")
    yield "step", exported("tsm export causal.safetensors step.onnx --streaming", "step.onnx")


def demo():
    yield "printed", [line.split(":")[0] for line in run("tsm demo --out shown").splitlines()]
    yield "model", about_model("shown/run/model.safetensors")


def entry_points():
    def script(start):
        def entry(arguments):
            with mock.patch.object(sys, "argv", ["tsm", *arguments]):
                start(run_name="__main__")

        return entry

    module = script(lambda **options: runpy.run_module("tsm", **options))
    yield "python -m tsm", "predict" in run("tsm --help", entry=module)
    offered = set(re.findall(r"\w+", run("tsm train --help")))
    yield "recipes", {recipe: recipe in offered for recipe in RECIPES}
    for name in "train", "evaluate":
        path = str(Path(__file__).parents[3] / "scripts" / f"{name}.py")
        entry = script(lambda path=path, **options: runpy.run_path(path, **options))
        yield name, "--data.root" in run("script --help", entry=entry)
    yield "doctor", torch.__version__ in run("tsm doctor", status=mock.ANY)


# How far a number may be from its record, or what share of it if the record is above 1.
EXACT, CLOSE, LOSSY = 1e-5, 5e-4, 2e-2
SCENARIOS = {
    functions: EXACT,
    layers: EXACT,
    networks: CLOSE,
    videos: EXACT,
    datasets: CLOSE,
    own_loop: CLOSE,
    recognizers: CLOSE,
    streams: CLOSE,
    mistakes: EXACT,
    pickles: CLOSE,
    training_in_python: CLOSE,
    training_commands: CLOSE,
    resuming: CLOSE,
    evaluating: CLOSE,
    predicting: CLOSE,
    timelines: CLOSE,
    inspecting: EXACT,
    prepared_data: LOSSY,
    lossy_paths: LOSSY,
    decord: LOSSY,
    importing: CLOSE,
    exporting: CLOSE,
    demo: EXACT,
    entry_points: EXACT,
}
SLOW = {exporting, demo}
