"""Gathers fragments until they make an on-policy batch."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from backstory.data.steps import Steps
from backstory.data.types import Tree
from backstory.errors import RunError


class Batcher:
    """Holds steps until there are `batch_steps`; with `whole_episodes`, of ended episodes only."""

    def __init__(self, batch_steps: int, whole_episodes: bool, max_held_len: int) -> None:
        self._batch_steps = batch_steps
        self._whole_episodes = whole_episodes
        self._max_held_len = max_held_len
        self._parts: list[Steps] = []
        self._open: dict[int, int] = {}  # steps held of each unfinished episode
        self.pending_steps = 0

    @property
    def ready(self) -> bool:
        """Whether `take` would give a full batch."""
        return self.pending_steps - sum(self._open.values()) >= self._batch_steps

    def add(self, steps: Steps) -> None:
        """Take more fragments. Those of one episode must arrive in order."""
        self._parts.append(steps)
        self.pending_steps += len(steps)
        if not self._whole_episodes:
            return
        columns = (steps.episode, steps.env, steps.lengths, steps.ended)
        for episode, env, length, ended in zip(*(c.tolist() for c in columns), strict=True):
            held = self._open.pop(episode, 0) + length
            if held > self._max_held_len:
                raise RunError(
                    f"env {env} has an episode of more than max_held_len = {self._max_held_len:,} "
                    "steps, which complete_episodes must hold whole. Give the env a time limit, "
                    "use truncate_episodes, or raise max_held_len."
                )
            if not ended:
                self._open[episode] = held

    def truncate(self, episodes: Collection[int] | None) -> None:
        """Release episodes (None: all) that will never go on, as if they had been truncated."""
        gone = [e for e in list(self._open) if episodes is None or e in episodes]
        if gone:
            steps = Steps.concatenate(self._parts).joined()
            self._parts = [replace(steps, truncated=steps.truncated | np.isin(steps.episode, gone))]
            for episode in gone:
                del self._open[episode]

    def take(self) -> Steps:
        """The batch, with the fragments of each episode joined."""
        steps = Steps.concatenate(self._parts).joined()
        held = np.isin(steps.episode, list(self._open))
        self._parts = [steps.select(held)] if held.any() else []
        self.pending_steps = sum(map(len, self._parts))
        return steps.select(~held) if held.any() else steps

    def state(self) -> Tree:
        """What is held, for a checkpoint."""
        return {"held": [Steps.concatenate(self._parts).to_tree()] if self._parts else []}

    def restore(self, state: Tree) -> None:
        """Take back what `state` gave."""
        for tree in state["held"]:
            self.add(Steps.from_tree(tree))


def without_stale(steps: Steps, oldest_version: int) -> Steps:
    """`steps` less those chosen by older weights. Versions never fall along an episode."""
    stale = steps.outputs["version"] < oldest_version
    stale[steps.bootstrap_rows] = False
    if not stale.any():
        return steps
    skip = np.add.reduceat(stale.astype(np.int64), steps.first_rows)
    kept = skip < steps.lengths
    return steps.select(kept, skip[kept])
