"""Rows in the order in which they happened, sorted into `Steps` on request."""

import numpy as np

from backstory.data.steps import Steps, concatenate_columns
from backstory.data.types import Array, Columns, HostState


class Log:
    """Steps of any episodes, interleaved, and the row that closes each episode's fragment.

    It keeps the arrays that it is given, so they must not change afterwards.
    """

    def __init__(self) -> None:
        self.step_count = 0
        self._rows = 0
        self._episodes: list[Array] = []
        self._inputs: list[Columns] = []
        self._outputs: list[Columns] = []
        self._ends: list[Columns] = []
        self._end_rows: list[Array] = []
        self._state_rows: list[Array] = []
        self._states: list[HostState] = []

    def add_state(self, index: Array, state: HostState) -> None:
        """The state before some of the rows that are added next, by their `index` among them."""
        self._state_rows.append(index + self._rows)
        self._states.append(state)

    def add_steps(self, episodes: Array, inputs: Columns, outputs: Columns) -> None:
        """One step of each of these episodes."""
        self._add(episodes, inputs)
        self._outputs.append(outputs)
        self.step_count += len(episodes)

    def add_ends(self, inputs: Columns, fragments: Columns) -> None:
        """Bootstrap rows. `fragments` has the columns of `Steps` that describe a fragment."""
        self._end_rows.append(np.arange(self._rows, self._rows + len(fragments["episode"])))
        self._add(fragments["episode"], inputs)
        self._ends.append(fragments)

    def _add(self, episodes: Array, inputs: Columns) -> None:
        self._episodes.append(episodes)
        self._inputs.append(inputs)
        self._rows += len(episodes)

    def to_steps(self) -> Steps:
        """The fragments, by episode. Each must have been closed by `add_ends`."""
        order = np.argsort(np.concatenate(self._episodes), kind="stable")
        place = np.empty_like(order)
        place[order] = np.arange(self._rows)
        is_step = np.ones(self._rows, bool)
        is_step[np.concatenate(self._end_rows)] = False
        step_places, outputs = place[is_step], {}
        for name, column in concatenate_columns(self._outputs).items():
            outputs[name] = np.zeros((self._rows, *column.shape[1:]), column.dtype)
            outputs[name][step_places] = column
        ends = concatenate_columns(self._ends)
        by_episode = np.argsort(ends["episode"])
        state_rows = place[np.concatenate([np.zeros(0, np.int64), *self._state_rows])]
        by_row = np.argsort(state_rows)
        return Steps(
            inputs={n: c.take(order, 0) for n, c in concatenate_columns(self._inputs).items()},
            outputs=outputs,
            state_rows=state_rows[by_row],
            state=tuple(np.concatenate(p)[by_row] for p in zip(*self._states, strict=True)),
            **{name: column[by_episode] for name, column in ends.items()},
        )
