"""One on-policy minibatch, gathered from a batch."""

from typing import NamedTuple

from backstory.data.ragged import ranges
from backstory.data.sequences import Sequences
from backstory.data.steps import Steps
from backstory.data.types import Array, Columns, HostState


class Minibatch(NamedTuple):
    """S sequences of N steps in all, end to end.

    Attributes:
        rows: [N] where the steps are in the batch.
        lengths, at_episode_start: [S].
        state: [S, ...] as the actor stored it before each sequence.
        inputs, action: [N, ...] as in `Steps`.
    """

    rows: Array
    lengths: Array
    at_episode_start: Array
    state: HostState
    inputs: Columns
    action: Array


def gather(steps: Steps, sequences: Sequences) -> Minibatch:
    """The minibatch that holds these sequences."""
    fragment, offset, lengths = sequences
    first_rows = steps.first_rows[fragment] + offset
    rows = ranges(first_rows, lengths)
    return Minibatch(
        rows,
        lengths,
        steps.first_step[fragment] + offset == 0,
        steps.state_at(first_rows),
        steps.inputs_at(rows),
        steps.outputs["action"].take(rows, 0),
    )
