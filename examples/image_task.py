"""Learning from pixels: catch a ball that is seen only as it starts to fall.

python examples/image_task.py
"""

import gymnasium
import numpy as np
from gymnasium import spaces

import backstory

SIZE, VISIBLE_LEN = 7, 2


class BlindCatch(gymnasium.Env):
    """A red ball falls down one column, and vanishes after two frames. A green paddle on the
    bottom row moves left, stays or moves right. A catch earns 1; random play gets one in seven.
    """

    # A uint8 image, with channels first or last, gets a CNN that fits its size.
    observation_space = spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8)
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, int(self.np_random.integers(SIZE)), SIZE // 2
        return self.observe(), {}

    def observe(self):
        image = np.zeros((SIZE, SIZE, 3), np.uint8)
        image[-1, self.paddle, 1] = 255
        if self.row < VISIBLE_LEN:
            image[self.row, self.column, 0] = 255
        return image

    def step(self, action):
        self.row += 1
        self.paddle = min(max(self.paddle + int(action), 0), SIZE - 1)
        landed = self.row == SIZE - 1
        return self.observe(), float(landed and self.paddle == self.column), landed, False, {}


SETTINGS = backstory.PPO(
    env=BlindCatch, memory="lstm", report_steps=6_000, stop_return=0.95, max_steps=200_000
)


def main(settings=SETTINGS):
    with backstory.Trainer(settings, callbacks=[show]) as trainer:
        trainer.run()
    result = backstory.evaluate(trainer.policy, BlindCatch, episodes=200)
    print(f"Evaluation: caught {result.mean:.0%} of the balls")


def show(trainer, report):
    print(f"{report['env_steps']:>8,} steps, mean return {report['return_mean']:.2f}")


if __name__ == "__main__":
    main()
