"""How fast clips reach the model, beside a decord loader with CPU transforms."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, cycle, islice
from pathlib import Path

import av
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as transforms

import tsm
from benchmarks.findings import Findings
from benchmarks.timing import gpu_microseconds
from tsm.cli import main as run_command
from tsm.config import ConfigSource, DataConfig, TrainConfig, load_config
from tsm.data import BatchTransform, VideoDataset, collate
from tsm.data.augmentation import random_view
from tsm.data.batch import IMAGENET_MEAN, IMAGENET_STD
from tsm.data.catalog.listing import Catalog
from tsm.data.catalog.manifest import write_manifest
from tsm.data.catalog.sources import read_catalog
from tsm.data.dataset import recipe_dataset
from tsm.data.sampling import sample_segments
from tsm.data.skipping import Skipped
from tsm.ops._transform_clips import reference, transform_clips
from tsm.training.batches import training_batches
from tsm.training.network import build_network
from tsm.training.step import TrainingStep

SHARE_OF_RESIDENT, RECIPE_SHARE_OF_RESIDENT = 0.9, 0.85
TIMES_DECORD_PREPARED = 15
TIMES_DECORD_UNPREPARED = 1.25

FRAMES, SIZE, BATCH, JITTER = 8, 224, 32, 0.3
# Small batches let a loader that is bound by decoding reach its pace within seconds.
PIECE = 2

Batches = Iterator[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Setup:
    clips: list[Path]
    scratch: Path
    device: torch.device
    workers: int

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def copies(self, total: int) -> Catalog:
        for n, clip in enumerate(islice(cycle(self.clips), total)):
            (folder := self.scratch / f"videos/{n % 2}").mkdir(parents=True, exist_ok=True)
            shutil.copyfile(clip, folder / f"{n}.mp4")
        return read_catalog(self.scratch / "videos")

    def prepare(self, videos: Catalog) -> Catalog:
        assert run_command(["prepare", str(videos.root), str(self.scratch / "prepared")]) == 0
        return read_catalog(self.scratch / "prepared")

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def repeated(catalog: Catalog, rows: int) -> Catalog:
    return replace(catalog, splits={"train": list(islice(cycle(catalog.select(None)), rows))})


def augmented(catalog: Catalog) -> VideoDataset:
    return VideoDataset(catalog, augment=True, size=SIZE, mirror=True, jitter=JITTER)


def our_batches(setup: Setup, dataset: VideoDataset, batch_size: int) -> Batches:
    skipped = Skipped(1, 0, "the benchmark needs every clip")
    settings = TrainConfig(epochs=1, batch_size=batch_size)
    batches = training_batches(dataset, settings, setup.workers, setup.device, skipped)
    return map(BatchTransform(setup.device), filter(None, batches))


class DecordClips(Dataset[tuple[Tensor, int]]):
    """The peer in its best form: one decoder thread a worker, a resize in uint8, and no jitter."""

    def __init__(self, catalog: Catalog, size: int) -> None:
        self.ours, self.size = augmented(catalog), size

    def __len__(self) -> int:
        return len(self.ours)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        import decord  # in the worker, as it can upset CUDA's start

        rng = np.random.default_rng(index)
        reader = decord.VideoReader(str(self.ours.paths[index]), num_threads=1)
        pixels = reader.get_batch(sample_segments(len(reader), FRAMES, rng)).asnumpy()
        view = random_view(pixels.shape[1], pixels.shape[2], DataConfig.crop_scale, True, rng)
        frames = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        frames = transforms.resized_crop(frames, *view[:4], [self.size] * 2, antialias=True)
        frames = (frames.flip(-1) if view.mirror else frames).float()
        mean, std = ([255 * value for value in each] for each in (IMAGENET_MEAN, IMAGENET_STD))
        return transforms.normalize(frames, mean, std, inplace=True), self.ours.labels[index]


def decord_batches(setup: Setup, catalog: Catalog, size: int = SIZE) -> Batches:
    options = {"shuffle": True, "num_workers": setup.workers, "pin_memory": setup.on_gpu}
    for batch in DataLoader(DecordClips(catalog, size), PIECE, **options):  # type: ignore[arg-type]
        clips, labels = (part.to(setup.device, non_blocking=True) for part in batch)
        yield clips, labels


def pace(batches: Iterable[tuple[Tensor, Tensor]], warm_up: int) -> float:
    """Clips a second, after the first `warm_up` batches."""
    clips, start, end = 0, 0.0, 0.0
    for number, (_, labels) in enumerate(batches, 1):
        end = time.perf_counter()
        if number <= warm_up:
            start = end
        else:
            clips += len(labels)
    return clips / (end - start)


def kernel(setup: Setup) -> Findings:
    dataset = augmented(repeated(setup.copies(2), 2))
    batch = collate([dataset[0], dataset[1]] * (BATCH // 2 if setup.on_gpu else 1))
    assert not isinstance(batch, tsm.TSMError)
    transform = BatchTransform(setup.device, mean=[0] * 3, std=[1 / 255] * 3)
    statistics = torch.tensor([[0.0] * 3, [1.0] * 3])
    expected = reference(batch.buffer, batch.boxes, FRAMES, SIZE, statistics)
    error = (transform(batch)[0].cpu() - expected).abs().max().item()
    yield f"at most {error:.3f} grey levels from the CPU path", error <= 1
    if setup.on_gpu:
        arguments = batch.buffer.cuda(), batch.boxes, FRAMES, SIZE, statistics.cuda()
        ours = gpu_microseconds(lambda: transform_clips(*arguments))
        plain = gpu_microseconds(lambda: reference(*arguments), repeats=5)
        yield f"{BATCH} clips take {ours:.0f} µs; in PyTorch {plain:.0f} µs", ours < plain


class Race:
    """`tsm train` on prepared data, and then the same step on a batch that stays on the device.

    The warm-up is longer than the loader's queue, which fills while the kernels compile.
    """

    def __init__(self, setup: Setup, recipe: ConfigSource) -> None:
        flags = {
            "model.pretrained": False,
            "data.val_fraction": 0,
            "data.workers": setup.workers,
            "train.epochs": 1,
            "train.lr": 1e-4,
            "device": str(setup.device),
        }
        self._setup, self._steps, self._warm_up = setup, 320, 80
        if not setup.on_gpu:
            flags |= {"model.backbone": "resnet18", "data.size": 32, "train.batch_size": 2 * PIECE}
            self._steps, self._warm_up = 6, 2
        self.config = config = load_config(recipe, flags)
        batch_size = config.train.batch_size
        self.videos = setup.copies(2 * batch_size if setup.on_gpu else 2)
        self.prepared = repeated(setup.prepare(self.videos), self._steps * batch_size)
        write_manifest(self.prepared.root, self.prepared, complete=True)
        self._model = build_network(config.model, self.prepared.classes)
        self.pace, self._waited = self._train()
        self.step = TrainingStep(self._model.train(), config.train, setup.device, steps=10**6)

    def _train(self) -> tuple[float, float]:
        calls, marks, setup = count(1), [], self._setup

        def mark_time(module: torch.nn.Module, _: object) -> None:
            if module.training and next(calls) in (self._warm_up, self._steps):
                marks.append(setup.now())

        with self._model.register_forward_pre_hook(mark_time):
            out = setup.scratch / "run"
            tsm.train(self.prepared.root, out, config=self.config, model=self._model)
        clips = (self._steps - self._warm_up) * self.config.train.batch_size
        (epoch,) = json.loads((out / "metrics.json").read_bytes())["epochs"]
        return clips / (marks[1] - marks[0]), epoch["data_wait"]

    def _batches(self, total: int) -> Batches:
        batch_size = self.config.train.batch_size
        rows = repeated(self.prepared, total * batch_size)
        dataset = recipe_dataset(rows, "train", self.config, augment=True)
        return our_batches(self._setup, dataset, batch_size)

    def findings(self, target: float) -> Findings:
        setup, batch_size = self._setup, self.config.train.batch_size
        yield f"tsm train: {self.pace:.1f} clips/s, {self._waited:.1%} waiting for data", None
        resident = next(self._batches(1))
        for _ in range(4):
            self.step(*resident)
        start = setup.now()
        for _ in range(self._warm_up):
            self.step(*resident)
        best = self._warm_up * batch_size / (setup.now() - start)
        share = self.pace / best
        met = share >= target if setup.on_gpu else None
        yield f"on a resident batch: {best:.1f} clips/s; tsm train reaches {share:.1%} of it", met
        # For a while the loader's queue would hide that it is too slow.
        alone = pace(self._batches(8 * setup.workers), warm_up=2 * setup.workers)
        met = alone >= target * best if setup.on_gpu else None
        yield f"the loader without a model: {alone:.0f} clips/s", met


def recipe(setup: Setup) -> Findings:
    return Race(setup, "kinetics400_resnet50_8").findings(RECIPE_SHARE_OF_RESIDENT)


def train(setup: Setup) -> Findings:
    settings = {"model.backbone": "resnet50", "train.batch_size": BATCH}
    race = Race(setup, settings | {"data.mirror": True, "data.jitter": JITTER})
    yield from race.findings(SHARE_OF_RESIDENT)
    batch_size, size = race.config.train.batch_size, race.config.data.size

    def decord_steps() -> Batches:
        pieces = decord_batches(setup, repeated(race.videos, 12 * batch_size), size)
        while group := list(islice(pieces, batch_size // PIECE)):
            clips, labels = map(torch.cat, zip(*group, strict=True))
            frames = clips.flatten(0, 1).contiguous(memory_format=torch.channels_last)
            race.step(frames.view_as(clips), labels)
            yield clips, labels

    ours, peer = race.pace, pace(decord_steps(), warm_up=2)
    met = ours >= TIMES_DECORD_PREPARED * peer if setup.on_gpu else None
    yield f"fed by decord: {peer:.1f} clips/s; tsm train is {ours / peer:.1f} times as fast", met


def loader(setup: Setup, fewest_clips: int = 100) -> Findings:
    rounds = max(fewest_clips // 10, fewest_clips // (setup.workers * PIECE))
    rows = repeated(setup.copies(2 * len(setup.clips)), rounds * setup.workers * PIECE)
    paces, costs = [], []
    for batches in our_batches(setup, augmented(rows), PIECE), decord_batches(setup, rows):
        before = _workers_cpu_seconds()
        paces.append(pace(batches, warm_up=setup.workers))
        costs.append(1000 * (_workers_cpu_seconds() - before) / len(rows.select(None)))
    ours, peer = paces
    yield (
        f"{ours:.1f} clips/s, decord {peer:.1f}: {ours / peer:.2f} times as fast",
        ours >= TIMES_DECORD_UNPREPARED * peer,
    )
    yield f"{costs[0]:.0f} ms of a worker's CPU a clip, decord {costs[1]:.0f}", None


def _workers_cpu_seconds() -> float:
    """Of the workers that have ended."""
    return os.times().children_user + os.times().children_system


def phone(setup: Setup) -> Findings:
    """Five seconds as a phone stores them: 1080p HEVC, turned by a flag, a key frame a second."""
    path = setup.scratch / "phone.mp4"
    with av.open(setup.clips[0]) as source, av.open(path, "w") as target:
        options = {"preset": "ultrafast", "x265-params": "log-level=none:keyint=30:bitrate=8000"}
        stream = target.add_stream("libx265", 30, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.width, stream.codec_context.height = 1920, 1080
        stream.set_display_rotation(-90)
        for frame in islice(source.decode(video=0), 150):
            scaled = frame.reformat(1920, 1080).to_ndarray()
            target.mux(stream.encode(av.VideoFrame.from_ndarray(scaled, "yuv420p")))
        target.mux(stream.encode())
    for line, _ in loader(replace(setup, clips=[path]), fewest_clips=30):
        yield line, None
