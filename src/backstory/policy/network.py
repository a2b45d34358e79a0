"""The network: one tower of encoder, memory and heads, and a second if the critic has its own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backstory.data.types import Array, Columns, HostState
from backstory.errors import InputError
from backstory.policy.compiled import Compilable, Compiled
from backstory.policy.dense import Dense
from backstory.policy.devices import to_device, to_host
from backstory.policy.lone_step import shortcut_for
from backstory.policy.memory import Memory, State, call
from backstory.policy.normalizer import Features

SUMMARY = "summary"
"""The output through which a critic with keys of its own reads the shared memory."""


class Tower(nn.Module):
    """features -> front -> encoder -> memory -> each head.

    Without a `front`, the encoder reads the first `width` entries of the vector.
    """

    def __init__(
        self,
        front: nn.Module | None,
        width: int,
        encoder: Dense,
        memory: Memory,
        heads: dict[str, Dense],
    ) -> None:
        super().__init__()
        self.front, self.encoder, self.memory = front, encoder, memory
        self.heads = nn.ModuleDict(heads)
        self._heads, self._width = heads, width
        self._has_front = front is not None
        self.has_compiled_memory = isinstance(memory, Compilable)
        self._shortcut = shortcut_for(memory)
        # Two sizes, because a state of [layers, n, ...] looks right where n equals the layers.
        self.initial_state(2)
        self.state_parts = len(self.initial_state(1))
        self.passes: list[Compiled] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "passes": []}

    def initial_state(self, n: int) -> State:
        """The memory's initial state, checked."""
        state: Any = self.memory.initial_state(n)
        if not isinstance(state, tuple | list) or not all(
            torch.is_tensor(part) and part.shape[:1] == (n,) for part in state
        ):
            raise InputError(
                f"{type(self.memory).__name__}.initial_state(n) must return a tuple of tensors, "
                "each with n as its first axis"
            )
        return tuple(state)

    def _compiled(self, width: int) -> list[Compiled]:
        """One pass for the whole tower, or one on each side of a memory that only torch can run."""
        if not self.passes:
            heads, memory = list(self._heads.values()), self.memory
            if isinstance(memory, Compilable):
                self.passes = [Compiled(width, [self.encoder, memory], heads)]
            else:
                before = [Compiled(width, [self.encoder], [])] if self.encoder.layers else []
                self.passes = [*before, Compiled(memory.output_size, [], heads)]
        return self.passes

    def _own(self, vector: Array) -> Array:
        return vector if vector.shape[1] == self._width else vector[:, : self._width].copy()

    def _read(self, features: Features) -> Tensor:
        return features["vector"][:, : self._width] if self.front is None else self.front(features)

    def _remember(
        self, x: Tensor, lengths: Array | None, state: State, final: bool
    ) -> tuple[Tensor, State]:
        if lengths is not None:
            return self.memory._unroll(x, lengths, state, final)
        y, state = call(self.memory, x[None], state)
        return y[0], state

    def forward(
        self,
        features: Features,
        summary: Tensor | None,
        lengths: Array | None,
        state: State,
        final: bool,
        compiled: bool,
    ) -> tuple[dict[str, Tensor], State]:
        x = self._read(features)
        x = x if summary is None else torch.cat([x, summary], 1)
        if not compiled:
            y, state = self._remember(self.encoder(x), lengths, state, final)
            return {name: head(y) for name, head in self._heads.items()}, state
        *before, last = self._compiled(x.shape[1])
        if self.has_compiled_memory:
            outputs, state = last.unroll(x, lengths, state)
        else:
            for encoder in before:
                (x,), _ = encoder.unroll(x, None, ())
            y, state = self._remember(x, lengths, state, final)
            outputs, _ = last.unroll(y, None, ())
        return dict(zip(self._heads, outputs, strict=True)), state

    def step(
        self, vector: Array, images: Features, summary: Array | None, state: HostState
    ) -> tuple[Columns, HostState]:
        """The compiled `forward` for one step, on arrays. It enters torch only where it must."""
        if self._has_front:
            with torch.no_grad():
                x = to_host(self._read({"vector": torch.from_numpy(vector), **images}))
        else:
            x = self._own(vector)
        x = x if summary is None else np.concatenate([x, summary], 1)
        *before, last = self._compiled(x.shape[1])
        if self.has_compiled_memory:
            outputs, state = last.step(x, state)
        else:
            for encoder in before:
                (x,), _ = encoder.step(x, ())
            # Copies, because a memory may change its state in place.
            given = tuple(torch.from_numpy(part.copy()) for part in state)
            with torch.no_grad():
                y, after = call(self.memory, torch.from_numpy(x[None]), given, self._shortcut)
            outputs, state = last.step(to_host(y)[0], ())[0], tuple(map(to_host, after))
        return dict(zip(self._heads, outputs, strict=True)), state


class Network(nn.Module):
    """From features to named outputs. Its state is that of its towers, end to end."""

    def __init__(self, towers: Sequence[Tower], compiled: bool) -> None:
        super().__init__()
        self._towers = list(towers)
        self.towers = nn.ModuleList(towers)
        self.compiled = compiled
        self._all_compilable = all(
            tower.front is None and tower.has_compiled_memory and SUMMARY not in tower.heads
            for tower in towers
        )
        self._probe = next(
            m for m in towers[0].heads.modules() if isinstance(m, nn.Linear)
        )._parameters

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        weight: Any = self._probe["weight"]
        return weight.device  # type: ignore[no-any-return]

    @property
    def runs_compiled(self) -> bool:
        """Whether the kernels are in use: they need float32 on the CPU."""
        weight: Any = self._probe["weight"]
        return bool(self.compiled and weight.is_cpu and weight.dtype == torch.float32)

    def initial_state(self, n: int) -> State:
        """The state before the first step of `n` episodes."""
        parts = [part for tower in self._towers for part in tower.initial_state(n)]
        return tuple(part.to(self.device, non_blocking=True) for part in parts)

    def initial_host_state(self, n: int) -> HostState:
        """`initial_state`, as new arrays."""
        with torch.no_grad():
            return tuple(to_host(part).copy() for part in self.initial_state(n))

    def start_state(self, stored: HostState, at_episode_start: Array) -> State:
        """Stored states as tensors. At an episode's start the initial state is made afresh, so
        that a learned one is current and gets its gradient."""
        state = tuple(to_device(part, self.device) for part in stored)
        built_in = all(tower.has_compiled_memory for tower in self._towers)
        if built_in or not at_episode_start.any():
            return state
        rows = to_device(np.flatnonzero(at_episode_start), self.device)
        fresh = self.initial_state(len(rows))
        return tuple(old.index_copy(0, rows, new) for old, new in zip(state, fresh, strict=True))

    def forward(
        self, features: Features, lengths: Array | None, state: State, final: bool = False
    ) -> tuple[dict[str, Tensor], State]:
        """Unroll S sequences that lie end to end in `features` [N, ...].

        `lengths` [S] of None stands for one step of each. Returns each output [N, size] and, if
        `final`, the state after each sequence's last step.
        """
        outputs: dict[str, Tensor] = {}
        after: State = ()
        for tower in self._towers:
            own, state = state[: tower.state_parts], state[tower.state_parts :]
            summary = outputs.pop(SUMMARY, None)
            made, own = tower(features, summary, lengths, own, final, self.runs_compiled)
            outputs, after = outputs | made, after + own
        return outputs, after if final else ()

    def step(self, vector: Array, images: Features, state: HostState) -> tuple[Columns, HostState]:
        """One step of n episodes, without gradient, from arrays to arrays."""
        if not self.runs_compiled:
            with torch.no_grad():
                features = {"vector": to_device(vector, self.device), **images}
                before = tuple(to_device(part.copy(), self.device) for part in state)
                tensors, last = self(features, None, before, final=True)
            return {name: to_host(t) for name, t in tensors.items()}, tuple(map(to_host, last))
        outputs: Columns = {}
        after: HostState = ()
        for tower in self._towers:
            own, state = state[: tower.state_parts], state[tower.state_parts :]
            made, own = tower.step(vector, images, outputs.pop(SUMMARY, None), own)
            outputs, after = outputs | made, after + own
        return outputs, after

    @property
    def is_all_compiled(self) -> bool:
        """Whether the kernels can run each tower whole, from the features' vector on."""
        return self._all_compilable and self.runs_compiled

    def as_one_pass(self) -> Compiled | None:
        """The whole network, if it is one tower and all compiled."""
        tower, *others = self._towers
        return tower._compiled(tower._width)[0] if self.is_all_compiled and not others else None

    def differentiate(
        self, vector: Array, lengths: Array, state: HostState
    ) -> tuple[Columns, Callable[[Columns], dict[Tensor, Array]]]:
        """`forward` on arrays, if all is compiled: the outputs, and a function from their
        gradients to each parameter's."""
        outputs: Columns = {}
        backwards = []
        for tower in self._towers:
            own, state = state[: tower.state_parts], state[tower.state_parts :]
            x = tower._own(vector)
            made, backward = tower._compiled(tower._width)[0].differentiate(x, lengths, own)
            outputs.update(zip(tower._heads, made, strict=True))
            backwards.append((backward, tower._heads))

        def all_backward(slopes: Columns) -> dict[Tensor, Array]:
            found = (backward([slopes[name] for name in names]) for backward, names in backwards)
            return {parameter: g for gradients in found for parameter, g in gradients.items()}

        return outputs, all_backward

    def forget_packed_weights(self) -> None:
        """Make `step` read the weights again. Torch does not record a change made by `.data`."""
        for tower in self._towers:
            for compiled in tower.passes:
                compiled.stamp = None
