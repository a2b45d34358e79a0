"""What the policy is shown at a step: the observation, and what it asked to keep of the past."""

from dataclasses import dataclass

import numpy as np

from backstory.data.observations import ObservationSpec
from backstory.data.types import Array, Columns


@dataclass(frozen=True)
class History:
    """Builds the `inputs` that `Steps` describes, for n episodes at once."""

    observations: ObservationSpec
    action_width: int
    frame_stack: int
    prev_action: bool
    prev_reward: bool

    @property
    def stacked(self) -> list[str]:
        """The columns that hold several frames."""
        leaves = self.observations.leaves if self.frame_stack > 1 else []
        return [leaf.name for leaf in leaves if leaf.kind != "mask"]

    def first(self, observation: Columns) -> Columns:
        """The inputs at an episode's first step."""
        inputs = dict(observation)
        count = len(observation[self.observations.leaves[0].name])
        for name in self.stacked:
            inputs[name] = observation[name][:, None].repeat(self.frame_stack, 1)
        if self.prev_action:
            inputs["prev_action"] = np.full((count, self.action_width), np.nan, np.float32)
        if self.prev_reward:
            inputs["prev_reward"] = np.zeros(count, np.float32)
        return inputs

    def following(
        self, before: Columns, observation: Columns, action: Array, reward: Array
    ) -> Columns:
        """The inputs one step after `before`, of which only the `stacked` columns are read."""
        inputs = dict(observation)
        for name in self.stacked:
            inputs[name] = np.concatenate([before[name][:, 1:], observation[name][:, None]], 1)
        if self.prev_action:
            inputs["prev_action"] = action
        if self.prev_reward:
            inputs["prev_reward"] = reward.astype(np.float32)
        return inputs
