"""A trained model together with its class names and preprocessing."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

import numpy as np
import torch
from torch import Tensor, nn

from tsm.checkpoints.model_file import ModelInfo, load_model
from tsm.checkpoints.own_model import describe, unwrapped
from tsm.config import (
    LABEL_STUDIO_RATE,
    Decoder,
    Precision,
    require,
    require_choice,
    require_within,
)
from tsm.data.catalog.unlabelled import Span, videos_in
from tsm.device import choose_device, place
from tsm.errors import ArgumentError, TSMError, VideoError
from tsm.files import new_file
from tsm.inference.engine import Engine
from tsm.inference.events import Detector
from tsm.inference.features import Per, save_features, window_features
from tsm.inference.ranking import Ranking, check_threshold, check_top_k, ranking
from tsm.inference.series import slot_probabilities
from tsm.inference.stream import Stream
from tsm.inference.timeline import Timeline, find_segments
from tsm.inference.timeline_outputs import Outputs
from tsm.inference.videos import Video, is_span, run_on_video, run_on_videos
from tsm.inference.windows import Windows
from tsm.models.network import TSM
from tsm.onnx_extra import is_onnx, require_packages
from tsm.progress import ProgressBar, say

if TYPE_CHECKING:
    from tsm.inference.watch.watch import Watch

ASSUMED_CLIP_SECONDS = 3.0

File = str | PathLike[str]


class Recognizer:
    """Labels videos. `model` is the plain float32 module; `classes` names its outputs.

    `clip_seconds` is the time that a clip spans in streams and long videos, and `background` the
    class that is never an event. `decoder` reads long videos. All three may be changed.
    """

    def __init__(
        self, model: nn.Module | Engine, info: ModelInfo, precision: Precision, shared: bool = True
    ) -> None:
        require(
            precision in get_args(Precision), "precision", precision, "auto, fp16, bf16 or fp32"
        )
        self._model: Any = model
        self._shared, self._stored = shared, info
        self._steps, self._task = info.preprocessing, info.task
        self.classes, self.clip_seconds = info.classes, info.clip_seconds
        self.background = info.background
        self.decoder: Decoder = "pyav"
        self._last_engine = model if isinstance(model, Engine) else Engine(model, precision)

    @property
    def model(self) -> nn.Module:
        self._shared = True
        return as_module(self._model, "recognizer.model")

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._model, self._shared = model, True

    def predict(self, video: Video, top_k: int = 5) -> Ranking:
        """The likeliest (class name, probability) pairs, best first.

        `video` is a file, a folder of frames, uint8 RGB frames [N, H, W, 3], or a part of a file
        as (file, start, end) in seconds.
        """
        check_top_k(top_k)
        engine = self._engine()
        return self._rank(run_on_video(video, self._steps, engine, engine.device), top_k)

    def predict_many(
        self,
        videos: File | Iterable[Video],
        top_k: int = 5,
        *,
        root: File | None = None,
        workers: int | None = None,
        progress: bool = False,
    ) -> Iterator[tuple[Video, Ranking | TSMError]]:
        """Each video in turn, with what `predict` gives for it or the error that it raises.

        A folder of videos or a table stands for all that it holds, and `root` is where a table's
        videos lie. `workers` processes decode; by default their number follows the CPUs.
        `progress` draws a bar if stderr is a terminal.
        """
        check_top_k(top_k)
        require((workers or 0) >= 0, "workers", workers, "at least 0")
        entries: Any = [videos] if isinstance(videos, str | PathLike) or is_span(videos) else videos
        found = [pair for entry in entries for pair in _videos_or_fault(entry, root)]
        engine, sound = self._engine(), [video for video, fault in found if not fault]
        outputs = run_on_videos(sound, self._steps, engine, engine.device, workers)
        with ProgressBar("predicting", len(found), shown=progress) as bar:
            for video, fault in found:
                logits = fault or next(outputs)
                yield video, logits if isinstance(logits, TSMError) else self._rank(logits, top_k)
                bar.advance(1)

    def stream(
        self, *, top_k: int = 5, threshold: float = 0.0, smoothing: int | None = None
    ) -> Stream:
        """A new stream, to `push` frames into. Make another after changing the model.

        Args:
            threshold: While no class has this probability, the answer is "no action".
            smoothing: The steps whose logits are averaged; by default the answer spans one clip.
        """
        self._steps.require_rgb()
        self._seconds()
        return Stream(self._engine(), self._info(), top_k, threshold, smoothing)

    def watch(
        self,
        sources: File | int | Iterable[File | int] = (),
        *,
        cameras: File | Mapping[str, Any] | None = None,
        webhook: str | None = None,
        clips: File | None = None,
        clips_gb: float = 10.0,
        pre_roll: float = 5.0,
        threshold: float = 0.0,
        ca_file: File | None = None,
        insecure: bool = False,
    ) -> "Watch":
        """Starts to watch files, cameras and URLs. Iterate for their events, and then close it.

        Args:
            cameras: A YAML file of named cameras, or its content.
            webhook: A URL to which each line is posted.
            clips: A folder for each event's video, from `pre_roll` seconds before it. The oldest
                make way once they take `clips_gb` gigabytes.
            threshold: Above 0, events start here, and not at the model's own thresholds.
        """
        from tsm.inference.watch.cameras import read_cameras  # PyAV is slow to import
        from tsm.inference.watch.watch import Watch

        check_threshold(threshold)
        self._steps.require_rgb()
        self._seconds()
        info = self._info()
        found, named_webhook = read_cameras(sources, cameras, info, threshold, ca_file, insecure)
        webhook = named_webhook if webhook is None else webhook
        return Watch(self._engine(), info, found, webhook, clips, clips_gb, pre_roll)

    def scores(self, video: File) -> tuple[np.ndarray, np.ndarray]:
        """Times [N] in seconds along a video file, and the probabilities [N, classes] at each.

        Where the file is damaged, they are NaN.
        """
        windows, series = self._series(video)
        return windows.middles, np.stack(list(series))

    def timeline(
        self, video: File, *, threshold: float = 0.0, out: File | Sequence[File] = ()
    ) -> Timeline:
        """(start, end, label, confidence) of each action in a video file of any length.

        Times are in seconds. A `threshold` above 0 takes the place of the model's own. `out` names
        new files to write it to: .json, .csv, .srt, .vtt, .png, .svg, .pdf, .eaf or .mp4.
        """
        check_threshold(threshold)
        with Outputs([str(video)], False, self._writable(out)) as outputs:
            return self._timeline(video, threshold, outputs)

    def timelines(
        self,
        videos: File | Sequence[File],
        *,
        threshold: float = 0.0,
        out: File | Sequence[File] = (),
        scores: File | None = None,
        label_studio: File | None = None,
        frame_rate: float = LABEL_STUDIO_RATE,
    ) -> dict[str, Timeline | TSMError]:
        """For each of the videos and of those in folders, its `timeline` or why it has none.

        Args:
            out: With `{name}` in its name, a file for each video. Or one .csv or .json for all.
            scores: A new .csv file, for the probabilities over time.
            label_studio: A new .json file, of tasks for a project that counts at `frame_rate`.
        """
        check_threshold(threshold)
        require_within("frame_rate", frame_rate, 0.001, 10_000)
        given = list(map(str, _listed(videos)))
        found = (
            v for entry in given for v in (videos_in(entry) if Path(entry).is_dir() else [entry])
        )
        names = list(dict.fromkeys(v.video if isinstance(v, Span) else v for v in found))
        results: dict[str, Timeline | TSMError] = {}
        is_many = len(given) > 1 or names != given
        outputs = Outputs(names, is_many, self._writable(out), scores, label_studio, frame_rate)
        with outputs, ProgressBar("timelines", len(names), shown=is_many) as bar:
            for video in names:
                try:
                    results[video] = self._timeline(video, threshold, outputs)
                except VideoError as error:
                    results[video] = error
                bar.advance(1)
        return results

    def features(self, video: File, *, per: Per = "clip") -> dict[str, np.ndarray]:
        """`features` [N, D] and, unless there is one `per` video, their `start` and `end` times."""
        require(per in get_args(Per), "per", per, "video, clip or frame")
        engine = self._engine()
        if per != "video":
            return window_features(self._windows(video, engine), engine, per)
        vectors = run_on_video(video, self._steps, engine.features, engine.device)
        return {"features": vectors.mean((0, 1))[None].numpy()}

    def save_features(
        self, videos: Sequence[File], out: File, *, per: Per = "clip"
    ) -> dict[str, np.ndarray]:
        """Writes and returns the features of many videos. A bad one is named and left out."""
        return save_features(videos, new_file(out, ".npz"), lambda v: self.features(v, per=per))

    def _engine(self) -> Engine:
        if self._shared:  # the check takes longer than a clip, and only others can change the model
            self._last_engine = self._last_engine.current(self._model)
        return self._last_engine

    def _info(self) -> ModelInfo:
        changed: dict[str, Any] = {"clip_seconds": self.clip_seconds, "background": self.background}
        return replace(self._stored, classes=list(self.classes), **changed)

    def _rank(self, views: Tensor, top_k: int) -> Ranking:
        logits = self._task.average(views, self._steps.average)
        return ranking(self._task.probabilities(logits), self.classes, top_k)

    def _timeline(self, video: File, threshold: float, outputs: Outputs) -> Timeline:
        windows, rows = self._series(video)
        rows = outputs.noting(str(video), windows, rows, self.classes)
        detector = Detector.of(self._info(), "recorded", threshold)
        segments = find_segments(windows.edges, rows, detector, self.classes)
        timeline = Timeline(segments, windows.gaps)
        outputs.add(str(video), timeline, windows, self._model, self.classes)
        return timeline

    def _writable(self, out: File | Sequence[File]) -> Sequence[File]:
        if any(Path(name).suffix.lower() == ".mp4" for name in _listed(out)):
            as_module(self._model, "the heat map of an .mp4")
        return _listed(out)

    def _series(self, video: File) -> tuple[Windows, Iterator[np.ndarray]]:
        windows = self._windows(video, engine := self._engine())
        return windows, slot_probabilities(windows, engine, self._task)

    def _windows(self, video: File, engine: Engine) -> Windows:
        self._steps.require_rgb()
        return Windows(video, self._steps, self._seconds(), engine.device, decoder=self.decoder)

    def _seconds(self) -> float:
        if self.clip_seconds is None:
            self.clip_seconds = ASSUMED_CLIP_SECONDS
            say(
                "The model does not say how long its training clips were; "
                f"assuming clip_seconds {ASSUMED_CLIP_SECONDS:g}."
            )
        require(0 < self.clip_seconds < math.inf, "clip_seconds", self.clip_seconds, "positive")
        return self.clip_seconds


def _videos_or_fault(entry: Video, root: File | None) -> list[tuple[Any, TSMError | None]]:
    try:
        return [(video, None) for video in videos_in(entry, root)]
    except TSMError as error:
        return [(entry, error)]


def _listed(files: File | Sequence[File]) -> Sequence[File]:
    return [files] if isinstance(files, str | PathLike) else files


def as_module(model: nn.Module | Engine, job: str) -> nn.Module:
    if isinstance(model, Engine):
        raise TSMError(f"{job} needs the model file that this ONNX file was exported from")
    return model


Model = File | Recognizer | nn.Module


def load(
    path: File,
    device: str | torch.device | None = None,
    *,
    model: nn.Module | None = None,
    precision: Precision = "auto",
) -> Recognizer:
    """Opens a model file or a run folder, on `device` or the best one present.

    For a file trained with a module of your own, pass a like `model` to receive the weights.
    `precision` is fp16, bf16 or fp32; auto is fp16 on CUDA and fp32 elsewhere.

    A file from `tsm.export` runs in ONNX Runtime, on the CPU unless `device` says otherwise.
    """
    if is_onnx(path):
        require(model is None, "model", type(model).__name__, "None for an ONNX file")
        require(precision in ("auto", "fp32"), "precision", precision, "auto for an ONNX file")
        require_packages("an ONNX file", "onnx", "onnxruntime")
        from tsm.inference.onnx_engine import open_engine
        from tsm.inference.onnx_file import OnnxFile

        return Recognizer(*open_engine(OnnxFile(Path(path)), device), precision, shared=False)
    device = choose_device(device)
    shared = model is not None
    model, info = load_model(Path(path), model, device=device)
    place(model, device)
    return Recognizer(model.eval(), info, precision, shared)


def as_recognizer(
    model: Model,
    device: str | torch.device,
    precision: Precision,
    description: dict[str, Any],
    fused: bool = True,
) -> Recognizer:
    """A file is loaded on `device`. A module stays where it is, and needs a `description`."""
    require_choice("precision", precision, Precision)
    if not isinstance(model, str | PathLike | Recognizer):
        model = unwrapped(model)
        if "classes" not in description:
            raise ArgumentError("a module needs classes, the names of its outputs")
        return Recognizer(model, describe(model, **description), precision)
    if description:
        raise ArgumentError(f"{min(description)} is only for a module; this model has its own")
    if isinstance(model, Recognizer):
        return model
    recognizer = load(model, device, precision=precision)
    if not (fused or is_onnx(model)):
        cast(TSM, recognizer.model).fused = False
    return recognizer
