"""The training loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from torch import nn

from tsm.config import Config, TrainConfig
from tsm.data.batch import Batch, BatchTransform
from tsm.data.dataset import VideoDataset
from tsm.data.loader import Loader, training_loader
from tsm.data.skipping import Skipped
from tsm.data.video import PREPARED_SUFFIX
from tsm.data.workers import explaining_deaths
from tsm.errors import TSMError
from tsm.inference.engine import Engine
from tsm.training.distributed import everyone, processes, rank, share_buffers
from tsm.training.metrics import Scores, describe_scores
from tsm.training.progress import ProgressBar, say
from tsm.training.record import Record
from tsm.training.run_folder import CHECKPOINT_FILE
from tsm.training.scoring import Scorer
from tsm.training.step import TrainingStep
from tsm.training.stopping import Stopped, deferred_signals
from tsm.training.waiting import WaitMeter

PREPARE = "Run `tsm prepare DATA OUT` once, and train on OUT."
FEED_FASTER = "Give it more CPUs and --data.workers, a local disk, or a smaller --short_side."
# Checking that the loss is finite waits for the GPU, so not every step does.
CHECK_STEPS = 100


class Loop:
    """Saves the epoch with the best mean class accuracy, or without validation the last one."""

    def __init__(
        self,
        model: nn.Module,
        dataset: VideoDataset,
        validation: Scorer | None,
        transform: BatchTransform,
        skipped: Skipped,
        config: Config,
        record: Record,
    ) -> None:
        self._validation, self._transform = validation, transform
        self._skipped, self._record = skipped, record
        self._settings = settings = fitted_settings(config.train, len(dataset), processes())
        own_clips = settings.batch_size * settings.accumulate
        self._steps = len(dataset) // (own_clips * processes())
        self._clips = self._steps * own_clips
        device, all_steps = transform.device, settings.epochs * self._steps
        self._step = TrainingStep(model, settings, device, all_steps, len(dataset.classes))
        say(f"{own_clips * processes()} clips a step; peak learning rate {settings.lr:g}")
        if (record.out / CHECKPOINT_FILE).exists():
            record.resume(self._step)
            say(f"Resuming after {record.epoch - 1} epoch(s) and {record.steps} step(s).")
        self._epochs = range(record.epoch, settings.epochs + 1)
        self._loader = training_loader(
            *(dataset, settings.batch_size, config.data.workers, device, skipped),
            epochs=self._epochs,
            seed=settings.seed,
            balance=settings.balance,
            accumulate=settings.accumulate,
            rank=rank(),
            processes=processes(),
            steps_done=record.steps,
        )
        is_prepared = dataset.paths[0].suffix == PREPARED_SUFFIX
        self._wait = WaitMeter(device, FEED_FASTER if is_prepared else PREPARE)

    def run(self) -> None:
        with deferred_signals() as check_stop, explaining_deaths():
            steps = _in_lockstep(self._loader, self._settings.accumulate, check_stop)
            try:
                for epoch in self._epochs:
                    self._run_epoch(epoch, steps, check_stop)
                everyone(check_stop)
            except Stopped as stop:
                self._record.mean_loss(self._step)
                self._record.save_checkpoint(self._step)
                say(f"Saved a checkpoint. To go on, add: --resume --out {self._record.out}")
                raise stop.as_exit() from None

    def _run_epoch(
        self, epoch: int, steps: Iterator[list[Batch]], check_stop: Callable[[], None]
    ) -> None:
        record, settings, wait = self._record, self._settings, self._wait
        title = f"epoch {epoch}/{settings.epochs}"
        with ProgressBar(title, self._clips, record.clips) as bar:
            self._train_on(wait.watch(islice(steps, self._steps - record.steps)), bar)
        if not record.clips:
            raise TSMError(
                "none of an epoch's videos could be read; `tsm inspect` lists the causes"
            )
        loss, speed = record.mean_loss(self._step), bar.clips_per_second * processes()
        val = self._validate(check_stop)
        self._skipped.merge(everyone(lambda: self._skipped))
        record.metrics["skipped"] = len(self._skipped)
        results = {"loss": loss, "lr": self._step.lr, "clips_per_second": speed}
        is_due = epoch == settings.epochs or record.checkpoint_age >= settings.checkpoint_seconds
        record.end_epoch(self._step, {**results, "data_wait": wait.share, "val": val}, is_due)
        line = f"{title}: loss {loss:.3f}, {speed:.1f} clips/s, {wait.share:.0%} waiting for data"
        say(line if val is None else f"{line}; val {describe_scores(val)}")

    def _train_on(self, steps: Iterable[list[Batch]], bar: ProgressBar) -> None:
        record = self._record
        for batches in steps:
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


def _in_lockstep(
    loader: Loader, accumulate: int, check_stop: Callable[[], None]
) -> Iterator[list[Batch]]:
    """The batches of each step. If one process could read none, all leave the step out."""
    source = iter(loader)
    batches: list[Batch] = []

    def fetch() -> bool:
        check_stop()
        batches[:] = filter(None, islice(source, accumulate))
        return bool(batches)

    while True:
        yield batches if all(everyone(fetch)) else []
