"""Turns the runs' results into the committed summary, tables and curves."""

import json
import re
from pathlib import Path
from statistics import mean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tasks import MEMORIES, PARTS, SEEDS, TASKS, Run, runs, variant_with

ROOT = Path(__file__).parents[2]
SUMMARY = ROOT / "benchmarks/results/suite.json"
PAGE = ROOT / "docs/results.md"
COLOURS = dict(zip(MEMORIES, ("#8a8f94", "#e08a1e", "#2e9e6b", "#a557b5", "#2a6fbb"), strict=True))
COMPARED = [name for name, task in TASKS.items() if task.compares_memories]


def write(folder):
    """A run that `folder` does not hold keeps its committed result, if its settings still hold."""
    saved, results = json.loads(SUMMARY.read_text()) if SUMMARY.exists() else {}, {}
    for name in sorted({run.name for p in PARTS for task in TASKS for run in runs(p, task)}):
        if (path := folder / name / "result.json").exists():
            results[name] = json.loads(path.read_text())
        elif name in saved:
            results[name] = saved[name]
    lines = [f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items()]
    SUMMARY.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    PAGE.write_text(with_tables(PAGE.read_text(), results))
    _draw(results, TASKS, 3, _preset_and_defaults).savefig(ROOT / "docs/results.png", dpi=90)
    _draw(results, COMPARED, 3, _memories, (10, 3.3)).savefig(ROOT / "docs/memories.png", dpi=90)
    headline = _draw(results, ["RepeatPreviousMedium"], 1, _memories, (6.5, 3))
    headline.savefig(ROOT / "docs/recall.png", dpi=100)


def with_tables(page, results):
    """Each table goes under the comment that names it, in place of the one that was there."""
    for table in (_scores, _evaluations, _defaults, _comparison):
        name, (header, *body) = table.__name__[1:], table(results)
        lines = "".join(
            f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body)
        )
        page = re.sub(rf"(<!-- suite: {name} -->\n)(\|.*\n)*", rf"\g<1>{lines}", page)
    return page


def _seeds(results, task, variant, key):
    """One value for each seed, or none at all while a seed is missing."""
    names = [Run(task, variant, seed).name for seed in SEEDS]
    return [results[name][key] for name in names] if {*names} <= {*results} else []


def _cell(values):
    if not values:
        return "not run"
    form = ",.0f" if max(map(abs, values)) > 10 else ".3f"
    return f"**{mean(values):{form}}** ({'; '.join(format(v, form) for v in values)})"


def _scores(results):
    yield ["Task", "Preset", "Steps", "Target", "Final", "Best", "Published"]
    for name, task in TASKS.items():
        scores = [_cell(_seeds(results, name, "preset", key)) for key in ("final", "best")]
        steps = EngFormatter(sep="")(task.steps)
        yield [name, f"`{task.preset}`", steps, f"{task.target:,}", *scores, task.published]


def _evaluations(results):
    yield ["Task", "Drawn actions", "Likeliest actions"]
    for name in TASKS:
        yield [name, *(_cell(_seeds(results, name, "preset", k)) for k in ("drawn", "likeliest"))]


def _defaults(results):
    yield ["Task", "Final, on default settings"]
    for name in TASKS:
        if runs("defaults", name):
            yield [name, _cell(_seeds(results, name, "defaults", "final"))]


def _comparison(results):
    yield ["Memory", *COMPARED]
    for memory in MEMORIES:
        cells = []
        for task in COMPARED:
            variant = variant_with(task, memory)
            finals, seconds = (_seeds(results, task, variant, k) for k in ("final", "seconds"))
            cells.append(_cell(finals) + (f", {mean(seconds):.0f} s" if seconds else ""))
        yield [f"`{memory}`", *cells]


def _preset_and_defaults(task):
    return [("preset", "preset", COLOURS["lru"]), ("defaults", "defaults", COLOURS["none"])]


def _memories(task):
    return [(memory, variant_with(task, memory), COLOURS[memory]) for memory in MEMORIES]


def _draw(results, tasks, columns, lines_of, size=None):
    rows = -(-len(tasks) // columns)
    figure = Figure(figsize=size or (10, 2.7 * rows), layout="constrained")
    legend = {}
    for axes, name in zip(figure.subplots(rows, columns, squeeze=False).flat, tasks, strict=False):
        for label, variant, colour in lines_of(name):
            if curves := _seeds(results, name, variant, "curve"):
                steps = (np.arange(len(curves[0])) + 0.5) * TASKS[name].steps / len(curves[0])
                (legend[label],) = axes.plot(steps, np.mean(curves, 0), color=colour)
                low, high = np.min(curves, 0), np.max(curves, 0)
                axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.set_title(name, fontsize=11)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("env steps", fontsize=10)
    figure.supylabel("return (mean and range of 3 seeds)", fontsize=10)
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
    return figure
