"""Runs networks over windows: burn-in without gradient, then the other rows."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from backstory.data.replay.windows import Windows
from backstory.data.types import Array
from backstory.policy.devices import to_device
from backstory.policy.memory import State
from backstory.policy.network import Network
from backstory.policy.normalizer import Features
from backstory.policy.policy import Policy

Outputs = dict[str, Tensor]
"""A network's outputs and, if the observation has one, its `mask`."""


class Playback:
    """One minibatch of windows. Each network burns in and unrolls for itself, once."""

    def __init__(self, policy: Policy, windows: Windows) -> None:
        self._policy, self._windows = policy, windows
        self._remembers = policy.settings.memory != "none"
        self._unrolled: dict[Network, Outputs] = {}
        self._gathered: tuple[Array | None, Features] = (None, {})

    def outputs(self, network: Network, places: Array | None = None) -> Outputs:
        """The outputs at some `places` in the windows' R rows, or at all of them.

        Whether they can have a gradient is settled by the first call for this network.
        """
        if places is not None and not self._remembers:
            # Rows do not depend on each other, so only those asked for are gathered and run.
            if self._gathered[0] is not places:
                self._gathered = places, self._features(self._windows.rows[places])
            return _run(network, self._gathered[1], None, ())
        if network not in self._unrolled:
            state = self._burned_in(network)
            self._unrolled[network] = _run(network, self._rows, self._windows.lengths, state)
        outputs = self._unrolled[network]
        if places is None:
            return outputs
        index = to_device(places, network.device)
        return {name: output.index_select(0, index) for name, output in outputs.items()}

    def _features(self, rows: Array) -> Features:
        return self._policy.features(self._windows.inputs_at(rows))

    @cached_property
    def _rows(self) -> Features:
        return self._features(self._windows.rows)

    @cached_property
    def _burn_in_rows(self) -> Features:
        return self._features(self._windows.burn_in_rows)

    def _burned_in(self, network: Network) -> State:
        """The state [S, ...] before each window's first trained step."""
        windows = self._windows
        if windows.state:
            state = network.start_state(windows.state, windows.initial)
        else:
            state = network.initial_state(len(windows.lengths))
        if len(windows.burn_in_rows) == 0:
            return state
        burning = np.flatnonzero(windows.burn_in)
        index = to_device(burning, network.device)
        with torch.no_grad():
            before = tuple(part.index_select(0, index) for part in state)
            _, after = network(self._burn_in_rows, windows.burn_in[burning], before, final=True)
        return tuple(old.index_copy(0, index, new) for old, new in zip(state, after, strict=True))


def _run(network: Network, features: Features, lengths: Array | None, state: State) -> Outputs:
    outputs: Outputs = network(features, lengths, state)[0]
    if "mask" in features:
        outputs["mask"] = features["mask"]
    return outputs
