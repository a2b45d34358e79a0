"""Action masks and memory together: remember the prizes, then pick the best door that opens.

python examples/masks_with_memory.py
"""

import gymnasium
import numpy as np
from gymnasium import spaces

import backstory

DOORS, CORRIDOR_LEN = 4, 3
WALK = DOORS


class Doors(gymnasium.Env):
    """The first observation shows the prize behind each door. A corridor follows, where the only
    legal action is to walk. At its end two doors are open, and the better one earns 1.

    Without memory the best mean return is 0.5.
    """

    # The key `action_mask` is reserved: 1 marks a legal action. The network does not see it.
    observation_space = spaces.Dict(
        prizes=spaces.Box(0, DOORS, (DOORS,)), action_mask=spaces.MultiBinary(DOORS + 1)
    )
    action_space = spaces.Discrete(DOORS + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prizes = 1 + self.np_random.permutation(DOORS).astype(np.float32)
        self.open = self.np_random.choice(DOORS, 2, replace=False)
        self.time = 0
        return self.observe(), {}

    def legal(self):
        return self.open if self.time == CORRIDOR_LEN else [WALK]

    def observe(self):
        mask = np.zeros(DOORS + 1, np.int8)
        mask[self.legal()] = 1
        return {"prizes": self.prizes * (self.time == 0), "action_mask": mask}

    def step(self, action):
        if action not in self.legal():
            raise ValueError(f"action {action} is illegal")
        self.time += 1
        won = action != WALK and self.prizes[action] == self.prizes[self.open].max()
        return self.observe(), float(won), bool(action != WALK), False, {}


SETTINGS = backstory.PPO(env=Doors, memory="gru", report_steps=10_000, max_steps=60_000)


def main(settings=SETTINGS):
    with backstory.Trainer(settings, callbacks=[show]) as trainer:
        trainer.run()
    result = backstory.evaluate(trainer.policy, Doors, episodes=200)
    print(f"Evaluation: the better door in {result.mean:.0%} of episodes")


def show(trainer, report):
    print(f"{report['env_steps']:>8,} steps, mean return {report['return_mean']:.2f}")


if __name__ == "__main__":
    main()
