"""Takes each video of a split through a model exactly once, in all its views."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tsm.checkpoints.model_file import ModelInfo
from tsm.config import DataConfig, EvalConfig
from tsm.data.catalog.listing import Catalog
from tsm.data.clips import labelled_clips
from tsm.data.flow import played_backwards
from tsm.data.loader import Decoding
from tsm.data.plans import Views
from tsm.data.skipping import Failure, Skipped
from tsm.distributed import everyone, processes, rank
from tsm.errors import TSMError
from tsm.evaluation.predictions import Predictions
from tsm.inference.encodings import Encodings
from tsm.inference.engine import Engine, check_finite
from tsm.inference.videos import VideoPass
from tsm.progress import ProgressBar


class Scorer:
    """`batch_size` counts views. A video's views never leave the process that cut them.

    Training, which scores in every epoch, gives its own `decoding`. With `encodings`, which must
    come to hold its `plans`, the backbone is not run again.
    """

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
        decoding: Decoding | None = None,
        encodings: Encodings | None = None,
    ) -> None:
        steps = info.preprocessing.under(protocol)
        self._info, self._examples, self._skipped = info, catalog.splits[split], skipped
        self._average = protocol.average or steps.average
        self._decoding = decoding or Decoding(config.decoder)
        self._about: dict[str, Any] = {"task": info.task, "background": info.background}
        if split in catalog.labelled_splits():
            self._examples, labels = labelled_clips(catalog, split, info.classes, config)
            targets = torch.from_numpy(np.array(labels)) if info.multi_label else None
            self._about |= {"targets": targets, "are_windows": bool(catalog.extents)}
        self.plans = [
            Views(
                catalog.path_of(name), steps, start, end, clips=protocol.clips, crops=protocol.crops
            )
            for name, _, start, end in self._examples
        ]
        self._rows = range(rank(), len(self.plans), processes())
        own = [self.plans[row] for row in self._rows]
        place = self._decoding, device, config.workers, batch_size
        self._encodings = encodings
        self._pass = VideoPass(own, *place, keeps=bool(decoding)) if own and not encodings else None

    def __len__(self) -> int:
        return len(self.plans)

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
        logits_of = engine.classify if self._encodings else engine

        def network(clips: Tensor) -> Tensor:
            check_stop()
            directions = [clips, played_backwards(clips)] if backwards else [clips]
            return torch.stack([logits_of(each.to(engine.device)) for each in directions], dim=1)

        shares = everyone(lambda: self._predict_own(network))
        found = {row: logits for share in shares for row, logits in share.items()}
        if not found:
            raise TSMError(
                "none of the videos to score could be read; `tsm inspect` lists the causes"
            )
        rows = sorted(found)
        logits = torch.from_numpy(np.stack([found[row] for row in rows], axis=1))
        if strict:
            check_finite(logits)
        return Predictions(self._info.classes, self._examples, rows, *logits, **self._about)

    def frames(self, row: int) -> Tensor:
        """uint8 [T, H, W, 3]: the central view of a video; of flow, each stack's first field."""
        plan = replace(self.plans[row], clips=1, crops=1)
        return next(self._decoding(plan)).frames[:: max(plan.steps.flow_fields, 1)]

    def _predict_own(self, network: Callable[[Tensor], Tensor]) -> dict[int, np.ndarray]:
        """Each video's logits [directions, classes]."""
        found = {}
        with ProgressBar("scoring", len(self._rows)) as bar:
            for row, views in zip(self._rows, self._outputs(network), strict=True):
                if isinstance(views, Failure):
                    self._skipped.add(views)
                else:
                    views = views.where(views.isfinite().all(-1, keepdim=True), torch.nan)
                    found[row] = self._info.task.average(views, self._average).numpy()
                bar.advance(1)
        return found

    def _outputs(self, network: Callable[[Tensor], Tensor]) -> Iterator[Tensor | Failure]:
        if self._pass:
            yield from self._pass.run(network)
        elif self._encodings:
            for views in (self._encodings[self.plans[row]] for row in self._rows):
                yield views if isinstance(views, Failure) else network(views).cpu()
