"""Finds the runs that a user names, and reads one metric from each."""

import difflib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from backstory.data.types import Array, Columns
from backstory.errors import InputError
from backstory.tools.monitor import merge, read_monitor
from backstory.tools.tables import read_lines, skipped_note
from backstory.training.run_folder import METRICS, SETTINGS

_EPISODE_METRICS = {"return": "r", "length": "l"}
_REPORT_AXES = {"steps": "env_steps", "seconds": "seconds", "episodes": "episodes"}


@dataclass(frozen=True)
class Run:
    """One metric of one run: `y` at ascending `x`, a point an episode or a point a report."""

    path: Path
    settings: dict[str, Any] | None
    x: Array
    y: Array
    per_episode: bool


def read_runs(paths: Sequence[str | Path], metric: str, x: str, notes: list[str]) -> list[Run]:
    """The runs that have values of `metric`. What was skipped is added to `notes`."""
    if x not in _REPORT_AXES:
        raise InputError(f"x = {x!r} should be one of {', '.join(_REPORT_AXES)}")
    found = {run.resolve(): run for path in paths for run in _find(Path(path).expanduser())}
    if not found:
        raise InputError("name at least one run folder or Monitor file")
    runs: list[Run] = []
    known: dict[str, None] = dict.fromkeys(_EPISODE_METRICS)
    for path in found.values():
        reports = _read_reports(path / METRICS, notes)
        per_episode = metric in _EPISODE_METRICS or metric not in reports
        if per_episode:
            columns = _read_episodes(path, reports, notes)
            at, values = columns.get(x), columns.get(metric)
            known |= dict.fromkeys([*reports, *columns])
        else:
            at, values = reports.get(_REPORT_AXES[x]), reports[metric]
            known[metric] = None
        if at is not None and values is not None and (keep := np.isfinite(at + values)).any():
            order = np.argsort(at[keep], kind="stable")
            settings = _read_settings(path / SETTINGS, notes)
            runs.append(Run(path, settings, at[keep][order], values[keep][order], per_episode))
        else:
            lack = "finished episodes" if metric in _EPISODE_METRICS else f"values of {metric}"
            notes.append(f"{path}: no {lack}")
    if metric not in known:
        nearest = "".join(
            f" (did you mean {m}?)" for m in difflib.get_close_matches(metric, known, 1)
        )
        raise InputError(f"no run has the metric {metric!r}{nearest}; they have {', '.join(known)}")
    if not runs:
        raise InputError(f"nothing to plot: {'; '.join(notes)}")
    return runs


def _monitor_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.name.lower().endswith("monitor.csv"))


def _is_run(folder: Path) -> bool:
    return folder.is_dir() and ((folder / METRICS).is_file() or bool(_monitor_files(folder)))


def _find(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            path.stat()
            return [path.parent if path.name == METRICS else path]
        runs = [path] if _is_run(path) else sorted(filter(_is_run, path.iterdir()))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    if not runs:
        raise InputError(f"{path} holds no {METRICS} or *monitor.csv, nor does a folder in it")
    return runs


def _read_episodes(path: Path, reports: Columns, notes: list[str]) -> Columns:
    files = _monitor_files(path) if path.is_dir() else [path]
    if not files:
        return {}
    monitor = merge([read_monitor(file) for file in files])
    notes += monitor.notes
    columns = dict(monitor.columns)
    returns, lengths, seconds = (columns.pop(name) for name in "rlt")
    steps = lengths.cumsum()
    if "seconds" in reports and "env_steps" in reports:
        # The sum of lengths misses the episodes that are still open, which flatters a run with
        # many envs. The reports know how many steps had been taken by each time.
        timed = np.isfinite(reports["seconds"] + reports["env_steps"])
        clock, taken = (np.append(0, reports[name][timed]) for name in ("seconds", "env_steps"))
        steps = np.maximum(steps, np.interp(seconds, clock, taken))
    axes = {"steps": steps, "seconds": seconds, "episodes": np.arange(1.0, len(steps) + 1)}
    return {**columns, "return": returns, "length": lengths, **axes}


def _read_reports(path: Path, notes: list[str]) -> Columns:
    if not path.is_file():
        return {}
    reports, skipped = [], []
    for number, line in enumerate(read_lines(path), 1):
        if (report := _json_object(line)) is not None:
            reports.append(report)
        elif line.strip():
            skipped.append(number)
    notes += skipped_note(path, skipped)
    names = dict.fromkeys(name for report in reports for name in report)
    return {name: np.array([_figure(report.get(name)) for report in reports]) for name in names}


def _figure(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.nan


def _read_settings(path: Path, notes: list[str]) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    settings = _json_object("\n".join(read_lines(path)))
    if settings is None:
        notes.append(f"{path} is not a JSON object, so this run is grouped by its name")
    return settings


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
