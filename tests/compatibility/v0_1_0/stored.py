"""Writes what a user of tsm 0.1.0 would have on disk. Only that release ever runs this."""

import shutil
import signal
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import av
import numpy as np
import torch
import torchvision
import yaml
from PIL import Image
from safetensors.torch import save_file

import tsm
from tests.compatibility.v0_1_0 import program
from tests.compatibility.v0_1_0.program import filled, numbers, run
from tests.toys import write_video

CLASSES = ["left", "right", "still"]
RECIPE = {
    "model": {
        "backbone": "test_resnet",
        "pretrained": "backbone.safetensors",
        "freeze": "backbone",
        "num_segments": 4,
    },
    "data": {"size": 32, "workers": 0},
    "train": {"epochs": 3, "batch_size": 3, "lr": 0.01, "label_smoothing": 0.3},
    "device": "cpu",
}


def write():
    write_data()
    write_runs()
    write_pickles()
    run("tsm prepare table.csv prepared --data.workers 0")
    for path in Path("runs").glob("*/events.out.*"):  # their names hold the computer's
        path.rename(path.with_name("events.out.tfevents.0"))


def scene(label, take, frames=12):
    """A square that moves as the label says, over a slope of colours."""
    rows, columns = np.mgrid[:36, :48]
    ground = np.stack([3 * rows + 9 * take, 2 * columns, 120 - rows - columns], axis=-1)
    pictures = np.repeat(ground[None], frames, axis=0).astype(np.uint8)
    pictures[..., CLASSES.index(label)] += 70
    path = np.linspace(2, 34, frames).astype(int)
    lefts = {"left": path[::-1], "right": path, "still": [14 + 2 * take] * frames}[label]
    for picture, left in zip(pictures, lefts, strict=True):
        picture[6 + 3 * take : 18 + 3 * take, left : left + 12] = 250 - 10 * take
    return pictures


def write_lossless(path, pictures):
    """So that every FFmpeg decodes the same pixels."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("png", rate=8)
        stream.height, stream.width, stream.pix_fmt = *pictures.shape[1:3], "rgb24"
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())


def write_images(pattern, pictures):
    Path(pattern).parent.mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(pictures, 1):
        Image.fromarray(picture).save(pattern.format(number))


def write_lines(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def write_data():
    for label in CLASSES:
        for take in range(4):
            write_lossless(f"videos/{label}/s{take}_a.mov", scene(label, take))
        write_lossless(f"broken/{label}/a.mov", scene(label, 4))
        for axis, channel in ("x", 0), ("y", 1):
            write_images(f"flow/{label}/a/flow_{axis}_{{}}.png", scene(label, 0, 5)[..., channel])
    write_lines("broken/left/text.mp4", "not a video")
    write_lossless("long.mov", np.concatenate([scene(label, 1, 24) for label in CLASSES]))
    write_video(Path("lossy.mp4"), scene("right", 2).repeat(2, axis=1).repeat(2, axis=2))
    write_images("frames/img_{}.png", scene("right", 2, 6))
    write_lines(
        "table.csv",
        "path,label,split,start,end",
        *(f"videos/{label}/s0_a.mov,{label},train,," for label in CLASSES),
        "long.mov,left,val,0.5,2.5",
        "long.mov,right,val,0:03,0:08.5",
    )
    write_lines("list.txt", "left/s1_a.mov 0", "still/s2_a.mov 1")
    write_lines("unlabelled/train.txt", "../videos/left/s1_a.mov 0", "../videos/still/s2_a.mov 1")
    write_lines("unlabelled/classes.txt", *CLASSES)
    write_lines("unlabelled/test.txt", "../long.mov -1", "../frames -1")
    write_lines("ucf/classInd.txt", *(f"{n} {label}" for n, label in enumerate(CLASSES, 1)))
    for fold in 1, 2:
        rows = (f"{label}/s0_a.mov {n}" for n, label in enumerate(CLASSES, 1))
        write_lines(f"ucf/trainlist0{fold}.txt", *rows)
        write_lines(f"ucf/testlist0{fold}.txt", *(f"{label}/s{fold}_a.mov" for label in CLASSES))


def network(**arguments):
    return filled(tsm.TSM(3, "test_resnet", 4, **arguments))


@contextmanager
def stopping_at(step, kind):
    """Sends this process the SIGTERM of a scheduler, in the given step of training."""
    steps = count(1)

    def hook(module, _):
        if isinstance(module, kind) and torch.is_grad_enabled() and next(steps) == step:
            signal.raise_signal(signal.SIGTERM)

    with torch.nn.modules.module.register_module_forward_pre_hook(hook), suppress(SystemExit):
        yield


def recipe(**changes):
    return RECIPE | {name: RECIPE.get(name, {}) | section for name, section in changes.items()}


def write_model(path, videos, model, **changes):
    config = recipe(train={"epochs": 40, "lr": 0.04}, **changes)
    folder = tsm.train(videos, config=config, model=model)
    (folder / "model.safetensors").rename(path)
    shutil.rmtree(folder)


def write_runs():
    """Little but the classifier learns, so that the other weights still compress."""
    save_file(network().backbone.state_dict(), "backbone.safetensors")
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    model = network(heads=["context", "adaptive", "attention"])
    model.heads.requires_grad_(False)
    tsm.train("videos", program.CLIP, config=recipe(train={"epochs": 20}), model=model)
    # With the whole short side as its crop, three crops have the model's own size.
    write_model(program.CAUSAL, "videos", network(shift="causal"), data={"crop_scale": [1, 1]})
    pooled = network(temporal_pool=True, non_local=True)
    dense = {"data": {"sampling": "dense"}, "eval": {"average": "probabilities"}}
    write_model("dense.safetensors", "videos", pooled, **dense)
    write_model("flow.safetensors", "flow", network(in_channels=4))

    own = program.OWN_SETTINGS
    tsm.train("videos", "runs/own", config=own, model=filled(program.OwnModel()))
    with stopping_at(5, program.OwnModel):
        tsm.train("videos", "runs/own_stopped", config=own, model=filled(program.OwnModel()))
    with stopping_at(5, tsm.TSM):
        run(program.STOPPED_COMMAND, status=143)
    for name in "stopped", "own_stopped":
        assert len(program.read_json(f"runs/{name}/metrics.json")["epochs"]) == 1


def write_pickles():
    Path("pickles").mkdir()
    every_part = network(
        heads=["context", "adaptive", "attention"],
        non_local=True,
        temporal_pool=True,
        leaky_relu=True,
        stem="im2col",
        dropout=0.1,
    )
    torch.save(every_part, "pickles/new_model.pt")
    every_part(numbers(2, 4, 3, 32, 32)).sum().backward()
    torch.save(every_part, "pickles/used_model.pt")
    torch.save(network().freeze_backbone(), "pickles/frozen_model.pt")
    recognizer = tsm.load(program.CAUSAL, "cpu")
    recognizer.predict(program.VIDEO)
    recognizer.stream().push(program.frames_of(program.VIDEO)[0])
    torch.save(recognizer.model, "pickles/streamed_model.pt")
    layers = {
        "TemporalShift": tsm.TemporalShift(2, 0.25, "future_first"),
        "ConvShift": tsm.ConvShift(),
        "ContextProjection": tsm.ContextProjection(2, 3, trainable_padding=True),
        "FillDiagonal": tsm.FillDiagonal(1, 2, 3),
        "Im2ColConv2d": tsm.Im2ColConv2d(8, 2, 3, padding="same"),
        "add_shift": tsm.add_shift(torchvision.models.resnet.BasicBlock(8, 8), 2),
    }
    torch.save({name: filled(layer).eval() for name, layer in layers.items()}, "pickles/layers.pt")
