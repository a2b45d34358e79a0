"""Which steps form which sequence, and which sequences form which minibatch."""

from typing import Literal, NamedTuple

import numpy as np

from backstory.data.ragged import positions, ranges, starts_of
from backstory.data.types import Array


class Sequences(NamedTuple):
    """S sequences: the fragment of each, its first step within that fragment, and its length."""

    fragment: Array
    offset: Array
    length: Array

    def take(self, index: Array) -> "Sequences":
        """Some of the sequences."""
        return Sequences(self.fragment[index], self.offset[index], self.length[index])


def cut(lengths: Array, seq_len: int | Literal["episode"], stride: int | None) -> Sequences:
    """Cut fragments of these lengths: a sequence every `stride` steps until one reaches the end."""
    if seq_len == "episode":
        return Sequences(np.arange(len(lengths)), np.zeros_like(lengths), lengths)
    stride = stride or seq_len
    counts = 1 + -(-np.maximum(lengths - seq_len, 0) // stride)
    fragment = np.arange(len(lengths)).repeat(counts)
    offset = positions(counts) * stride
    return Sequences(fragment, offset, np.minimum(lengths[fragment] - offset, seq_len))


def uses(lengths: Array, sequences: Sequences) -> Array:
    """[N] how many sequences hold each step: more than one where windows slide."""
    first = starts_of(lengths)[sequences.fragment] + sequences.offset
    return np.bincount(ranges(first, sequences.length), minlength=lengths.sum())


def minibatch_count(steps: int, sequences: int, minibatch_steps: int | None) -> int:
    """Minibatches in an epoch over `sequences` sequences that hold `steps` steps in all."""
    return min(sequences, max(1, round(steps / (minibatch_steps or steps))))


def deal(
    lengths: Array, minibatch_steps: int | None, shuffle: np.random.Generator | None
) -> list[Array]:
    """One epoch: the indices of the sequences in each minibatch. Without `shuffle`, in order."""
    order = np.arange(len(lengths)) if shuffle is None else shuffle.permutation(len(lengths))
    dealt = lengths[order]
    total = int(dealt.sum())
    count = minibatch_count(total, len(order), minibatch_steps)
    # A sequence goes where its middle falls,
    index = np.arange(1, count)
    bounds = np.searchsorted((2 * dealt.cumsum() - dealt) * count, 2 * total * index)
    # and bounds are then pushed apart until no minibatch is empty.
    spare = np.maximum.accumulate(np.clip(bounds - index, 0, len(order) - count))
    return np.split(order, spare + index)
