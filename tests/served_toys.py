"""A memory that a test can steer from outside the server's process."""

import time
from pathlib import Path

import torch

import backstory


class Counting(backstory.Memory):
    """Counts steps from 0.5. Files in the working folder make the learner wait, or fail."""

    def __init__(self, input_size, **_):
        super().__init__()
        self.output_size = input_size

    def initial_state(self, n):
        return (torch.full((n, 1), 0.5),)

    def forward(self, x, state):
        if torch.is_grad_enabled():
            while Path("hold-the-learner").exists():
                time.sleep(0.02)
            if Path("break-the-learner").exists():
                raise ArithmeticError("the learner was told to break")
        counts = state[0] + torch.arange(len(x))[:, None, None]
        return x + counts.sin(), (state[0] + len(x),)


class Squeamish(Counting):
    """Acts on any input, but fails to learn from a large one."""

    def forward(self, x, state):
        if torch.is_grad_enabled() and x.max() > 100:
            raise ArithmeticError("this step is too much")
        return super().forward(x, state)
