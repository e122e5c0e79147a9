"""What a model, or an ensemble, made of the videos of a split."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tsm.config import NO_ACTION
from tsm.data.catalog.listing import Example
from tsm.data.clips import name_of
from tsm.errors import TSMError
from tsm.evaluation.metrics import Scores
from tsm.models.tasks import ONE_CLASS, Task, mean_average_precision
from tsm.video.video import has_video_suffix


class ClassScores(NamedTuple):
    name: str
    videos: int
    precision: float | None
    """None for a class that was never predicted."""
    recall: float | None
    """None for a class without videos."""


@dataclass(frozen=True)
class Predictions:
    classes: list[str]
    examples: list[Example]
    rows: list[int]
    """The examples that could be read. The logits have a row for each."""
    logits: Tensor
    backward_logits: Tensor | None = None
    task: Task = field(default=ONE_CLASS, kw_only=True)
    targets: Tensor | None = field(default=None, kw_only=True)
    """Of multi-label data, `[examples, classes]`."""
    background: str = field(default=NO_ACTION, kw_only=True)
    are_windows: bool = field(default=False, kw_only=True)

    @property
    def is_labelled(self) -> bool:
        return self.examples[0].label is not None

    @cached_property
    def labels(self) -> Tensor:
        if self.targets is not None:
            return self.targets[self.rows]
        numbers: dict[str | None, int] = {name: n for n, name in enumerate(self.classes)}
        return torch.tensor([numbers[self.examples[row].label] for row in self.rows])

    @cached_property
    def guesses(self) -> Tensor:
        """The likeliest classes. As in the scores, a tie goes against the true one."""
        leaders = (self.logits == self.logits.amax(1, keepdim=True)).float()
        if self.is_labelled:
            leaders[torch.arange(len(self.rows)), self.labels] /= 2
        return leaders.argmax(1)

    @cached_property
    def said(self) -> Tensor:
        """For each row and class, whether it is the answer."""
        if self.task == ONE_CLASS:
            return one_hot(self.guesses, len(self.classes)).bool()
        return self.logits > 0

    @cached_property
    def truth(self) -> Tensor:
        """For each row and class 1, 0 or, where it is in doubt, NaN."""
        if self.task == ONE_CLASS:
            return one_hot(self.labels, len(self.classes)).float()
        return self.labels

    def answer(self, at: int) -> str:
        if self.task == ONE_CLASS:
            return self.classes[self.guesses[at]]
        return name_of(self.said[at].numpy(), self.classes) or self.background

    @cached_property
    def confidences(self) -> Tensor:
        return self.task.probabilities(self.logits).amax(1)

    @cached_property
    def confusion(self) -> Tensor:
        """Counts, with a row for each true class and a column for each predicted one."""
        side = len(self.classes)
        return (self.labels * side + self.guesses).bincount(minlength=side**2).view(side, side)

    @property
    def absent_classes(self) -> list[str]:
        """Those without a scored video, of which the scores say nothing."""
        is_single = self.task == ONE_CLASS
        held = self.labels.unique() if is_single else self.labels.nansum(0).nonzero().flatten()
        present = set(held.tolist())
        return [name for number, name in enumerate(self.classes) if number not in present]

    def scores(self) -> Scores:
        counts = {"videos": len(self.rows), "skipped": len(self.examples) - len(self.rows)}
        scores = {**self.task.scores(self.logits, self.labels), **counts}
        if self.are_windows and self.task == ONE_CLASS:
            events = [n for n, name in enumerate(self.classes) if name != self.background]
            ranks = self.task.probabilities(self.logits)[:, events]
            scores["mean_average_precision"] = mean_average_precision(ranks, self.truth[:, events])
        return scores | {"windows": True} if self.are_windows else scores

    def yes_or_no(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Truths and probabilities to draw curves from: of one of two classes, or of all labels."""
        truth, probabilities = self.labels.float(), self.task.probabilities(self.logits)
        if self.task == ONE_CLASS:
            if len(self.classes) != 2:
                return None
            truth, probabilities = self.truth[:, self.positive], probabilities[:, self.positive]
        known = ~truth.isnan()
        if len(truth[known].unique()) < 2:
            return None
        return truth[known].numpy(), probabilities[known].nan_to_num().numpy()

    @property
    def positive(self) -> int:
        """Of two classes, the one that is not the background, or else the second."""
        return int(self.classes[-1] != self.background)

    def final_scores(self) -> Scores:
        """With those that are too slow for every epoch."""
        if (pairs := self.yes_or_no()) is None:
            return self.scores()
        from sklearn.metrics import average_precision_score, roc_auc_score  # slow to import

        areas = {"roc_auc": roc_auc_score, "average_precision": average_precision_score}
        return self.scores() | {name: float(area(*pairs)) for name, area in areas.items()}

    def backward_top1(self) -> float | None:
        if self.backward_logits is None or self.task != ONE_CLASS:
            return None
        return replace(self, logits=self.backward_logits).scores()["top1"]

    def per_class(self) -> list[ClassScores]:
        holds, known = self.truth == 1, ~self.truth.isnan()
        counts = (self.said & holds).sum(0), holds.sum(0), (self.said & known).sum(0)
        return [
            ClassScores(name, true, hits / said if said else None, hits / true if true else None)
            for name, hits, true, said in zip(
                self.classes, *map(Tensor.tolist, counts), strict=True
            )
        ]


def combine(members: Sequence[Predictions], weights: Sequence[float]) -> Predictions:
    """The weighted mean of the probabilities, for the videos that every member could read."""
    first = members[0]
    if len(members) == 1:
        return first
    if any(member.task != first.task for member in members):
        raise TSMError("only some models of the ensemble are multi-label")
    all_keys = [_keys(member.examples) for member in members]
    keys = all_keys[0]
    for member, own in zip(members, all_keys, strict=True):
        if odd := set(member.classes) ^ set(first.classes):
            raise TSMError(f"only some models of the ensemble have the class {min(odd)!r}")
        if unmatched := set(own) ^ set(keys):
            name = min(key.name for key in unmatched)
            raise TSMError(f"the ensemble's data must list the same videos, but differ in {name}")
    places = [
        {own[row]: at for at, row in enumerate(member.rows)}
        for member, own in zip(members, all_keys, strict=True)
    ]
    rows = [row for row in first.rows if all(keys[row] in place for place in places)]
    if not rows:
        raise TSMError("no video could be read for every model of the ensemble")

    def mean(outputs: list[Tensor]) -> Tensor:
        aligned = []
        for member, logits, place in zip(members, outputs, places, strict=True):
            columns = [member.classes.index(name) for name in first.classes]
            aligned.append(logits[[place[keys[row]] for row in rows]][:, columns])
        return first.task.mix(torch.stack(aligned), weights)

    backward = [m.backward_logits for m in members if m.backward_logits is not None]
    logits = mean([member.logits for member in members])
    return replace(
        first, rows=rows, logits=logits, backward_logits=mean(backward) if backward else None
    )


def _keys(examples: Sequence[Example]) -> list[Example]:
    """A video and its folder of flow differ in the suffix. It stays if it tells videos apart."""
    names = {example.name for example in examples}
    stems = {n: posixpath.splitext(n)[0] if has_video_suffix(n) else n for n in names}
    uses = Counter(stems.values())
    return [e._replace(name=stems[e.name]) if uses[stems[e.name]] == 1 else e for e in examples]
