"""PPO and A2C learn, and what they learn of the past comes from the memory."""

import numpy as np
import pytest
from core_toys import MEMORIES, Elman, Script, box

import backstory

QUICK = {"threads": 1, "device": "cpu", "memory_size": 32, "encoder": [16], "gamma": 0.5}
REPEAT = {"env": "RepeatAfterMe", "env_kwargs": {"repeat_delay": 2}, "lr": 1e-2, **QUICK}


def train(settings):
    with backstory.Trainer(settings) as trainer:
        return trainer.run(), trainer.policy


@pytest.mark.parametrize("memory", [name for name in MEMORIES if name != "none"])
def test_ppo_learns_to_repeat_with_any_memory(memory):
    changes = {"attention": {"attention_len": 4, "lr": 3e-3}, "custom": {"memory": Elman}}
    chosen = REPEAT | {"memory": memory} | changes.get(memory, {})
    report, _ = train(backstory.PPO(max_steps=60_000, stop_return=90, **chosen))
    assert report["return_mean"] >= 90


def test_ppo_cannot_repeat_without_memory():
    report, _ = train(backstory.PPO(memory="none", max_steps=40_000, **REPEAT))
    assert report["return_mean"] < 10


def test_a2c_learns_to_repeat():
    report, _ = train(backstory.A2C(max_steps=100_000, stop_return=90, **REPEAT))
    assert report["return_mean"] >= 90


class Echo(Script):
    """Shows -1 or 1, then 0. The best second action is 15 + 3 times what was shown."""

    action_space = box(1, low=10, high=20)

    def reset(self, *, seed=None, options=None):
        self.cue = 1 if self.episode % 2 else -1
        self.length, self.show = 2, lambda episode, step: 0 if step else self.cue
        return super().reset()

    def step(self, action):
        self.pay = lambda episode, step: -step * abs(float(action[0]) - 15 - 3 * self.cue)
        return super().step(action)


def test_box_actions_learn_from_memory():
    chosen = QUICK | {"gamma": 1, "lr": 1e-2, "rollout_len": 32, "minibatch_steps": 128}
    _, policy = train(backstory.PPO(env=Echo, max_steps=10_000, **chosen))
    agent = policy.agent(n=2)
    agent.act([[-1], [1]])
    np.testing.assert_allclose(agent.act([[0], [0]]), [[12], [18]], atol=0.5)
