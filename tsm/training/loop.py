"""The training loop."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor, nn

from tsm.config import Config, TrainConfig
from tsm.data.batch import BatchTransform
from tsm.data.dataset import VideoDataset
from tsm.data.skipping import Skipped
from tsm.data.workers import explaining_deaths
from tsm.distributed import everyone, processes, share_buffers
from tsm.errors import Stopped, TSMError
from tsm.evaluation.metrics import Scores, describe_scores
from tsm.evaluation.scoring import Scorer
from tsm.inference.engine import Engine
from tsm.progress import ProgressBar, say
from tsm.stopwatch import WAITING, Stopwatch, phase
from tsm.training.batches import training_batches
from tsm.training.features import TrainingFeatures
from tsm.training.record import Record
from tsm.training.run_folder import CHECKPOINT_FILE
from tsm.training.step import TrainingStep
from tsm.training.stopping import deferred_signals, explaining_batch_norm
from tsm.training.teacher import Teacher
from tsm.training.waiting import TRAINING, VALIDATION, WaitMeter
from tsm.video.video import PREPARED_SUFFIX

DECODE_ONCE = "Give --data.cache true, or run `tsm prepare DATA OUT` once and train on OUT."
FEED_FASTER = "Give it more CPUs and --data.workers, a local disk, or smaller frames."
# Checking that the loss is finite waits for the GPU, so not every step does.
CHECK_STEPS = 100

Step = tuple[list[Sized], bool]
"""Its batches, and whether a checkpoint is due before it."""


class Loop:
    """Saves the epoch with the best validation score, or the last if that cannot be told."""

    def __init__(
        self,
        model: nn.Module,
        dataset: VideoDataset,
        validation: Scorer | None,
        transform: BatchTransform,
        skipped: Skipped,
        config: Config,
        record: Record,
        stopwatch: Stopwatch,
        features: TrainingFeatures | None,
        teacher: Teacher | None,
    ) -> None:
        self._validation = validation
        self._transform: Callable[[Any], tuple[Tensor, Tensor]] = (
            features.collate if features else transform
        )
        self._skipped, self._record = skipped, record
        self._absent_classes: list[str] = []
        self._settings = settings = fitted_settings(config.train, len(dataset), processes())
        own_clips = settings.batch_size * settings.accumulate
        self._steps = len(dataset) // (own_clips * processes())
        self._clips = self._steps * own_clips
        device, all_steps = transform.device, settings.epochs * self._steps
        self._step = TrainingStep(
            model, settings, device, all_steps, len(dataset.classes), record.info.task, teacher
        )
        say(f"{own_clips * processes()} clips a step; peak learning rate {settings.lr:g}")
        if (record.out / CHECKPOINT_FILE).exists():
            record.resume(self._step)
            say(f"Resuming after {record.epoch - 1} epoch(s) and {record.steps} step(s).")
        self._epochs = range(record.epoch, settings.epochs + 1)
        position = record.epoch, record.steps
        self._batches = training_batches(
            dataset, settings, config.data.workers, device, skipped, *position, features
        )
        is_decoded = dataset.paths[0].suffix == PREPARED_SUFFIX or dataset._decoding.cache
        self._stopwatch = stopwatch
        advice = FEED_FASTER if is_decoded else DECODE_ONCE
        self._wait = WaitMeter(device, stopwatch, "" if features else advice)

    def run(self) -> None:
        with deferred_signals() as check_stop, explaining_deaths(), explaining_batch_norm():
            steps = self._in_lockstep(check_stop)
            try:
                for epoch in self._epochs:
                    self._run_epoch(epoch, steps, check_stop)
                everyone(check_stop)
            except Stopped:
                self._record.save_checkpoint(self._step)
                raise

    def _in_lockstep(self, check_stop: Callable[[], None]) -> Iterator[Step]:
        """If one process could read no batch of a step, all leave the step out."""
        batches: list[Sized] = []

        def fetch() -> tuple[bool, bool]:
            check_stop()
            batches[:] = filter(None, islice(self._batches, self._settings.accumulate))
            return bool(batches), self._checkpoint_is_due()

        while True:
            could_read, is_due = zip(*everyone(fetch), strict=True)
            yield batches if all(could_read) else [], any(is_due)

    def _checkpoint_is_due(self) -> bool:
        return self._record.checkpoint_age >= self._settings.checkpoint_seconds

    def _run_epoch(self, epoch: int, steps: Iterator[Step], check_stop: Callable[[], None]) -> None:
        record, settings, wait = self._record, self._settings, self._wait
        title = f"epoch {epoch}/{settings.epochs}"
        before, clips_before = self._stopwatch.seconds(), record.clips
        with phase(TRAINING), ProgressBar(title, self._clips, record.clips) as bar:
            self._train_on(wait.watch(islice(steps, self._steps - record.steps)), bar)
            loss = record.mean_loss(self._step)
        if not record.clips:
            raise TSMError(
                "none of an epoch's videos could be read; `tsm inspect` lists the causes"
            )
        with phase(VALIDATION):
            val = self._validate(check_stop)
        wait.judge()
        # Of the whole epoch, since the loader runs ahead during validation.
        after = self._stopwatch.seconds()
        seconds = sum(after.values()) - sum(before.values())
        speed = (record.clips - clips_before) * processes() / seconds
        waiting = (after.get(WAITING, 0) - before.get(WAITING, 0)) / seconds
        self._skipped.merge(everyone(lambda: self._skipped))
        record.metrics["skipped"] = len(self._skipped)
        results = {"loss": loss, "lr": self._step.lr, "clips_per_second": speed}
        is_due = epoch in (1, settings.epochs) or any(everyone(self._checkpoint_is_due))
        # On the videos of one class, a model that never gives another answer would be the best.
        present = len(record.info.classes) - len(self._absent_classes)
        can_tell = present > 1 or record.info.multi_label
        # Where thresholds come later, what counts is how well each class is ranked.
        scores = val if val and can_tell else {}
        merit = scores.get("mean_average_precision", scores.get("mean_class_accuracy")) or 0.0
        record.end_epoch(self._step, {**results, "data_wait": waiting, "val": val}, merit, is_due)
        line = f"{title}: loss {loss:.3f}, {speed:.1f} clips/s, {waiting:.0%} waiting for data"
        say(line if val is None else f"{line}; val {describe_scores(val, self._absent_classes)}")

    def _train_on(self, steps: Iterable[Step], bar: ProgressBar) -> None:
        record = self._record
        for batches, is_due in steps:
            if is_due and record.steps:
                record.save_checkpoint(self._step)
            for part, batch in enumerate(batches, 1):
                loss = self._step(*self._transform(batch), part, len(batches))
                record.loss_sum += loss * len(batch)
                record.clips += len(batch)
                bar.advance(len(batch), record.loss_sum)
            record.steps += 1
            if record.steps % CHECK_STEPS == 0:
                record.mean_loss(self._step)

    def _validate(self, check_stop: Callable[[], None]) -> Scores | None:
        if self._validation is None:
            return None
        share_buffers(self._step.result)
        engine = Engine(self._step.result, self._settings.precision)
        # While BatchNorm's statistics lag behind, sound weights can overflow half precision.
        predictions = self._validation.predict(engine, strict=False, check_stop=check_stop)
        if overflowed := int(predictions.logits.isnan().any(1).sum()):
            say(f"The output for {overflowed} validation video(s) overflowed, and counts as wrong.")
        self._absent_classes = predictions.absent_classes
        return predictions.scores()


def fitted_settings(settings: TrainConfig, videos: int, processes: int) -> TrainConfig:
    """A step shrinks to fit a small dataset, and the rate follows its real size."""
    if videos < processes:
        raise TSMError(f"{videos} training videos are too few for {processes} processes")
    batch_size = min(settings.batch_size, videos // processes)
    accumulate = min(settings.accumulate, videos // (batch_size * processes))
    clips = batch_size * accumulate * processes
    lr = settings.lr * (clips / (settings.reference_batch or clips))
    return replace(settings, batch_size=batch_size, accumulate=accumulate, lr=lr)
