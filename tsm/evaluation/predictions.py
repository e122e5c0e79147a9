"""What a model, or an ensemble, made of the videos of a split."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor

from tsm.data.catalog.listing import Example
from tsm.errors import TSMError
from tsm.evaluation.metrics import Scores
from tsm.models.tasks import ONE_CLASS, Task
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

    @property
    def is_labelled(self) -> bool:
        return self.examples[0].label is not None

    @cached_property
    def labels(self) -> Tensor:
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
        present = {self.examples[row].label for row in self.rows}
        return [name for name in self.classes if name not in present]

    def scores(self) -> Scores:
        counts = {"videos": len(self.rows), "skipped": len(self.examples) - len(self.rows)}
        return cast(Scores, {**self.task.scores(self.logits, self.labels), **counts})

    def backward_top1(self) -> float | None:
        if self.backward_logits is None:
            return None
        return replace(self, logits=self.backward_logits).scores()["top1"]

    def per_class(self) -> list[ClassScores]:
        counts = self.confusion.diag(), self.confusion.sum(1), self.confusion.sum(0)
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
