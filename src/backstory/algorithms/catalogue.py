"""The learner of each algorithm."""

from collections.abc import Callable

from backstory.algorithms.a2c import A2cLearner
from backstory.algorithms.acer import AcerLearner
from backstory.algorithms.dqn_compiled import dqn_learner
from backstory.algorithms.learner import Learner
from backstory.algorithms.ppo import PpoLearner

LEARNERS: dict[str, Callable[..., Learner]] = {
    "ppo": PpoLearner,
    "a2c": A2cLearner,
    "dqn": dqn_learner,
    "r2d2": dqn_learner,
    "acer": AcerLearner,
}
"""By `algo`. Each takes the settings, the policy, `round_steps` and `exact_rounds`."""
