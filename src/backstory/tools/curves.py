"""From runs to curves: grouping seeds, naming groups, smoothing and resampling."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from backstory.data.types import Array
from backstory.tools.runs import Run

GRID_POINTS = 500
_SEED = re.compile(r"[-_. ]?(?<![a-z])seed[-_= ]?\d+", re.IGNORECASE)
_MONITOR_SUFFIX = re.compile(r"[-_./\\]?(monitor)?\.csv$", re.IGNORECASE)
_MOST_LABEL_KEYS = 3


@dataclass(frozen=True)
class Curve:
    """The runs of one group on a common grid: `x` is [G], and `y` is [runs, G].

    A run is NaN outside its own range. So are `mean`, `low` and `high` wherever any run is:
    a mean over fewer and fewer seeds would jump each time that one ends.
    """

    label: str
    x: Array
    y: Array

    @property
    def mean(self) -> Array:
        """[G] the mean over runs."""
        return np.asarray(self.y.mean(axis=0))

    @property
    def low(self) -> Array:
        """[G] the lowest run."""
        return np.asarray(self.y.min(axis=0))

    @property
    def high(self) -> Array:
        """[G] the highest run."""
        return np.asarray(self.y.max(axis=0))


def default_window(runs: Sequence[Run]) -> int:
    """100 episodes, as in `return_mean`, unless that would flatten a short run. Reports: 1."""
    longest = max((len(run.y) for run in runs if run.per_episode), default=0)
    return min(100, max(1, longest // 10))


def smoothed(values: Array, window: int) -> Array:
    """The mean of each value and those before it, `window` in all or as many as there are."""
    if window == 1:
        return values
    sums = np.append(0.0, values.cumsum())
    stops = np.arange(1, len(values) + 1)
    starts = np.maximum(stops - min(window, len(values)), 0)
    return np.asarray((sums[stops] - sums[starts]) / (stops - starts))


def make_curves(runs: Sequence[Run], window: int) -> list[Curve]:
    """One curve for each group of runs that differ only in their seed."""
    return [_resampled(label, members, window) for label, members in _groups(runs)]


def _resampled(label: str, runs: list[Run], window: int) -> Curve:
    grid = np.unique(np.concatenate([run.x for run in runs]))
    if len(grid) > GRID_POINTS:
        grid = np.linspace(grid[0], grid[-1], GRID_POINTS)
    rows = np.full((len(runs), len(grid)), np.nan)
    for row, run in zip(rows, runs, strict=True):
        # Points that share a grid cell are averaged: picking one would draw noise as a trend,
        # and the episodes of one round, which end together, as a stair.
        cells = np.searchsorted((grid[1:] + grid[:-1]) / 2, run.x)
        _, index, counts = np.unique(cells, return_inverse=True, return_counts=True)
        x, y = (np.bincount(index, part) / counts for part in (run.x, smoothed(run.y, window)))
        covered = slice(cells[0], cells[-1] + 1)
        row[covered] = np.interp(grid[covered], x, y)
    return Curve(label, grid, rows)


def _groups(runs: Sequence[Run]) -> list[tuple[str, list[Run]]]:
    by_key: dict[str, list[Run]] = {}
    for run in runs:
        key = json.dumps({**run.settings, "seed": 0}, sort_keys=True) if run.settings else None
        by_key.setdefault(key or _SEED.sub("", os.path.abspath(run.path)), []).append(run)
    groups = list(by_key.values())
    ours = iter(_setting_labels([settings for g in groups if (settings := g[0].settings)]))
    others = iter(_path_labels([g for g in groups if not g[0].settings]))
    return [(next(ours if group[0].settings else others), group) for group in groups]


def _setting_labels(groups: list[dict[str, Any]]) -> list[str]:
    if len(groups) == 1:
        return [
            ", ".join(_text(groups[0][k]) for k in ("algo", "memory") if k in groups[0]) or "run"
        ]

    def kinds(keys: list[str]) -> int:
        return len({tuple(_text(group.get(key)) for key in keys) for group in groups})

    keys = dict.fromkeys(key for group in groups for key in group if key != "seed")
    differing = [key for key in keys if kinds([key]) > 1]
    # A setting that some groups lack mostly follows from another, as memory_size does from memory.
    shared = [key for key in differing if all(group.get(key) is not None for group in groups)]
    chosen = list(shared) if len(shared) <= _MOST_LABEL_KEYS else []
    for key in [*shared, *differing]:
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    more = ", ..." if set(shared) - set(chosen) else ""
    return [
        ", ".join(f"{key}={_text(group[key])}" for key in chosen if key in group) + more or "run"
        for group in groups
    ]


def _text(value: Any) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
    )


def _path_labels(groups: list[list[Run]]) -> list[str]:
    """As much of the end of each path as tells the groups apart."""
    paths = []
    for group in groups:
        name = os.path.abspath(group[0].path)
        name = _SEED.sub("", name) if len(group) > 1 else name
        paths.append(Path(_MONITOR_SUFFIX.sub("", name)).parts)
    for depth in range(1, max(map(len, paths), default=0) + 1):
        labels = [str(Path(*parts[-depth:])) for parts in paths]
        if len(set(labels)) == len(labels):
            return labels
    return [str(group[0].path) for group in groups]
