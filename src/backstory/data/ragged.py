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
