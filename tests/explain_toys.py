"""An env whose episode lengths are known, and a memory that records what it is given."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import backstory


class Corridor(gymnasium.Env):
    """Episodes of `length` steps or, if that is None, of 1 to 20."""

    observation_space = spaces.Box(-1, 1, (3,), np.float32)

    def __init__(self, length=None, box=False):
        self.length = length
        self.action_space = spaces.Box(-1, 1, (2,)) if box else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length or int(self.np_random.integers(1, 21))
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {}

    def step(self, action):
        self.left -= 1
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), 1.0, self.left == 0, False, {}


class Counting(torch.nn.Linear):
    """An encoder that appends the shape of what it takes to `calls`."""

    calls: list = []  # noqa: RUF012

    def __init__(self, space):
        super().__init__(int(np.prod(space.shape)), 5)

    def forward(self, observation):
        Counting.calls.append(list(observation.shape))
        return super().forward(observation.flatten(1))


class Recording(backstory.Memory):
    """Appends the shapes of x and of the state to `calls`."""

    calls: list = []  # noqa: RUF012

    def __init__(self, input_size, cell_size=4):
        super().__init__()
        self.output_size = cell_size
        self.layer = torch.nn.Linear(input_size, cell_size)

    def initial_state(self, n):
        return (torch.zeros(n, self.output_size),)

    def forward(self, x, state):
        Recording.calls.append((list(x.shape), list(state[0].shape)))
        y = state[0] + self.layer(x).tanh().cumsum(0) / 20
        return y, (y[-1],)
