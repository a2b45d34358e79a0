"""The built-in tasks as single Gymnasium envs: the plain twins of `dynamics`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv

from backstory.data.types import Array
from backstory.errors import InputError

TOKENS = 102
"""Tokens that an episode of RepeatAfterMe can show, its final observation included."""

Step = tuple[Any, float, bool, bool, dict[str, Any]]


def _part(box: Any, kept: slice) -> spaces.Box:
    return spaces.Box(box.low[kept], box.high[kept], dtype=np.float32)


class StatelessCartPole(CartPoleEnv):
    """CartPole-v1, observing only the cart's position and the pole's angle."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        self.observation_space = _part(self.observation_space, slice(0, 4, 2))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        observation, info = super().reset(seed=seed, options=options)
        return observation[::2].copy(), info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = super().step(action)  # type: ignore[no-untyped-call]
        return observation[::2].copy(), reward, terminated, truncated, info


class StatelessPendulum(PendulumEnv):
    """Pendulum-v1, observing only the cosine and sine of the angle."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        self.observation_space = _part(self.observation_space, slice(0, 2))

    def _get_obs(self) -> Array:
        return np.array([np.cos(self.state[0]), np.sin(self.state[0])], np.float32)


class RepeatAfterMe(gymnasium.Env[Any, Any]):
    """Shows random tokens. Naming that of `repeat_delay` steps ago earns 1, anything else -1.

    The tokens before the first count as 0. An episode terminates after 101 - delay steps.
    """

    def __init__(self, repeat_delay: int = 1, render_mode: None = None) -> None:
        whole = isinstance(repeat_delay, int | np.integer) and not isinstance(repeat_delay, bool)
        if not (whole and 0 <= repeat_delay <= 100):
            raise InputError(f"repeat_delay = {repeat_delay!r} should be a whole number, 0 to 100")
        if render_mode is not None:
            raise InputError("RepeatAfterMe has nothing to render")
        self.delay = int(repeat_delay)
        self.observation_space = spaces.Discrete(2)
        self.action_space = spaces.Discrete(2)
        self._tokens: list[int] = []
        self._time = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._tokens = [int(draw < 0.5) for draw in self.np_random.random(TOKENS)]
        self._time = 0
        return self._tokens[0], {}

    def step(self, action: Any) -> Step:
        wanted = self._tokens[self._time - self.delay] if self._time >= self.delay else 0
        self._time += 1
        terminated = self._time + self.delay >= TOKENS - 1
        return self._tokens[self._time], 1.0 if action == wanted else -1.0, terminated, False, {}
