"""Index arithmetic for runs of unequal length that are stored end to end."""

import numpy as np

from backstory.data.types import Array


def starts_of(lengths: Array) -> Array:
    """Where each run starts: lengths [2, 3, 1] give [0, 2, 5]."""
    return np.asarray(lengths.cumsum() - lengths)


def ranges(starts: Array, lengths: Array) -> Array:
    """Every index of every run: starts [10, 4] and lengths [2, 3] give [10, 11, 4, 5, 6]."""
    shift = (starts - starts_of(lengths)).repeat(lengths)
    return np.asarray(shift + np.arange(len(shift)))


def positions(lengths: Array) -> Array:
    """Each item's position in its run: lengths [2, 3] give [0, 1, 0, 1, 2]."""
    return ranges(np.zeros_like(lengths), lengths)


def time_major(lengths: Array) -> tuple[Array, Array, Array]:
    """The layout of a `PackedSequence`.

    Returns the runs [S], longest first; the index [N] of each item, when all first items come
    first, then all second items, and so on; and the number of runs [T] that reach each position.
    """
    order = np.argsort(-lengths, kind="stable")
    times = positions(lengths[order])
    rows = ranges(starts_of(lengths)[order], lengths[order])[np.argsort(times, kind="stable")]
    return order, rows, np.bincount(times)
