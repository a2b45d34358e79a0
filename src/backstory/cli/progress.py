"""Shows a run's reports: a live panel on a terminal, and one line each anywhere else."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TextIO

from backstory.cli.dashboard import Dashboard
from backstory.cli.terminal import PlainConsole, write_line
from backstory.settings import Settings

Report = Mapping[str, Any]
_FIRST = ("iteration", "env_steps", "episodes", "return_mean", "length_mean", "seconds")
_LAST = ("entropy", "actor_learner_gap")


def report_line(report: Report) -> str:
    """The main figures as `name=value`, under the names that metrics.jsonl gives them."""
    names = [*_FIRST, "steps_per_second", *(name for name in report if "loss" in name), *_LAST]
    return " ".join(f"{name}={_figure(report[name])}" for name in names if name in report)


def _figure(value: Any) -> str:
    if value is None:
        return "null"
    return f"{value:.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


@contextmanager
def progress(stream: TextIO, settings: Settings) -> Iterator[Callable[[Report], None]]:
    """A function that shows one report on `stream`."""
    console = PlainConsole(stream)
    if stream.isatty() and not (console.is_dumb_terminal or console.options.ascii_only):
        with Dashboard(console, settings) as dashboard:
            yield dashboard.show
    else:
        yield lambda report: write_line(stream, report_line(report))
