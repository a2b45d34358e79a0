"""A model of your own, a ReLU layer of 64 and then an LSTM of 256, balances a pole.

The env hides both velocities, so the LSTM has to infer them.

    python examples/custom_model.py
    backstory check --env StatelessCartPole --encoder '[]' --memory examples.custom_model:ReluLstm
"""

import torch
from torch import nn

import backstory


class ReluLstm(backstory.Memory):
    """It never sees an episode's end or a mask: Backstory cuts sequences so that it need not."""

    def __init__(self, input_size, hidden_size=64, lstm_size=256):
        super().__init__()
        self.hidden = nn.Linear(input_size, hidden_size)
        self.lstm = nn.LSTM(hidden_size, lstm_size)
        self.output_size = lstm_size

    def initial_state(self, n):
        return torch.zeros(n, self.output_size), torch.zeros(n, self.output_size)

    def forward(self, x, state):
        # x is [T, S, F]. torch's LSTM wants a first axis for its layers on the state.
        h, c = state
        y, (h, c) = self.lstm(self.hidden(x).relu(), (h[None], c[None]))
        return y, (h[0], c[0])


SETTINGS = backstory.PPO(
    env="StatelessCartPole",
    encoder=[],  # no built-in layers: the memory gets the normalised observation
    memory=ReluLstm,
    seq_len=16,
    report_steps=20_000,
    stop_return=475,
    max_steps=500_000,
)


def main(settings=SETTINGS):
    with backstory.Trainer(settings, callbacks=[show]) as trainer:
        trainer.run()
    result = backstory.evaluate(trainer.policy, settings.env, episodes=20)
    print(f"Evaluation: {result.mean:.0f} of 500")


def show(trainer, report):
    print(f"{report['env_steps']:>8,} steps, mean return {report['return_mean'] or 0:.0f}")


if __name__ == "__main__":
    main()
