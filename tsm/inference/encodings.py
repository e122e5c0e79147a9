"""Takes the frames of many plans through a frozen backbone once, and holds their features."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tsm.cache_folder import cache_folder
from tsm.checkpoints.model_file import storable
from tsm.config import DataConfig, Precision
from tsm.data.feature_cache import FeatureCache
from tsm.data.loader import Decoding
from tsm.data.plans import Views
from tsm.data.skipping import Failure
from tsm.distributed import everyone, first_only, processes, rank
from tsm.inference.engine import Engine, check_finite
from tsm.inference.videos import VideoPass
from tsm.models.network import TSM
from tsm.progress import ProgressBar, say

# They come after the backbone.
LATER_ARGUMENTS = "num_classes", "dropout", "heads"


class Encodings:
    """Every process holds them all in memory, so the cache only serves later runs.

    The processes share the work, and the first alone reads and writes the cache.
    """

    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._held: dict[object, np.ndarray | Failure] = {}

    def __getitem__(self, plan: Views) -> Tensor | Failure:
        """`[views, T, D]` on the host, or why the plan could not be read."""
        held = self._held[_key(plan)]
        return held if isinstance(held, Failure) else torch.from_numpy(held)

    def fill(self, plans: Sequence[Views], model: TSM, precision: Precision) -> None:
        engine, config = Engine(model, precision), self._config
        if not config.cache:
            for _ in self._compute(self._lacking(plans), model, engine):
                pass
            return
        folder, width = cache_folder(config.cache), model.classifier.in_features
        cache = FeatureCache(
            folder, 1e9 * config.cache_gb, config.decoder, _identity(model, engine), width
        )
        with ExitStack() as ending:
            if lacking := self._read(cache, plans):
                first_only(lambda: ending.enter_context(cache.turn()))
                lacking = self._read(cache, lacking)  # another run may have been at them
            if not lacking:
                say(f"Using the features in {folder}.")
                return
            store = None if rank() else cache.storing(lacking)
            for plan, features in self._compute(lacking, model, engine):
                if store:
                    store(plan, features)

    def _lacking(self, plans: Sequence[Views]) -> list[Views]:
        distinct = {_key(plan): plan for plan in plans}
        return [plan for key, plan in distinct.items() if key not in self._held]

    def _read(self, cache: FeatureCache, plans: Sequence[Views]) -> list[Views]:
        """Returns those that the cache lacks."""
        stored = first_only(lambda: {_key(plan): cache.read(plan) for plan in self._lacking(plans)})
        self._held |= {key: features for key, features in stored.items() if features is not None}
        return self._lacking(plans)

    def _compute(
        self, plans: list[Views], model: TSM, engine: Engine
    ) -> Iterator[tuple[Views, np.ndarray]]:
        frames = sum(plan.most * plan.steps.num_segments for plan in plans)
        say(f"Taking {frames} frames through the backbone, once.")
        own = self._encode(plans[rank() :: processes()], model, engine)
        with ProgressBar("features", len(plans)) as bar:
            for at in range(0, len(plans), processes()):
                results = everyone(lambda: next(own, None))
                for plan, result in zip(plans[at : at + processes()], results, strict=False):
                    assert result is not None
                    self._held[_key(plan)] = result
                    if not isinstance(result, Failure):
                        yield plan, result
                    bar.advance(1)

    def _encode(
        self, plans: list[Views], model: TSM, engine: Engine
    ) -> Iterator[np.ndarray | Failure]:
        """Clip by clip, or the last digits would depend on which others the cache lacked."""
        decoding, workers = Decoding(self._config.decoder), self._config.workers
        for _, alike in groupby(plans, lambda plan: (plan.steps, plan.most)):
            videos = VideoPass(list(alike), decoding, engine.device, workers, batch_size=1)
            for result in videos.run(lambda clips: engine.encode(model.frames_of(clips))[None]):
                yield result if isinstance(result, Failure) else check_finite(result).numpy()


def _key(plan: Views) -> object:
    """Within one run, plans differ in nothing else."""
    steps = plan.steps
    return plan.video, plan.start, plan.end, plan.most, plan.crops, steps.size


def _identity(model: TSM, engine: Engine) -> object:
    weights = hashlib.sha256()
    for tensor in model.backbone.state_dict().values():
        weights.update(storable(tensor).flatten().view(torch.uint8).numpy().data)
    network = {k: v for k, v in model.architecture.items() if k not in LATER_ARGUMENTS}
    way = engine.device.type, str(engine.dtype), model.fused, version("torch"), version("timm")
    # The layers too, as a user may have changed an activation, a stride or the pooling.
    return weights.hexdigest(), network, repr(model.backbone), way
