"""The clips that int8 is calibrated on, and those that show what it has cost and gained."""

import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from torch import Tensor

from tsm.checkpoints.model_file import ModelInfo
from tsm.config import Config
from tsm.data.clips import labelled_clips
from tsm.data.loader import Decoding
from tsm.data.plans import Views
from tsm.data.preprocessing import Preprocessing
from tsm.data.skipping import Failure
from tsm.errors import TSMError
from tsm.evaluation.subject import Subject, open_subject
from tsm.inference.engine import Engine, check_finite
from tsm.inference.recognizer import File, Model
from tsm.inference.videos import Network, VideoPass
from tsm.progress import ProgressBar

CALIBRATION_CLIPS, SCORED_CLIPS, TIMED_RUNS = 64, 200, 5
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Comparison:
    """Each pair is of PyTorch and then of the int8 file."""

    clips: str
    metric: str
    scores: tuple[float, float]
    seconds: tuple[float, float]
    agreement: float

    def __str__(self) -> str:
        rows = zip(("PyTorch", "int8"), self.scores, self.seconds, strict=True)
        return "\n".join(
            [
                f"On {self.clips}, int8 gives PyTorch's answer for {self.agreement:.1%}:",
                *(
                    f"  {name:8} {self.metric} {score:.1%}, {1000 * seconds:.1f} ms a clip"
                    for name, score, seconds in rows
                ),
            ]
        )


class Trial:
    """It scores on validation clips, or else on training clips. It never reads a test split."""

    def __init__(self, model: Model, data: File, config: Config) -> None:
        def subject(split: str) -> Subject:
            return open_subject(
                model, data, config, CPU, "fp32", split, skip_unreadable=True, or_unsplit=True
            )

        self._training = self._scored = subject("train")
        splits = self._training.catalog.labelled_splits()
        if self._training.split not in splits:
            raise TSMError(f"--int8 needs training videos with labels, and {data} has none")
        if "val" in splits:
            self._scored = subject("val")

    def calibration_clips(self) -> list[Tensor]:
        """Read at once, since no warning about a video gets out while the quantiser runs."""
        steps, rows = self._training.info.preprocessing, slice(CALIBRATION_CLIPS)
        return [clip for clip, _ in _run(self._training, rows, steps, lambda x: x, "reading")]

    def compare(self, before: Engine, after: Engine, exported: ModelInfo) -> Comparison:
        info, rows = self._scored.info, slice(-SCORED_CLIPS, None)
        logits, scores = [], []
        for engine, steps in (before, info.preprocessing), (after, exported.preprocessing):
            outputs, labels = zip(*_run(self._scored, rows, steps, engine, "scoring"), strict=True)
            logits.append(check_finite(torch.stack(outputs)))
            scores.append(info.task.scores(logits[-1], torch.stack(labels)))
        key, metric = ("mean_average_precision", "mAP") if info.multi_label else ("top1", "top-1")
        kind = "validation" if self._scored.split == "val" else "training"
        clip = torch.randn(1, steps.num_segments, len(steps.mean), steps.size, steps.size)
        return Comparison(
            clips=f"{len(labels)} {kind} clips",
            metric=metric,
            scores=(scores[0][key], scores[1][key]),
            seconds=(_seconds(before, clip), _seconds(after, clip)),
            agreement=agreement(logits[0], logits[1], info.multi_label),
        )


def agreement(before: Tensor, after: Tensor, multi_label: bool) -> float:
    """The share of the clips with the same likeliest class, or the same classes over a half."""
    if multi_label:
        return ((before > 0) == (after > 0)).all(1).double().mean().item()
    return (before.argmax(1) == after.argmax(1)).double().mean().item()


def _run(
    subject: Subject, rows: slice, steps: Preprocessing, network: Network, title: str
) -> Iterator[tuple[Tensor, Tensor]]:
    """The output and the label of each readable clip among these `rows` of a fixed shuffle."""
    catalog, config = subject.catalog, subject.config
    examples, labels = labelled_clips(catalog, subject.split, subject.info.classes, config)
    chosen = np.random.default_rng(0).permutation(len(examples))[rows].tolist()
    plans = [
        Views(catalog.path_of(name), steps, start, end, clips=1)
        for name, _, start, end in (examples[row] for row in chosen)
    ]
    read = 0
    if plans:
        outputs = VideoPass(plans, Decoding(config.decoder), CPU, config.workers).run(network)
        with ProgressBar(title, len(plans)) as bar:
            for row, output in zip(chosen, outputs, strict=True):
                if isinstance(output, Failure):
                    subject.skipped.add(output)
                else:
                    read += 1
                    yield output[0], torch.tensor(labels[row])
                bar.advance(1)
    if not read:
        raise TSMError("none of the clips for --int8 could be read; `tsm inspect` lists the causes")


def _seconds(engine: Engine, clip: Tensor) -> float:
    return median(timeit.repeat(lambda: engine(clip), number=1, repeat=TIMED_RUNS))
