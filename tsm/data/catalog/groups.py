"""Which videos `data.group_by` keeps on one side of a split."""

import posixpath
from collections import defaultdict
from dataclasses import replace

from tsm.config import DataConfig
from tsm.data.catalog.listing import SPLIT_NAMES, Catalog
from tsm.data.catalog.table import column_name
from tsm.data.catalog.text import clean_label, escaped, whole_number
from tsm.errors import ArgumentError

FOLDER = "folder"


def group_column(config: DataConfig) -> str | None:
    if config.group_by == FOLDER:
        return None
    return config.group_by or (config.columns or {}).get("group")


def add_to_group(groups: dict[str, str], name: str, text: str) -> None:
    if not (group := clean_label(text)):
        raise ArgumentError(f"the group of {name} is missing")
    if not group.isdecimal() and (number := whole_number(group)) is not None:
        group = str(number)
    if (other := groups.setdefault(name, group)) != group:
        raise ArgumentError(
            f"{name} is in the groups {other!r} and {group!r}, but a video cannot be on two sides "
            "of a split; give it one group, or group by something else"
        )


def with_groups(catalog: Catalog, config: DataConfig) -> Catalog:
    """A column's groups were read with the rows. Prepared data keeps those it was made with."""
    if config.group_by == FOLDER:
        return replace(catalog, groups=_by_folder(catalog), grouped_by=FOLDER)
    if (column := group_column(config)) is None:
        return catalog
    if catalog.prepared and column_name(catalog.grouped_by or "") != column_name(column):
        raise ArgumentError(
            f"{catalog.root} was not prepared with the column {column!r}; run `tsm prepare` into "
            "it again with this --data.group_by, which keeps the finished videos"
        )
    if odd := next((name for name in catalog.names() if name not in catalog.groups), None):
        raise ArgumentError(
            f"{odd} is not listed in a table with a column {column!r}; use --data.group_by folder, "
            "or --data.group for a part of the file's name"
        )
    return replace(catalog, grouped_by=column)


def _by_folder(catalog: Catalog) -> dict[str, str]:
    labels: dict[str, set[str]] = defaultdict(set)
    for examples in catalog.splits.values():
        for name, label, _, _ in examples:
            labels[name].add((label or "").casefold())
    # Only a label of all its videos names a folder: person 1 may well do action 1.
    shared: dict[str, set[str]] = {}
    for name, own in labels.items():
        folder = posixpath.dirname(name)
        shared[folder] = shared.get(folder, own) & own
    of_folder = {folder: _without(folder, {*SPLIT_NAMES, *own}) for folder, own in shared.items()}
    groups = {name: of_folder[posixpath.dirname(name)] for name in labels}
    bare = {name for name, group in groups.items() if not group}
    # Where an absent video would lie is not always known.
    if bare and (odd := bare if len(bare) == len(groups) else bare - catalog.missing()):
        raise ArgumentError(
            f"data.group_by folder finds no group for {min(odd)}, which lies in no folder other "
            "than its class's or its split's. Give each group a folder, as in CLASS/PERSON/VIDEO, "
            "or use --data.group for a part of the file's name"
        )
    return {name: group or name for name, group in groups.items()}


def _without(folder: str, names: set[str]) -> str:
    parts = folder.split("/")
    return "/".join(part for part in parts if escaped(clean_label(part)).casefold() not in names)
