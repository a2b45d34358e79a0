"""Sums an endless series that sooner or later repeats, in the time of one repetition."""

from collections.abc import Hashable, Iterator
from operator import add

Terms = tuple[int, ...]


class Repeating:
    """Totals of `series`, which yields a key and some numbers at a time.

    Equal keys must mean that everything from there on is equal. If no key has come twice after
    `patience` items, later totals are scaled from those seen, and `guessed` becomes true.
    """

    def __init__(self, series: Iterator[tuple[Hashable, Terms]], width: int, patience: int) -> None:
        self._series, self._patience = series, patience
        self._totals: list[Terms] = [(0,) * width]
        self._seen: dict[Hashable, int] = {}
        self._repeats_from: int | None = None
        self.guessed = False

    def total(self, count: int) -> Terms:
        """The sums over the first `count` items."""
        totals = self._totals
        while self._repeats_from is None and len(totals) <= min(count, self._patience):
            key, terms = next(self._series)
            if key in self._seen:
                self._repeats_from = self._seen[key]
            else:
                self._seen[key] = len(totals) - 1
                totals.append(tuple(map(add, totals[-1], terms)))
        if count < len(totals):
            return totals[count]
        if self._repeats_from is None:
            self.guessed = True
            return tuple(value * count // (len(totals) - 1) for value in totals[-1])
        first = self._repeats_from
        laps, rest = divmod(count - first, len(totals) - 1 - first)
        parts = zip(totals[first + rest], totals[-1], totals[first], strict=True)
        return tuple(value + laps * (end - start) for value, end, start in parts)
