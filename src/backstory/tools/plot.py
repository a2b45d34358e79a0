"""Draws learning curves."""

import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from backstory.errors import InputError
from backstory.tools.curves import Curve, default_window, make_curves
from backstory.tools.runs import Run, read_runs
from backstory.training.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its yellow.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
_DASHES = ("-", "--", ":", "-.")
_X_LABELS = {"steps": "Env steps", "seconds": "Seconds", "episodes": "Episodes"}
_Y_LABELS = {"return": "Episode return", "length": "Episode length"}
_GREY = "#555555"


def plot(
    runs: Sequence[str | Path],
    out: str | Path,
    *,
    metric: str = "return",
    x: str = "steps",
    smooth: int | None = None,
    title: str | None = None,
) -> list[str]:
    """Draw one metric of some runs, and return notes for the user, such as on skipped rows.

    Args:
        runs: run folders, Monitor files, folders of Monitor files, or folders of such folders.
        out: a .png or .svg file.
        metric: `return`, `length`, a key of `metrics.jsonl`, or a further Monitor column.
        x: `steps`, `seconds` or `episodes`.
        smooth: the episodes, or reports, in a trailing mean; 1 is no smoothing. The default is
            up to 100 episodes, and 1 report.
        title: the default is the env, if all runs name the same one.
    """
    out = Path(out).expanduser()
    if out.suffix.lower() not in (".png", ".svg") or out.is_dir():
        raise InputError(f"{out} should be a file whose name ends in .png or .svg")
    if smooth is not None and not (smooth >= 1 and smooth % 1 == 0):
        raise InputError(f"smooth = {smooth} should be a number of episodes or reports, 1 or more")
    notes: list[str] = []
    found = read_runs([runs] if isinstance(runs, str | Path) else runs, metric, x, notes)
    window = default_window(found) if smooth is None else int(smooth)
    curves = make_curves(found, window)
    labels = _X_LABELS[x], _Y_LABELS.get(metric, metric)
    title = _shared_env(found) if title is None else title
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        _save(_figure(curves, title, _caption(found, curves, window), *labels), out)
    if out.suffix.lower() == ".png" and any("Glyph" in str(w.message) for w in caught):
        notes.append("the font lacks some characters of the labels; an .svg file keeps them")
    return notes


def _shared_env(runs: Sequence[Run]) -> str:
    envs = {str((run.settings or {}).get("env") or "") for run in runs}
    return envs.pop() if len(envs) == 1 else ""


def _caption(runs: Sequence[Run], curves: Sequence[Curve], window: int) -> str:
    parts = []
    if window > 1:
        unit = "episodes" if runs[0].per_episode else "reports"
        parts.append(f"Mean of the last {window:,} {unit}.")
    if any(len(curve.y) > 1 for curve in curves):
        parts.append("Line: mean over runs. Band: lowest to highest.")
    if any(np.isnan(curve.mean[-1]) for curve in curves):
        parts.append("Thin lines: single runs.")
    return " ".join(parts)


def _figure(
    curves: Sequence[Curve], title: str, caption: str, x_label: str, y_label: str
) -> "Figure":
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.ticker import EngFormatter

    labels = [
        textwrap.fill(curve.label, 100, max_lines=3)
        + (f" ({len(curve.y)} runs)" if len(curve.y) > 1 else "")
        for curve in curves
    ]
    columns = max(1, min(4, 105 // (max(map(len, labels)) + 8)))
    rows = -(-len(labels) // columns) + sum(label.count("\n") for label in labels)
    layout = ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.08)
    figure = Figure(figsize=(8, 4.5 + 0.21 * rows), dpi=150, layout=layout)
    axes = figure.add_subplot()
    lines = [_draw(axes, curve, i) for i, curve in enumerate(curves)]
    axes.set_xlim(left=0)
    axes.set_xlabel(x_label)
    if x_label != _X_LABELS["seconds"] and axes.get_xlim()[1] >= 1000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(color="#E6E6E6", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#AAAAAA")
    axes.tick_params(length=0, pad=5, labelcolor=_GREY, labelsize=9)
    texts = [axes.set_ylabel(y_label), axes.set_title(caption, loc="left", size=8.5, color=_GREY)]
    if title:
        texts.append(figure.suptitle(textwrap.fill(title, 65), size=13, weight="bold"))
    # Under the axes the legend hides no curve. Its texts are set afterwards, because matplotlib
    # leaves out labels that start with an underscore.
    legend = figure.legend(
        lines,
        ["-"] * len(lines),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=9,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    for text in [*texts, *legend.get_texts()]:
        printable = "".join(c if c.isprintable() or c == "\n" else " " for c in text.get_text())
        text.set(text=printable, parse_math=False, usetex=False)
    return figure


def _draw(axes: "Axes", curve: Curve, index: int) -> "Line2D":
    colour = _COLOURS[index % len(_COLOURS)]
    dashes = _DASHES[index // len(_COLOURS) % len(_DASHES)]
    together = np.isfinite(curve.mean)
    if len(curve.y) > 1:
        axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.16, linewidth=0)
    if not together.all():
        # Where some runs have ended, the others go on alone from the band's last point.
        inside = np.convolve(together, [1, 1, 1])[1:-1] == 3
        for run in curve.y:
            marker = "o" if np.isfinite(run).sum() == 1 else ""
            alone = np.where(inside, np.nan, run)
            axes.plot(curve.x, alone, color=colour, linewidth=0.8, alpha=0.6, marker=marker)
    marker = "o" if together.sum() == 1 else ""
    return axes.plot(curve.x, curve.mean, color=colour, ls=dashes, lw=1.8, marker=marker)[0]


def _save(figure: "Figure", out: Path) -> None:
    from matplotlib import rc_context

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {out.parent}: {error.strerror}") from error
    kind = out.suffix.lower()[1:]
    # Text stays searchable text, and the same runs give the same bytes.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "backstory"}), replacing(out) as file:
        figure.savefig(file, format=kind, metadata={"Date": None} if kind == "svg" else None)
