"""Steps single envs one after another, in this process."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from backstory.data.actions import ActionSpec
from backstory.data.observations import ObservationSpec
from backstory.data.spaces import pick
from backstory.data.types import Array, Columns
from backstory.envs.building import Recipe, cause_of
from backstory.envs.pooled import Stepped
from backstory.errors import BackstoryError, BackstoryWarning, InputError, RunError

SUCCESS_KEYS = ("is_success", "success")

_OLD_API = (
    "follows the old gym API. reset(seed=...) should return (observation, info), and step should "
    "return (observation, reward, terminated, truncated, info)"
)
_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})


class LocalPool:
    """A `Pool` of the envs with these `indices`, all built from one recipe."""

    def __init__(self, recipe: Recipe, indices: range, ignore_keys: Sequence[str]) -> None:
        self._envs: dict[int, Any] = {}
        try:
            self._build(recipe, indices, ignore_keys)
        except BaseException:
            self.close()
            raise
        # For messages: an env's step is the pool's count, less the count at its last reset.
        self._calls = 0
        self._began = dict.fromkeys(indices, 0)

    def _build(self, recipe: Recipe, indices: range, ignore_keys: Sequence[str]) -> None:
        seen = set()
        for index in indices:
            env = recipe.build()
            if (identity := id(getattr(env, "unwrapped", env))) in seen:
                raise InputError(
                    f"env: {recipe.name} returned the same env twice; it should make a new one"
                )
            seen.add(identity)
            self._envs[index] = env
            observations = ObservationSpec(env.observation_space, ignore_keys)
            if index == indices[0]:
                self.observations, self.actions = observations, ActionSpec(env.action_space)
            require_same_spaces(
                index,
                (observations.space, env.action_space),
                (self.observations.space, self.actions.space),
            )

    def reset(self, which: list[int], seeds: list[int]) -> Columns:
        columns = self.observations.empty(len(which))
        for row, (index, seed) in enumerate(zip(which, seeds, strict=True)):
            self._began[index] = self._calls
            try:
                result = self._envs[index].reset(seed=seed)
                if not (isinstance(result, tuple) and len(result) == 2 and _is_info(result[1])):
                    raise _OldApiError
                self._write(result[0], columns, row)
            except Exception as error:
                raise _failure(index, "in reset", error) from error
        return columns

    def step(self, which: list[int], actions: Array) -> Stepped:
        count, envs = len(which), self._envs
        columns, rewards = self.observations.empty(count), np.empty(count)
        terminations, truncations = np.zeros(count, np.bool_), np.zeros(count, np.bool_)
        success: dict[int, float] = {}
        # One array in the right form is the common case, and is spared a call.
        leaf = self.observations.leaves[0]
        plain = None if leaf.path else np.ndarray
        shape, dtype, column = leaf.shape, leaf.dtype, columns[leaf.name]
        self._calls += 1
        for row, action in enumerate(self.actions.to_list(actions)):
            index = which[row]
            try:
                observation, reward, terminated, truncated, info = envs[index].step(action)
                # It is copied at once, since envs may share and reuse their arrays.
                if (
                    type(observation) is plain
                    and observation.shape == shape
                    and observation.dtype is dtype
                ):
                    column[row] = observation
                else:
                    self._write(observation, columns, row)
                rewards[row] = reward if type(reward) in _NUMBERS else _number(reward)
                if terminated or truncated:
                    terminations[row], truncations[row] = bool(terminated), bool(truncated)
                    if (value := read_success(info)) is not None:
                        success[index] = value
            except Exception as error:
                step = self._calls - self._began[index]
                raise _failure(index, f"at step {step} of its episode", error) from error
        return Stepped(columns, rewards, terminations, truncations, success)

    def close(self) -> None:
        while self._envs:
            index, env = self._envs.popitem()
            try:
                getattr(env, "close", lambda: None)()
            except Exception as error:
                message = f"env {index} failed to close ({cause_of(error)})"
                warnings.warn(message, BackstoryWarning, stacklevel=2)

    def _write(self, observation: Any, columns: Columns, row: int) -> None:
        for leaf in self.observations.leaves:
            try:
                value = np.asarray(pick(observation, leaf.path))
            except (LookupError, TypeError, ValueError):
                break
            if value.shape != leaf.shape or value.dtype != leaf.dtype:
                break
            columns[leaf.name][row] = value
        else:
            return
        # This casts what can be cast, and explains what cannot.
        for name, value in self.observations.columns(observation).items():
            columns[name][row] = value[0]


def require_same_spaces(index: int, spaces: tuple[Any, Any], first: tuple[Any, Any]) -> None:
    """Refuse an env whose observation and action `spaces` are not those of the first."""
    for kind, space, wanted in zip(("observation", "action"), spaces, first, strict=True):
        if space != wanted:
            raise InputError(f"env {index} has the {kind} space {space}, but env 0 has {wanted}")


def read_success(info: Any) -> float | None:
    """Whether, or how far, the last `info` of an episode calls it a success."""
    for key in SUCCESS_KEYS if isinstance(info, Mapping) else ():
        if key in info:
            try:
                value = np.asarray(info[key])
            except ValueError:
                continue
            if value.size == 1 and value.dtype.kind in "biuf" and np.isfinite(value).all():
                return float(value.item())
    return None


class _OldApiError(Exception):
    """reset did not return an observation and an info."""


def _is_info(value: Any) -> bool:
    return value is None or isinstance(value, Mapping)


def _number(reward: Any) -> Array:
    value = np.asarray(reward)
    if value.shape != () or value.dtype.kind not in "biuf":
        raise InputError(f"the reward is {reward!r:.80}, but should be one number")
    return value


def _failure(index: int, where: str, error: Exception) -> BackstoryError:
    # The text also finds an old env under wrappers, which trip over it before we can.
    signs = ("values to unpack (expected 5, got 4)", "reset() got an unexpected keyword argument")
    if isinstance(error, _OldApiError) or any(sign in str(error) for sign in signs):
        return InputError(f"env {index} {_OLD_API}")
    cause = str(error) if isinstance(error, InputError) else cause_of(error)
    return RunError(f"env {index} failed {where}: {cause}")
