"""Memories and encoders for `check`: correct ones, and each with one planted fault."""

import torch
from torch import nn
from torch.nn import functional

from backstory import Memory

H = 8


class Lstm(Memory):
    def __init__(self, input_size, layers=1, **keywords):
        super().__init__()
        self.output_size, self.layers = H, layers
        self.rnn = nn.LSTM(input_size, H, layers, **keywords)

    def initial_state(self, n):
        return torch.zeros(n, self.layers, H), torch.zeros(n, self.layers, H)

    def forward(self, x, state):
        y, state = self.rnn(x, tuple(part.transpose(0, 1).contiguous() for part in state))
        return self.finish(y), tuple(part.transpose(0, 1) for part in state)

    def finish(self, y):
        return y


class LearnedStart(Lstm):
    def __init__(self, input_size):
        super().__init__(input_size, 2)
        self.first = nn.Parameter(torch.randn(2, H))

    def initial_state(self, n):
        return self.first.tanh().expand(n, 2, H), self.first.expand(n, 2, H)


class RingBuffer(Memory):
    """Integer state, which it changes in place."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size, self.width, self.out = H, input_size, nn.Linear(input_size, H)

    def initial_state(self, n):
        return torch.zeros(n, 4, self.width), torch.zeros(n, dtype=torch.int64)

    def forward(self, x, state):
        (ring, count), outputs = state, []
        for step in x:
            ring[torch.arange(len(step)), count % 4] = step
            count += 1
            outputs.append(self.out(ring.sum(1)))
        return torch.stack(outputs), (ring, count)


class TransposedBatchFirst(Lstm):
    def __init__(self, input_size):
        super().__init__(input_size, batch_first=True)

    def forward(self, x, state):
        y, state = super().forward(x.transpose(0, 1), state)
        return y.transpose(0, 1), state


class Chaotic(Memory):
    """Runs only in float32, and magnifies rounding."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size, self.drive = 32, nn.Linear(input_size, 32)
        self.fixed = torch.randn(32, 32)

    def initial_state(self, n):
        return (torch.zeros(n, 32),)

    def forward(self, x, state):
        (h,), outputs = state, []
        for drive in self.drive(x):
            outputs.append(h := torch.tanh(drive + h @ self.fixed))
        return torch.stack(outputs), (h,)


class RunningMean(Memory):
    """A sum in another order for every split, on a large offset."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size = input_size

    def initial_state(self, n):
        return torch.zeros(n, self.output_size), torch.zeros(n, 1, dtype=torch.int32)

    def forward(self, x, state):
        total = state[0] + (x.float() + 100).cumsum(0)
        count = state[1] + torch.arange(1, len(x) + 1, dtype=torch.int32)[:, None, None]
        return total / count, (total[-1], count[-1])


class LogSpaceScan(Memory):
    """It computes in float32 whatever it is given, and loses digits there."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size, self.gates = H, nn.Linear(input_size, 2 * H)

    def initial_state(self, n):
        return (torch.ones(n, H),)

    def forward(self, x, state):
        gate, value = self.gates(x).float().chunk(2, -1)
        decay = functional.pad(functional.logsigmoid(-gate).cumsum(0), (0, 0, 0, 0, 1, 0))
        added = functional.logsigmoid(gate) + functional.logsigmoid(value)
        terms = torch.cat([state[0].float().log()[None], added])
        h = (decay + (terms - decay).logcumsumexp(0)).exp()[1:].to(x.dtype)
        return h, (h[-1],)


class CountsCalls(Lstm):
    """It keeps something on self that makes no difference."""

    calls = 0

    def finish(self, y):
        self.calls, self.last = self.calls + 1, y
        return y


class Forgetful(Lstm):
    def forward(self, x, state):
        return x[..., :H], state


class Bidirectional(Lstm):
    def __init__(self, input_size):
        super().__init__(input_size, bidirectional=True)
        self.output_size, self.layers = 2 * H, 2


class BatchNorm(Lstm):
    def __init__(self, input_size):
        super().__init__(input_size)
        self.norm = nn.BatchNorm1d(H)

    def finish(self, y):
        return self.norm(y.flatten(0, 1)).view_as(y)


class BatchFirst(Lstm):
    def __init__(self, input_size):
        super().__init__(input_size, batch_first=True)


class LayersFirst(Lstm):
    def initial_state(self, n):
        return torch.zeros(self.layers, n, H), torch.zeros(self.layers, n, H)


class NotTransposed(Lstm):
    def forward(self, x, state):
        return self.rnn(x, state)


class Reshaped(Lstm):
    """Consistent for as long as the batch stays the same."""

    def __init__(self, input_size):
        super().__init__(input_size, 2)

    def forward(self, x, state):
        y, state = self.rnn(x, tuple(part.reshape(2, -1, H) for part in state))
        return y, tuple(part.reshape(-1, 2, H) for part in state)


class GuessesAxes(Lstm):
    """Wrong only where there are as many sequences as layers."""

    def __init__(self, input_size):
        super().__init__(input_size, 2)

    def forward(self, x, state):
        swapped = tuple(part.transpose(0, 1) for part in state)
        return super().forward(x, swapped if x.shape[1] == 2 else state)


class OnSelf(Lstm):
    hidden = None

    def forward(self, x, state):
        fits = self.hidden is not None and self.hidden[0].shape[1] == x.shape[1]
        y, self.hidden = self.rnn(x, self.hidden if fits else None)
        return y, state


class Dropout(Lstm):
    def __init__(self, input_size):
        super().__init__(input_size, 2, dropout=0.05)


class OnlyInTraining(Lstm):
    def finish(self, y):
        return y if self.training else y / 2


class IgnoresState(Lstm):
    def forward(self, x, state):
        return super().forward(x, self.initial_state(x.shape[1]))


class RandomStart(Lstm):
    def initial_state(self, n):
        return tuple(1e-3 * torch.randn(1, 1, H).expand(n, 1, H) for _ in range(2))


class BareTensor(Lstm):
    def initial_state(self, n):
        return torch.zeros(n, H)


class ClosedGate(Lstm):
    def __init__(self, input_size):
        super().__init__(input_size)
        self.gate = nn.Parameter(torch.zeros(()))

    def finish(self, y):
        return y + self.gate * y.flip(0)


class TinyOutput(Lstm):
    def finish(self, y):
        return 1e-9 * (y + y.mean(1, keepdim=True))


class FaintLeak(Lstm):
    def finish(self, y):
        return y + 1e-6 * y.flip(0)


class LongOnly(Lstm):
    def finish(self, y):
        return y if len(y) <= 64 else y + 0.01 * y.roll(-1, 0)


class WideOnly(Lstm):
    def finish(self, y):
        return y if y.shape[1] < 100 else y - y.mean(1, keepdim=True)


class Positions(Lstm):
    def finish(self, y):
        return y + 0.01 * torch.arange(len(y))[:, None, None]


class ForgetsWhenCut(Lstm):
    """Right for single steps and from the initial state."""

    def forward(self, x, state):
        return super().forward(x, (state[0], state[1] * (len(x) == 1)))


class Squeezes(Lstm):
    def finish(self, y):
        return y.squeeze()


class InPlace(Lstm):
    def finish(self, y):
        return y.sigmoid().mul_(2)


class NotFinite(Lstm):
    def finish(self, y):
        return y.log()


class NoSuper(Lstm):
    def __init__(self, input_size):
        self.rnn = nn.LSTM(input_size, H)


class Encoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer, self.after = nn.Linear(space.shape[-1], H), self.make_after()

    def make_after(self):
        return nn.LayerNorm(H)

    def forward(self, observation):
        return self.after(self.layer(observation))


class NormEncoder(Encoder):
    def make_after(self):
        return nn.BatchNorm1d(H)


class DropoutEncoder(Encoder):
    def forward(self, observation):
        return functional.dropout(self.layer(observation), 0.1)


class CentringEncoder(Encoder):
    def make_after(self):
        nn.init.zeros_(layer := nn.Linear(H, H).weight)
        self.mix = layer
        return lambda y: y + y.mean(0) @ self.mix


class RecurrentEncoder(Encoder):
    def make_after(self):
        self.rnn = nn.GRU(H, H)
        return lambda y: self.rnn(y)[0]


class SmoothingEncoder(Encoder):
    def forward(self, observation):
        self.level = 0.9 * getattr(self, "level", 0) + 0.1
        return self.layer(observation) * self.level


class NarrowEncoder(Encoder):
    output_size = H + 1
