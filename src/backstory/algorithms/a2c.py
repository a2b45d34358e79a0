"""Synchronous advantage actor-critic (Mnih et al. 2016)."""

from torch import Tensor

from backstory.algorithms.on_policy import OnPolicyLearner, Replayed, Targets


class A2cLearner(OnPolicyLearner):
    """The plain policy gradient."""

    def losses(self, now: Replayed, targets: Targets) -> tuple[Tensor, Tensor]:
        return -now.log_prob * targets.advantage, (now.value - targets.value_target).square()
