"""`Memory`: the one part of a model that sees time."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from backstory.data.ragged import starts_of
from backstory.data.types import Array
from backstory.errors import InputError
from backstory.policy.devices import take_rows
from backstory.policy.lone_step import Context

State = tuple[Tensor, ...]


class Memory(torch.nn.Module):
    """Base class of memories. A memory never sees an episode's end.

    A subclass takes `input_size` and its `memory_kwargs`, and sets `output_size`. It must be
    causal, keep sequences independent, and give the same result however a sequence is split.
    `backstory check` tests each of these.
    """

    output_size: int

    def initial_state(self, n: int) -> State:
        """The state before the first step of `n` episodes: a tuple of tensors, each [n, ...]."""
        raise InputError(f"{type(self).__name__} must define initial_state(n)")

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """From x [T, S, F] and the state before it, to y [T, S, H] and the state after it."""
        raise InputError(f"{type(self).__name__} must define forward(x, state)")

    def _unroll(self, x: Tensor, lengths: Array, state: State, final: bool) -> tuple[Tensor, State]:
        """From x [N, F], sequence after sequence, to y [N, H] and, if `final`, the last states."""
        return (
            _in_stages(self, x, lengths, state) if final else (_padded(self, x, lengths, state), ())
        )


def call(
    memory: Memory, x: Tensor, state: State, context: Context = nullcontext
) -> tuple[Tensor, State]:
    """`memory(x, state)`, with a plain message if what comes back has the wrong shape."""
    name = type(memory).__name__
    with context():
        result = memory(x, state)
    if not (isinstance(result, tuple | list) and len(result) == 2 and torch.is_tensor(result[0])):
        raise InputError(f"{name}.forward must return (y, state)")
    y, after = result
    wanted = (*x.shape[:2], memory.output_size)
    if y.shape != wanted:
        raise InputError(
            f"{name}.forward returned y of shape {tuple(y.shape)} for x of shape "
            f"{tuple(x.shape)}; it should be [T, S, output_size] = {wanted}"
        )
    if not isinstance(after, tuple | list) or not all(map(torch.is_tensor, after)):
        raise InputError(f"{name}.forward must return its state as a tuple of tensors")
    given, got = ([(tuple(part.shape), part.dtype) for part in parts] for parts in (state, after))
    if given != got:
        raise InputError(f"{name}.forward took a state of {given} but returned {got}")
    return y, tuple(after)


def _buckets(lengths: Array) -> Iterator[Array]:
    """Groups of sequences, longest first, in which padding takes at most a third of the work."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        real = lengths[order].cumsum()
        full = lengths[order[0]] * np.arange(1, len(order) + 1)
        count = int(np.count_nonzero(3 * real >= 2 * full))
        yield order[:count]
        order = order[count:]


def _padded(memory: Memory, x: Tensor, lengths: Array, state: State) -> Tensor:
    """One call a bucket. A short sequence repeats its last step, and those outputs are dropped."""
    starts, outputs, done = starts_of(lengths), [], 0
    source = np.empty(len(x), np.int64)
    for bucket in _buckets(lengths):
        times = np.arange(lengths[bucket[0]])[:, None]
        rows = starts[bucket] + np.minimum(times, lengths[bucket] - 1)
        real = times < lengths[bucket]
        source[rows[real]] = done + np.flatnonzero(real)
        done += rows.size
        first = tuple(take_rows(part, bucket) for part in state)
        y, _ = call(memory, take_rows(x, rows.ravel()).unflatten(0, rows.shape), first)
        outputs.append(y.flatten(0, 1))
    return take_rows(torch.cat(outputs), source)


def _in_stages(memory: Memory, x: Tensor, lengths: Array, state: State) -> tuple[Tensor, State]:
    """Without padding: one call from each sequence's end to the next, on those that go on."""
    order = np.argsort(-lengths, kind="stable")
    starts = starts_of(lengths)[order]
    state = tuple(take_rows(part, order) for part in state)
    outputs, sources, finals, time = [], [], [], 0
    for end in np.unique(lengths).tolist():
        rows = starts[: np.count_nonzero(lengths >= end)] + np.arange(time, end)[:, None]
        y, state = call(memory, take_rows(x, rows.ravel()).unflatten(0, rows.shape), state)
        outputs.append(y.flatten(0, 1))
        sources.append(rows.ravel())
        going_on, time = int(np.count_nonzero(lengths > end)), end
        finals.append([part[going_on:] for part in state])
        state = tuple(part[:going_on] for part in state)
    final = (take_rows(torch.cat(p), np.argsort(order)) for p in zip(*finals[::-1], strict=True))
    return take_rows(torch.cat(outputs), np.argsort(np.concatenate(sources))), tuple(final)
