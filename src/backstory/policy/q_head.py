"""The head of DQN and R2D2: a Q-value for each action, and epsilon-greedy choice."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from backstory.data.actions import ActionSpec
from backstory.data.returns import Values, unscale
from backstory.data.types import Array, Columns
from backstory.errors import InputError
from backstory.kernels.jit import kernel
from backstory.policy.heads import Draw, Head, Output
from backstory.settings import DQN


class Exploration(NamedTuple):
    """The chance of a random action: the `epsilon_` settings, and the envs over all workers."""

    start: float
    end: float
    decay_steps: int
    spread: float
    envs: int

    @classmethod
    def of(cls, s: DQN) -> Self:
        """What the settings state."""
        envs = s.num_envs * max(1, getattr(s, "num_workers", 0))
        return cls(s.epsilon_start, s.epsilon_end, s.epsilon_decay_steps, s.epsilon_spread, envs)

    def base(self, env_steps: int) -> float:
        """Env 0's epsilon."""
        return self.end + (self.start - self.end) * max(0.0, 1 - env_steps / self.decay_steps)

    def epsilons(self, envs: Array, env_steps: int | None) -> Array:
        """[n] each env's epsilon. Outside training it is the least that any env ends with."""
        if env_steps is None:
            return np.full(len(envs), self.end ** (1 + self.spread))
        if self.spread == 0:
            return np.full(len(envs), self.base(env_steps))
        # A server has more slots than `num_envs`; they go round the same ladder.
        rungs = envs % self.envs / max(1, self.envs - 1)
        return np.asarray(self.base(env_steps) ** (1 + self.spread * rungs))


class QHead(Head):
    """A step records every Q-value as `behaviour`, and the best, in units of return, as `value`."""

    def __init__(
        self, actions: ActionSpec, dueling: bool, rescaled: bool, exploration: Exploration
    ) -> None:
        super().__init__()
        if not isinstance(actions.space, spaces.Discrete):
            raise InputError(
                f"DQN and R2D2 need a Discrete action space, not {actions.space}; "
                "PPO and A2C take any, and ACER also takes a Box"
            )
        self.exploration, self._rescaled = exploration, rescaled
        # Small first values keep the early targets near the rewards.
        self.outputs = {"q": Output(actions.options, 0.1)}
        if dueling:
            self.outputs["value"] = Output(1, 0.1)

    def q(self, outputs: Mapping[str, Values]) -> Values:
        """[N, options], from arrays or tensors. A dueling head centres `q` on `value`."""
        q = outputs["q"]
        if "value" in outputs:
            q = q + (outputs["value"] - q.sum(1)[:, None] / q.shape[1])
        return q

    def choose(self, outputs: Columns, mask: Array | None, draw: Draw | None) -> Columns:
        q = self.q(outputs)
        if draw is None:
            epsilons, noise = np.zeros(len(q)), np.zeros((len(q), 2))
        else:
            epsilons, noise = self.exploration.epsilons(draw.envs, draw.env_steps), draw.uniforms(2)
        legal = np.ones(q.shape, bool) if mask is None else mask
        action, log_prob, best = _epsilon_greedy(q, legal, epsilons, noise)
        value = unscale(best) if self._rescaled else best
        return {"action": action, "log_prob": log_prob, "value": value, "behaviour": q}

    def greedy(self, outputs: Mapping[str, Tensor], mask: Tensor | None) -> Tensor:
        """[N, 1] the index of the best legal action."""
        q = outputs["q"]  # a dueling head shifts all actions alike
        return (q if mask is None else torch.where(mask, q, -math.inf)).argmax(1, keepdim=True)

    def best(self, outputs: Mapping[str, Tensor], mask: Tensor | None) -> Tensor:
        return self.greedy(outputs, mask).float()


@kernel
def _epsilon_greedy(
    q: Array, legal: Array, epsilons: Array, noise: Array
) -> tuple[Array, Array, Array]:
    """Action rows [n, 1], their log-probabilities, and the best legal Q; NaN if any Q is not finite."""
    actions = np.empty((len(q), 1), np.float32)
    log_probs, values = np.empty(len(q), np.float32), np.empty(len(q), np.float32)
    for row in range(len(q)):
        best, count, finite = -1, 0, True
        for option in range(q.shape[1]):
            finite = finite and math.isfinite(q[row, option])
            if legal[row, option]:
                count += 1
                if best < 0 or q[row, option] > q[row, best]:
                    best = option
        chosen, epsilon = best, epsilons[row]
        if noise[row, 0] < epsilon:
            skip = int(noise[row, 1] * count)
            for option in range(q.shape[1]):
                if legal[row, option]:
                    chosen = option if skip == 0 else chosen
                    skip -= 1
        actions[row, 0] = chosen
        log_probs[row] = math.log(epsilon / count + (1 - epsilon) * (chosen == best))
        values[row] = q[row, best] if finite else np.nan
    return actions, log_probs, values
