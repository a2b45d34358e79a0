"""Draws sequences and windows along a ruler of steps, in plain ASCII."""

from collections.abc import Iterable, Sequence

from backstory.data.types import Tree

_WIDTH, _WINDOW_WIDTH, _MARGIN = 80, 40, 12
_MOST_LANES = 6


def _zoom(steps: int, width: int) -> float:
    """Characters a step: a power of two, so that ticks are evenly spaced."""
    zoom = 4.0
    while steps * zoom > width:
        zoom /= 2
    return zoom


def _ruler(ticks: Iterable[tuple[int, int]]) -> str:
    """Each (column, number) that has room."""
    line = ""
    for column, number in sorted(ticks):
        if not line or column > len(line):
            line = line.ljust(column) + str(number)
    return line


def _row(label: str, picture: str) -> str:
    return f"  {label:<{_MARGIN}}{picture}".rstrip()


def draw_cuts(rows: Sequence[Tree]) -> list[str]:
    """One line an env, or several where sequences overlap. The envs are cut alike."""
    sequences = rows[0]["sequences"]
    origin = sequences[0]["at"]
    # The first eight sequences fill the width, however far they overlap.
    zoom = _zoom(max(each["at"] + each["steps"] for each in sequences[:8]) - origin, _WIDTH)
    lines: list[str] = []
    for row in rows:
        lanes, ticks, cropped = [""], [], False
        for sequence in row["sequences"]:
            start, end = (
                int((sequence["at"] - origin + steps) * zoom) for steps in (0, sequence["steps"])
            )
            overlaps = [lane for lane, drawn in enumerate(lanes) if len(drawn) > start + 1]
            lane = next(lane for lane in range(len(lanes) + 1) if lane not in overlaps)
            if end > _WIDTH or lane == _MOST_LANES:
                cropped = True
                break
            lanes += [""] * (lane == len(lanes))
            ticks.append((max(start, len(lanes[lane])), sequence["first_step"]))
            lanes[lane] = lanes[lane].ljust(start)
            lanes[lane] += _bar(sequence, end - len(lanes[lane]))
        lines = lines or [_row("step", _ruler(ticks))]
        lanes[-1] += " ..." * cropped
        lines += [_row("" if i else f"env {row['env']}", lane) for i, lane in enumerate(lanes)]
        if len(lanes) > 1:
            break
    return lines


def _bar(sequence: Tree, width: int) -> str:
    head = ":" if sequence["first_step"] else "|"
    number = str(sequence["minibatch"] or "")
    tail = "$" * sequence["ends_episode"]
    if width < 2:
        return tail if tail and sequence["first_step"] else head
    room = width - len(tail)
    return str((head + number * (len(number) < room)).ljust(room, "=") + tail)


def draw_windows(windows: Sequence[Tree], episode_steps: int, start_mark: str) -> list[str]:
    """One line a window. Windows that do not follow each other get a ruler of their own."""
    panels = [[windows[0]]]
    for window in windows[1:]:
        if window["number"] > panels[-1][-1]["number"] + 1:
            panels.append([])
        panels[-1].append(window)
    spans = [(_edges(panel[0])[0], _edges(panel[-1])[-1]) for panel in panels]
    zoom = min(2.0, _zoom(max(end - start for start, end in spans), _WINDOW_WIDTH))
    width = max(int((end - start) * zoom) for start, end in spans) + 3
    lines = []
    for panel, (origin, _) in zip(panels, spans, strict=True):
        ticks = [(1 + int((w["first_step"] - origin) * zoom), w["first_step"]) for w in panel]
        lines.append(_row("step", _ruler(ticks)))
        for window in panel:
            edges = _edges(window)
            bar = " " * int((edges[0] - origin) * zoom) + (start_mark if edges[0] else "|")
            notes = []
            for mark, name, low, high in zip(".#+", _PARTS, edges, edges[1:], strict=False):
                if high > low:
                    bar += mark * max(1, 1 + int((high - origin) * zoom) - len(bar))
                    notes.append(f"{name} {span(low, high - 1)}")
            if edges[-1] > episode_steps:
                bar = bar[:-1] + "$"
            lines.append(_row(f"window {window['number']} ", bar.ljust(width) + ", ".join(notes)))
    return lines


_PARTS = ("burn-in", "train", "ahead")


def _edges(window: Tree) -> list[int]:
    start, end = window["first_step"], window["first_step"] + window["trained"]
    return [start - window["burn_in"], start, end, end + window["look_ahead"]]


def span(first: int, last: int) -> str:
    """Steps from `first` to `last`, both included."""
    return str(first) if first == last else f"{first}-{last}"
