"""The live panel of a training run."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from backstory.cli.terminal import printable
from backstory.settings import Settings

_BLOCKS = " ▁▂▃▄▅▆▇█"
_CURVE_ROWS, _MOST_POINTS, _WIDEST = 4, 1024, 88
_REDRAW_SECONDS = 0.2


def sparkline(values: Sequence[float], width: int, rows: int = 1) -> list[str]:
    """Bars from the least value to the greatest, top row first, averaged to fit `width`."""
    count = min(width, len(values))
    edges = [len(values) * column // count for column in range(count + 1)] if count else []
    means = [sum(values[start:end]) / (end - start) for start, end in pairwise(edges)]
    low, high = min(values, default=0.0), max(values, default=0.0)
    eighths = [1 + round((mean - low) / ((high - low) or 1) * (8 * rows - 1)) for mean in means]
    return [
        "".join(_BLOCKS[min(max(height - 8 * row, 0), 8)] for height in eighths)
        for row in reversed(range(rows))
    ]


def number(value: float | None) -> str:
    """A figure for people to read, with few digits."""
    if value is None:
        return "-"
    if value % 1 == 0 or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


def clock(seconds: float) -> str:
    """A duration as `m:ss` or `h:mm:ss`."""
    minutes, rest = divmod(int(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )


class Dashboard:
    """Redraws only when a report comes: a thread would slow training and paint over a debugger."""

    def __init__(self, console: Console, settings: Settings) -> None:
        self._settings = settings
        self._report: Mapping[str, Any] = {}
        self._returns: list[float] = []
        self._seen, self._stride = 0, 1
        self._drawn_at = -math.inf
        # Messages are printed above the panel, unless the user has sent them elsewhere.
        shared = sys.stderr.isatty()
        self._live = Live(self, console=console, auto_refresh=False, redirect_stderr=shared)

    def __enter__(self) -> Self:
        self._live.start(refresh=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def show(self, report: Mapping[str, Any]) -> None:
        """Take in one report."""
        self._report = report
        if report.get("return_mean") is not None and math.isfinite(report["return_mean"]):
            self._remember(report["return_mean"])
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._live.refresh()
            self._drawn_at = time.monotonic()

    def _remember(self, value: float) -> None:
        """Keep evenly spaced returns of the whole run, in bounded memory."""
        if self._seen % self._stride == 0:
            self._returns.append(value)
        self._seen += 1
        if len(self._returns) > _MOST_POINTS:
            self._returns, self._stride = self._returns[::2], 2 * self._stride

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = min(options.max_width, _WIDEST)
        names = self._settings.to_dict()
        memory = "no memory" if names["memory"] == "none" else names["memory"]
        title = printable(f"{names['algo'].upper()} · {names['env']} · {memory}")
        inside = max(1, width - 6)
        body = Group(self._curve(inside), "", self._figures(inside), "", self._goals())
        yield Panel(
            body if self._report else Text("Collecting the first steps…", "dim"),
            title=Text(title, "bold not dim"),
            title_align="left",
            border_style="dim",
            width=width,
            padding=(0, 2),
        )

    def _curve(self, width: int) -> Table:
        margin = 18
        rows = sparkline(self._returns, max(1, width - margin), _CURVE_ROWS)
        axis = [""] * _CURVE_ROWS
        if self._returns:
            axis[0], axis[-1] = number(max(self._returns)), number(min(self._returns))
        labels = [
            Text(),
            Text("return", "dim"),
            Text(number(self._report.get("return_mean")), "bold"),
        ]
        table = Table.grid()
        table.add_column(width=margin // 2, no_wrap=True)
        table.add_column(width=margin // 2, no_wrap=True, justify="right", style="dim")
        table.add_column(no_wrap=True, style="cyan")
        for label, tick, row in zip([*labels, Text()], axis, rows, strict=True):
            table.add_row(label, f"{tick} │", row)
        return table

    def _figures(self, width: int) -> Table:
        report = self._report
        figures = {
            "steps": number(report.get("env_steps")),
            "steps/s": number(report.get("steps_per_second")),
            "time": clock(report.get("seconds") or 0),
            "iteration": number(report.get("iteration")),
            "episodes": number(report.get("episodes")),
            "length": number(report.get("length_mean")),
        }
        for name in report:
            if "loss" in name or (name in ("entropy", "success_rate") and report[name] is not None):
                figures[name.replace("_", " ")] = number(report[name])
        figures["gap"] = number(report.get("actor_learner_gap"))
        across = max(1, min(3, width // 24))
        table = Table.grid(expand=True)
        for column in range(across):
            if column:
                table.add_column(width=3)
            table.add_column(style="dim", no_wrap=True, ratio=1)
            table.add_column(justify="right", no_wrap=True, width=11)
        items = list(figures.items())
        for start in range(0, len(items), across):
            cells = [cell for item in items[start : start + across] for cell in ("", *item)]
            table.add_row(*cells[1:])
        return table

    def _goals(self) -> Table | Text:
        """One bar for each stop rule."""
        settings = self._settings
        rules = [
            ("stop_return", "return_mean", settings.stop_return),
            ("max_steps", "env_steps", settings.max_steps),
            ("max_iterations", "iteration", settings.max_iterations),
            ("max_seconds", "seconds", settings.max_seconds),
        ]
        table = Table.grid(expand=True, padding=(0, 2))
        table.add_column(style="dim", no_wrap=True)
        table.add_column(ratio=1)
        table.add_column(justify="right", no_wrap=True)
        for rule, figure, goal in rules:
            if goal is not None:
                now = self._report.get(figure)
                # A return may be negative, so its bar starts at the worst one so far.
                start = min(self._returns, default=0) if rule == "stop_return" else 0
                done = 0 if now is None else 1 if now >= goal else _share(now, start, goal)
                bar = ProgressBar(1, done, complete_style="cyan", finished_style="green")
                table.add_row(rule, bar, f"{number(now)} / {number(goal)}")
        return table if table.rows else Text("No stop rule is set. Ctrl-C saves and stops.", "dim")


def _share(now: float, start: float, goal: float) -> float:
    return (now - start) / (goal - start) if start < now else 0.0
