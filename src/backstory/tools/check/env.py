"""Plays an env with random legal actions, and checks what it returns."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from backstory.data.actions import ActionSpec
from backstory.data.observations import ObservationSpec
from backstory.data.ragged import starts_of
from backstory.data.types import Array, Columns
from backstory.envs.building import Recipe
from backstory.tools.check.findings import Finding, all_passed, judge, raised
from backstory.tools.check.values import Inspector

_MOST_STEPS, _MOST_SECONDS, _MOST_EPISODES = 2000, 10.0, 50
_REPLAYED_STEPS, _KEPT_OBSERVATIONS = 200, 256

_NEW_API = (
    "reset(seed=...) should return (observation, info), and step should return "
    "(observation, reward, terminated, truncated, info), where info is a dict."
)

Move = int | Array
"""A seed to reset with, or an action row to step with."""
Record = tuple[Columns, float, bool, bool]


class _BrokenError(Exception):
    """The env cannot be played any further."""


class EnvCheck:
    """Owns the copies of an env that it builds.

    Attributes:
        seen: some of the sound observations, each as columns of one row.
    """

    def __init__(self, recipe: Recipe, ignore_keys: Sequence[str]) -> None:
        self._recipe, self._ignore_keys = recipe, ignore_keys
        self._envs = [recipe.build()]
        self.seen: list[Columns] = []

    def spaces(self) -> list[Any]:
        """The observation space and the action space."""
        return [self._envs[0].observation_space, self._envs[0].action_space]

    def close(self) -> None:
        """Close every copy."""
        for env in self._envs:
            with suppress(Exception):
                env.close()

    def run(self, seed: int) -> list[Finding]:
        """Play, and then replay to test the seeding."""
        self._observations = ObservationSpec(self.spaces()[0], self._ignore_keys)
        self._actions = ActionSpec(self.spaces()[1])
        self._inspector = Inspector(self._observations, self._actions)
        self._moves: list[Move] = []
        self._records: list[Record] = []
        try:
            played = self._play(np.random.default_rng(seed))
        except _BrokenError as error:
            findings = [
                finding for finding in self._inspector.findings() if finding.verdict != "ok"
            ]
            return [Finding("running", "FAIL", str(error)), *findings]
        findings = [played, *self._inspector.findings()]
        if self._inspector.readable:
            try:
                findings += self._compare_copies()
            except _BrokenError as error:
                findings.append(Finding("seeding", "FAIL", f"In a replay: {error}"))
        return findings

    def _call(self, env: Any, move: Move, where: str) -> tuple[Any, Any, Any, Any]:
        """The observation, reward, terminated and truncated that follow a move."""
        try:
            if isinstance(move, int):
                result, count = env.reset(seed=move), 2
            else:
                # The same types as in training.
                single = (
                    self._actions.to_env if self._actions._is_discrete else self._actions.to_list
                )
                result, count = env.step(single(move[None])[0]), 5
        except Exception as error:
            old = any(sign in str(error) for sign in ("argument 'seed'", "values to unpack"))
            raise _BrokenError(
                f"It fails {where}: {raised(error)}" + f" {_NEW_API}" * old
            ) from None
        fits = isinstance(result, tuple | list) and len(result) == count
        if not (fits and isinstance(result[-1], Mapping | None)):
            raise _BrokenError(f"It returns {result!r:.60} {where}. {_NEW_API}")
        return (result[0], 0.0, False, False) if count == 2 else tuple(result[:4])

    def _play(self, random: np.random.Generator) -> Finding:
        deadline, steps, episodes, step = time.monotonic() + _MOST_SECONDS, 0, 0, 0
        move: Move = int(random.integers(2**31))
        while steps < _MOST_STEPS and episodes < _MOST_EPISODES:
            step = 0 if isinstance(move, int) else step + 1
            steps += step > 0
            where = f"{f'at step {step}' if step else 'in the reset'} of episode {episodes + 1}"
            record = self._inspector.inspect(*self._call(self._envs[0], move, where), where)
            if record is None:
                break
            if len(self._moves) < _REPLAYED_STEPS:
                self._moves.append(move)
                self._records.append(record)
            columns, _, terminated, truncated = record
            if len(self.seen) < _KEPT_OBSERVATIONS and not self._observations.find_fault(columns):
                self.seen.append(columns)
            if terminated or truncated:
                episodes, move = episodes + 1, int(random.integers(2**31))
            elif (action := self._random_action(columns, random)) is not None:
                move = action
            else:
                break
            if time.monotonic() > deadline:
                break
        if episodes or not all_passed(self._inspector.findings()):
            return Finding("running", "ok", f"{steps:,} random steps; {episodes} episodes ended.")
        text = f"No episode ended in {steps:,} random steps. If none can, no return is reported."
        return Finding("running", "note", text)

    def _random_action(self, columns: Columns, random: np.random.Generator) -> Array | None:
        """A legal action row, or None if there is none."""
        actions, legal = self._actions, self._inspector.legal(columns)
        options = [np.flatnonzero(part) for part in np.split(legal, starts_of(actions.sizes)[1:])]
        options = options[: actions.choices]
        if not all(map(len, options)):
            return None
        chosen = [some[random.integers(len(some))] for some in options]
        # A little beyond the bounds, since a policy's clipped actions often lie on them.
        return np.array([*chosen, *random.uniform(-1.2, 1.2, actions.box_size)], np.float32)

    def _replay(self, env: Any) -> Iterator[str | None]:
        """Repeats the first moves. After each, it yields what differs from the first time."""
        step = 0
        for move, (columns, *rest) in zip(self._moves, self._records, strict=True):
            step = 0 if isinstance(move, int) else step + 1
            where = f"at step {step}" if step else "in reset"
            observation, *now = self._call(env, move, where)
            try:
                again = self._observations.columns(observation)
            except ValueError as error:
                raise _BrokenError(f"{error}, {where}.") from None
            pairs: list[tuple[str, Any, Any]] = [
                (name, columns[name], again[name]) for name in columns
            ]
            pairs += zip(("the reward", "terminated", "truncated"), rest, now, strict=True)
            changed = (name for name, a, b in pairs if not np.array_equal(a, b, equal_nan=True))
            yield next((f"{name} differs {where}" for name in changed), None)

    def _compare_copies(self) -> list[Finding]:
        first = self._envs[0]
        self._envs.append(second := self._recipe.build())
        if getattr(first, "unwrapped", first) is getattr(second, "unwrapped", second):
            return [Finding("copies", "FAIL", "Each call returns the same env. Make a new one.")]
        if (second.observation_space, second.action_space) != tuple(self.spaces()):
            return [Finding("copies", "FAIL", "Two copies have different spaces. They must agree.")]

        fault = None
        if difference := next(filter(None, self._replay(second)), None):
            fault = (
                f"Two copies with the same seed and actions disagree: {difference}. Runs could be "
                "neither repeated nor resumed exactly. Call super().reset(seed=seed) in reset, "
                "and draw only from self.np_random."
            )
        elif difference := next(filter(None, self._replay(first)), None):
            fault = (
                f"A used env does not repeat an episode from its seed: {difference}. Either reset "
                "ignores its seed, or it leaves something of the last episode. If that is meant, "
                "as in a curriculum, training works but cannot be resumed exactly."
            )
        findings = [judge("seeding", fault, "The same seed and actions give the same episode.")]
        if fault is None:
            difference = self._disturbance(first, second)
            fault = difference and (
                f"Playing one copy changes another: {difference}. Keep an env's state on self, "
                "not on its class or module, and use self.np_random, not a global generator."
            )
            findings.append(judge("copies", fault, "Two copies do not affect each other."))
        return findings

    def _disturbance(self, first: Any, second: Any) -> str | None:
        """Replays on both copies in turns, with one of them a few moves ahead."""
        ahead, behind = self._replay(first), self._replay(second)
        for _ in range(min(3, len(self._moves) // 2)):
            next(ahead)
        for differences in zip(behind, ahead, strict=False):
            if any(differences):
                return next(filter(None, differences))
        return None
