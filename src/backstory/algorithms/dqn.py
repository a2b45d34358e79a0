"""Q-learning from replayed windows: DQN (Mnih et al. 2015) and R2D2 (Kapturowski et al. 2019)."""

import numpy as np
import torch
from torch import Tensor

from backstory.algorithms.learner import Means
from backstory.algorithms.off_policy import Follower, ReplayLearner
from backstory.algorithms.playback import Playback
from backstory.data.replay.windows import Windows
from backstory.data.returns import rescale, unscale
from backstory.data.types import Array
from backstory.policy.devices import to_device, to_host
from backstory.policy.policy import Policy
from backstory.policy.q_head import QHead
from backstory.settings import DQN


class DqnLearner(ReplayLearner):
    """The squared error of n-step targets. R2D2 differs from DQN only in its defaults."""

    _settings: DQN

    def __init__(self, settings: DQN, policy: Policy, round_steps: int, exact_rounds: bool) -> None:
        super().__init__(settings, policy, round_steps, exact_rounds)
        assert isinstance(policy.head, QHead)
        self._head, self._online, self._target = (
            policy.head,
            policy.network,
            Follower(policy.network, policy.twin().network),
        )
        self._followers = [self._target]
        self._means = Means("value_loss", "q_mean")

    def losses(self, windows: Windows) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        playback = Playback(self._policy, windows)
        actions = windows.outputs["action"][windows.steps].astype(np.int64)
        q = self._head.q(playback.outputs(self._online, windows.steps))
        taken = q.gather(1, to_device(actions, q.device))[:, 0]
        errors = taken - self._targets(windows, playback)
        losses = errors.square()
        return losses, errors, {"value_loss": losses.detach(), "q_mean": taken.detach()}

    @torch.no_grad()
    def _targets(self, windows: Windows, playback: Playback) -> Tensor:
        """[N] the n rewards, plus the target network's Q of the best action after them."""
        s, head, returns = self._settings, self._head, self._returns(windows, self._settings.n_step)
        target = playback.outputs(self._target.module, returns.rows)
        chooser = playback.outputs(self._online, returns.rows) if s.double_q else target
        value = head.q(target).gather(1, head.greedy(chooser, chooser.get("mask")))[:, 0]
        earned, discounts = (to_device(column, value.device) for column in returns[:2])
        if s.rescale_values:
            return rescale(earned.addcmul(discounts, unscale(value)))
        return earned.addcmul(discounts, value)

    def _after_updates(self, before: int, after: int) -> None:
        if self.counters.updates and self._schedule.updates_target(before, after):
            self._target.move(self._settings.target_update_rate)
            self.counters.target_updates += 1

    def gaps(self, windows: Windows) -> Array:
        q = self._head.q(Playback(self._policy, windows).outputs(self._online, windows.steps))
        return np.asarray(np.abs(to_host(q) - windows.outputs["behaviour"][windows.steps]).max(1))

    def report(self) -> dict[str, float | None]:
        return {**super().report(), "epsilon": self._head.exploration.base(self._env_steps)}
