"""ACER's heads. Both act as `PolicyHead` does, and record the distribution as `behaviour`."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from backstory.data.actions import ActionSpec
from backstory.data.types import Array, Columns
from backstory.errors import InputError
from backstory.policy.dense import Dense, linear
from backstory.policy.devices import to_host
from backstory.policy.heads import Draw, Output, PolicyHead

_ADVANTAGE_WIDTH = 64


class CategoricalAcerHead(PolicyHead):
    """Logits beside a Q-value for each action. V is the mean of Q under the policy."""

    def __init__(self, actions: ActionSpec) -> None:
        super().__init__(actions, 1.0)
        self.behaviour_size = actions.options
        self.outputs = {"policy": self.outputs["policy"], "q": Output(actions.options, 0.1, True)}

    def choose(self, outputs: Columns, mask: Array | None, draw: Draw | None) -> Columns:
        logits = outputs["policy"] if mask is None else np.where(mask, outputs["policy"], -np.inf)
        probabilities = np.exp(logits - logits.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)
        value = (probabilities * outputs["q"]).sum(1, keepdims=True)
        choice = super().choose({"policy": logits, "value": value}, None, draw)
        return {**choice, "behaviour": probabilities}


class GaussianAcerHead(PolicyHead):
    """A Gaussian beside V, and a small network for the advantage of any action.

    That network's first layer adds the tower's `context` output to a projection of the action.
    """

    def __init__(self, actions: ActionSpec, initial_std: float) -> None:
        super().__init__(actions, initial_std)
        self.behaviour_size = 2 * actions.box_size
        self.outputs["context"] = Output(_ADVANTAGE_WIDTH, 1.0, of_critic=True)
        self.action_layer = linear(actions.box_size, _ADVANTAGE_WIDTH)
        self.advantage_layers = Dense(_ADVANTAGE_WIDTH, [1], "relu", 0.1)
        bound = torch.tensor(np.where(actions.bounded, 1, np.inf), dtype=torch.float32)
        self.bound: Tensor
        self.register_buffer("bound", bound, persistent=False)

    def choose(self, outputs: Columns, mask: Array | None, draw: Draw | None) -> Columns:
        mean = outputs["policy"]
        behaviour = np.concatenate([mean, np.broadcast_to(to_host(self.log_std), mean.shape)], 1)
        return {**super().choose(outputs, mask, draw), "behaviour": behaviour}

    def advantages(self, outputs: Mapping[str, Tensor], actions: Tensor) -> Tensor:
        """[K, N] of actions [K, N, D], clipped as for the env; up to a shift for each step."""
        hidden = outputs["context"] + self.action_layer(actions.clamp(-self.bound, self.bound))
        advantages: Tensor = self.advantage_layers(hidden.relu())
        return advantages[..., 0]


def acer_head(actions: ActionSpec, initial_std: float) -> CategoricalAcerHead | GaussianAcerHead:
    """The head for these actions."""
    if isinstance(actions.space, spaces.Discrete):
        if initial_std != 1:
            raise InputError("initial_std has no effect here: it needs Box actions")
        return CategoricalAcerHead(actions)
    if isinstance(actions.space, spaces.Box):
        return GaussianAcerHead(actions, initial_std)
    raise InputError(
        f"ACER needs a Discrete or Box action space, not {actions.space}; PPO and A2C take any"
    )
