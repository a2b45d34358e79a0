"""Settings of the algorithms that learn from replay."""

from typing import ClassVar

from backstory.settings.base import Settings
from backstory.settings.on_policy import ActorCritic


class DQN(Settings):
    """Deep Q-learning (Mnih et al. 2015)."""

    algo: ClassVar[str] = "dqn"


class R2D2(DQN):
    """Recurrent replay DQN (Kapturowski et al. 2019)."""

    algo: ClassVar[str] = "r2d2"


class ACER(ActorCritic):
    """Actor-critic with experience replay (Wang et al. 2017)."""

    algo: ClassVar[str] = "acer"
