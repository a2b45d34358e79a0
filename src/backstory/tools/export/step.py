"""One step of a policy, from raw observation to the env's action, in plain torch."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from backstory.data.actions import ActionSpec
from backstory.data.observations import Leaf
from backstory.data.spaces import categories, dotted
from backstory.data.types import Array, Columns
from backstory.errors import InputError
from backstory.policy.policy import Policy


class Step(torch.nn.Module):
    """The exportable twin of `agent.advance`. It takes `policy`, a copy on the CPU, as its own.

    Attributes:
        inputs, outputs: the names of the tensors that `forward` takes and returns.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy.requires_grad_(False)
        policy.network.compiled = False
        self._leaves = policy.observations.leaves
        self._initial = policy.network.initial_host_state(1)
        if any(part.dtype.kind == "c" for part in self._initial):
            raise InputError("ONNX has no complex arithmetic: keep the state as two real tensors")
        history = policy.history
        self._carried = [*history.stacked, *(["prev_action"] if history.prev_action else [])]
        parts = range(len(self._initial) + len(self._carried))
        self.inputs = [leaf.name for leaf in self._leaves] + ["reward", "episode_start"]
        self.inputs += [f"state_in_{index}" for index in parts]
        self.outputs = [dotted(("action", *path)) for path in policy.actions.leaves]
        self.outputs += [f"state_out_{index}" for index in parts]
        if len(set(self.outputs)) < len(self.outputs):
            raise InputError(f"two keys of {policy.action_space} have the same dotted name")

    def blank(self, count: int) -> Columns:
        """Zeros in the shape and dtype of every input."""
        history = self.policy.history
        state = [np.zeros((count, *part.shape[1:]), part.dtype) for part in self._initial]
        state += [
            np.zeros((count, history.frame_stack, *leaf.shape), _float_type(leaf))
            for leaf in self._leaves
            if leaf.name in history.stacked
        ]
        if history.prev_action:
            state.append(np.zeros((count, history.action_width), np.float32))
        observation = self.policy.observations.empty(count).values()
        arrays = [*observation, np.zeros(count, np.float32), np.zeros(count, np.bool_), *state]
        return dict(zip(self.inputs, arrays, strict=True))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        policy, history = self.policy, self.policy.history
        # Runtimes have few operators for the small integer types, so those become floats at once.
        inputs = {
            leaf.name: tensor.to(_torch_type(_float_type(leaf)))
            for leaf, tensor in zip(self._leaves, tensors, strict=False)
        }
        reward, start, *state = tensors[len(self._leaves) :]
        before = dict(zip(self._carried, state[len(self._initial) :], strict=True))
        for name in history.stacked:
            newest = inputs[name][:, None]
            inputs[name] = torch.cat([_at_start(start, newest, before[name][:, 1:]), newest], 1)
        if history.prev_action:
            nothing = torch.tensor([[np.nan]], dtype=torch.float32)
            inputs["prev_action"] = _at_start(start, nothing, before["prev_action"])
        if history.prev_reward:
            inputs["prev_reward"] = _at_start(start, torch.zeros(1), reward)
        memory = tuple(
            _at_start(start, torch.tensor(first), part)
            for first, part in zip(self._initial, state, strict=False)
        )
        features = policy.normalizer(inputs)
        outputs, after = policy.network(features, None, memory, final=True)
        rows = inputs["prev_action"] = policy.head.best(outputs, features.get("mask"))
        return *_to_env(policy.actions, rows), *after, *(inputs[name] for name in self._carried)


def _float_type(leaf: Leaf) -> np.dtype[Any]:
    """The smaller float type that holds every value of the leaf."""
    if leaf.kind == "category":
        sizes, starts = categories(leaf.space)
        fits = bool((abs(starts) + sizes).max() < 2**24)
    else:
        fits = np.can_cast(leaf.dtype, np.float32)
    return np.dtype(np.float32 if fits else np.float64)


def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _at_start(start: Tensor, first: Tensor, later: Tensor) -> Tensor:
    """`first` where an episode starts. It selects: a product with 0 would let NaN through."""
    rows = start.reshape(-1, *[1] * (later.ndim - 1))
    if later.dtype in (torch.float32, torch.float64, torch.int32, torch.int64):
        return torch.where(rows, first, later)
    return torch.where(rows, first.float(), later.float()).to(later.dtype)


def _to_env(actions: ActionSpec, rows: Tensor) -> list[Tensor]:
    """The twin of `ActionSpec.to_env`: each leaf of the action, in the space's order."""
    leaves = []
    for path, space in actions.leaves.items():
        place = actions.places[path]

        def constant(values: Array, place: slice = place) -> Tensor:
            return torch.tensor(values[place])

        if isinstance(space, spaces.Box):
            part = rows[:, actions.choices + place.start : actions.choices + place.stop].double()
            part = constant(actions.center) + constant(actions.scale) * part
            part = part.maximum(constant(actions.low)).minimum(constant(actions.high))
            part = part if space.dtype.kind == "f" else part.round()
        else:
            part = rows[:, place].long() + constant(actions.starts)
        leaves.append(part.reshape(-1, *space.shape).to(_torch_type(space.dtype)))
    return leaves
