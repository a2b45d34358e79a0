"""An encoder or memory that cannot be built is refused with the cause."""

from typing import Any

import pytest
import torch
from torch import Tensor, nn

import backstory
from backstory.errors import InputError


class LazyMemory(backstory.Memory):
    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.layer, self.output_size = nn.LazyLinear(4), 4

    def initial_state(self, n: int) -> tuple[Tensor, ...]:
        return ()

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        return self.layer(x), state


def settings(**model: Any) -> backstory.PPO:
    return backstory.PPO(env="CartPole-v1", num_envs=2, rollout_len=4, threads=1, **model)


@pytest.mark.parametrize(
    ("name", "factory"), [("encoder", lambda _: nn.LazyLinear(4)), ("memory", LazyMemory)]
)
def test_a_lazy_layer_is_refused_by_name(name: str, factory: Any) -> None:
    with pytest.raises(InputError, match=f"the {name} holds a LazyLinear"):
        backstory.Trainer(settings(**{name: factory}), out=None)


def test_a_lazy_layer_that_its_factory_has_called_trains() -> None:
    def encoder(space: Any) -> nn.Module:
        layer = nn.LazyLinear(4)
        layer(torch.zeros(1, *space.shape))
        return layer

    with backstory.Trainer(settings(encoder=encoder), out=None) as trainer:
        assert trainer.step()["updates"] > 0


@pytest.mark.parametrize(
    ("name", "choice", "cause"),
    [
        ("encoder", nn.Linear(4, 4), "encoder is a Linear that is already built"),
        ("memory", LazyMemory(4), "memory is a LazyMemory that is already built"),
        ("encoder", lambda: nn.Linear(4, 4), "from the observation space alone"),
        ("memory", nn.LSTM, "must make a backstory.Memory, not a LSTM"),
    ],
)
def test_what_is_no_factory_is_refused(name: str, choice: Any, cause: str) -> None:
    with pytest.raises(InputError, match=cause):
        backstory.Trainer(settings(**{name: choice}), out=None)
