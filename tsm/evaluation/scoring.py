"""Takes each video of a split through a model exactly once, in all its views."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tsm.checkpoints.model_file import ModelInfo, Preprocessing
from tsm.config import MAX_CLIP_VALUES, DataConfig, EvalConfig, flow_fields, require_within
from tsm.data.batch import BatchTransform, Clip
from tsm.data.catalog.listing import Catalog
from tsm.data.dataset import VideoDataset
from tsm.data.flow import played_backwards
from tsm.data.loader import Loader
from tsm.data.sampling import DENSE_CLIPS
from tsm.data.skipping import Skipped
from tsm.data.workers import default_workers, explaining_deaths
from tsm.distributed import everyone, processes, rank
from tsm.errors import TSMError
from tsm.evaluation.predictions import Predictions
from tsm.inference.clips import average_views, clip_indices, cut_views
from tsm.inference.engine import Engine, check_finite
from tsm.progress import ProgressBar


class Scorer:
    """`batch_size` counts views. A video's views never leave the process that cut them."""

    def __init__(
        self,
        catalog: Catalog,
        split: str,
        info: ModelInfo,
        protocol: EvalConfig,
        config: DataConfig,
        device: torch.device,
        batch_size: int,
        skipped: Skipped,
    ) -> None:
        steps = info.preprocessing
        if protocol.size:
            steps = replace(steps, size=protocol.size, three_crop_size=None)
        self._steps = steps
        self._examples, self._batch_size = catalog.splits[split], batch_size
        self._average = protocol.average or steps.average
        if split not in catalog.labelled_splits():  # the dataset needs labels, but none is read
            rows = [example._replace(label=info.classes[0]) for example in self._examples]
            catalog = replace(catalog, splits={split: rows})
        self._dataset = dataset = VideoDataset(
            catalog,
            split,
            classes=info.classes,
            num_segments=steps.num_segments,
            in_channels=len(steps.mean),
            size=steps.size,
            decoder=config.decoder,
        )
        views = protocol.crops * (
            protocol.clips or (DENSE_CLIPS if steps.sampling == "dense" else 1)
        )
        name = "the bytes of a video's views (eval.clips x eval.crops x a clip at eval.size)"
        require_within(name, views * dataset._clip_bytes, most=4 * MAX_CLIP_VALUES)
        videos = max(batch_size // views, 1)
        self._own = [(index, 0) for index in range(rank(), len(dataset), processes())]
        draws = [self._own[at : at + videos] for at in range(0, len(self._own), videos)]
        workers = config.workers
        if workers is None:
            workers = default_workers(len(draws), videos * views * dataset._clip_bytes)
        read = partial(_read_views, steps=steps, protocol=protocol)
        self._loader = Loader(dataset, read, draws, workers, device, skipped, refill=False)
        self._transform = BatchTransform(device, mean=steps.mean, std=steps.std)

    def predict(
        self,
        engine: Engine,
        *,
        backwards: bool = False,
        strict: bool = True,
        check_stop: Callable[[], None] = lambda: None,
    ) -> Predictions:
        """With `backwards`, the same views are also played in reverse.

        An output that is not finite is an error if `strict`, and otherwise becomes NaN.
        """
        with explaining_deaths():
            shares = everyone(lambda: self._predict_own(engine, backwards, check_stop))
        found = {index: logits for share in shares for index, logits in share.items()}
        if not found:
            raise TSMError(
                "none of the videos to score could be read; `tsm inspect` lists the causes"
            )
        rows = sorted(found)
        logits = torch.from_numpy(np.stack([found[row] for row in rows], axis=1))
        if strict:
            check_finite(logits)
        return Predictions(self._dataset.classes, self._examples, rows, *logits)

    def frames(self, index: int) -> Tensor:
        """uint8 [T, H, W, 3]: the central view of a video; of flow, each stack's first field."""
        clip, *_ = _read_views(self._dataset, index, 0, self._steps, EvalConfig(clips=1))
        return clip.frames[:: len(clip.frames) // self._steps.num_segments]

    def _predict_own(
        self, engine: Engine, backwards: bool, check_stop: Callable[[], None]
    ) -> dict[int, np.ndarray]:
        """Each video's logits [directions, classes]."""
        outputs, owners = [], []
        with ProgressBar("scoring", len(self._own)) as bar:
            for batch in filter(None, self._loader):
                check_stop()
                for clips in self._transform(batch)[0].split(self._batch_size):
                    directions = [clips, played_backwards(clips)] if backwards else [clips]
                    outputs.append(torch.stack([engine(each) for each in directions], dim=1))
                owners += batch.boxes["label"].tolist()
                bar.advance(len(set(batch.boxes["label"])))
        if not outputs:
            return {}
        counts = Counter(owners)
        joined = torch.cat(outputs).cpu()
        joined[~joined.isfinite().all(-1)] = torch.nan
        views = joined.split(list(counts.values()))
        return {
            index: average_views(logits, self._average).numpy()
            for index, logits in zip(counts, views, strict=True)
        }


def _read_views(
    dataset: VideoDataset, index: int, _: int, steps: Preprocessing, protocol: EvalConfig
) -> list[Clip]:
    """In place of a label, each view carries its video's index."""
    frames = dataset._read(index, partial(clip_indices, steps=steps, clips=protocol.clips))
    clips = frames.split(steps.num_segments * max(flow_fields(len(steps.mean)), 1))
    return [view for clip in clips for view in cut_views(clip, steps, protocol.crops, index)]
