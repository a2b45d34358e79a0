"""Every memory keeps the contract, however it is unrolled."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from core_toys import MEMORIES, Elman, Tally, make_policy, settings, shake
from kernel_twins import assert_close

import backstory
from backstory.errors import InputError
from backstory.policy.building import build_memory
from backstory.policy.memories.attention import Attention


@pytest.mark.parametrize("kind", MEMORIES)
@pytest.mark.parametrize("final", [False, True], ids=["padded", "staged"])
def test_unrolling_equals_stepping_each_sequence_alone(kind, final):
    torch.manual_seed(0)
    chosen = settings(None, memory=MEMORIES[kind], memory_size=8, memory_layers=2)
    memory, lengths = shake(build_memory(chosen, 3), 0.1), [3, 1, 67, 5, 3, 4]
    x = torch.randn(sum(lengths), 3, requires_grad=True)
    with torch.no_grad():
        _, state = memory(torch.randn(2, len(lengths), 3), memory.initial_state(len(lengths)))

    stepped, finals = [], []
    for s, sequence in enumerate(x.split(lengths)):
        own = tuple(part[s : s + 1] for part in state)
        for row in sequence:
            y, own = memory(row[None, None], own)
            stepped.append(y[0])
        finals.append(own)

    def with_gradients(y):
        wanted = [x, *memory.parameters()]
        return y, *torch.autograd.grad(y.sin().sum(), wanted, materialize_grads=True)

    y, after = memory._unroll(x, np.array(lengths), state, final)
    assert_close(with_gradients(y), with_gradients(torch.cat(stepped)))
    if final:
        assert_close(after, [torch.cat(parts) for parts in zip(*finals, strict=True)])


def test_one_long_sequence_does_not_pad_all_the_others():
    memory, lengths = Tally(1), np.array([2] * 30 + [500] + [40, 35])
    memory._unroll(torch.zeros(lengths.sum(), 1), lengths, memory.initial_state(33), False)
    assert sum(x.numel() for x, _, _ in memory.calls) <= 1.5 * lengths.sum()


@pytest.mark.parametrize(("layers", "span"), [(1, 4), (2, 3), (1, 70)])
def test_attention_sees_exactly_its_window(layers, span):
    torch.manual_seed(0)
    memory, x = Attention(2, 16, layers, span), torch.randn(100, 1, 2, requires_grad=True)
    y, _ = memory(x, memory.initial_state(1))
    for step in (0, 2, 65, 98):
        (gradient,) = torch.autograd.grad(y[step].sum(), x, retain_graph=True)
        seen = gradient.flatten(1).any(1).nonzero().flatten().tolist()
        assert seen == list(range(max(0, step - layers * span), step + 1))


@torch.no_grad()
def test_attentions_cache_has_a_fixed_size_and_its_unfilled_part_is_unseen():
    torch.manual_seed(0)
    memory, x = Attention(2, 8, 2, 5), torch.randn(9, 3, 2)
    cache, filled = memory.initial_state(3)
    y, after = memory(x, (cache, filled))
    assert [part.shape for part in after] == [(3, 2, 5, 8), (3, 1)]
    torch.testing.assert_close(memory(x, (torch.randn_like(cache), filled))[0], y)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"forward": lambda self, x, state: x}, r"must return \(y, state\)"),
        ({"forward": lambda self, x, state: (x, state)}, r"should be \[T, S, output_size\]"),
        ({"forward": lambda self, x, state: (x[..., :6], state[0])}, "tuple of tensors"),
        ({"forward": lambda self, x, state: (x[..., :6], state[:1])}, "took a state of"),
        ({"initial_state": lambda self, n: torch.zeros(n, 6)}, "tuple of tensors"),
        ({"initial_state": lambda self, n: (torch.zeros(2, n, 6),)}, "first axis"),
        ({"initial_state": lambda self, n: (torch.zeros(1, n, 6),)}, "first axis"),
        ({"initial_state": backstory.Memory.initial_state}, "must define initial_state"),
        ({"__init__": lambda self, size: torch.nn.Module.__init__(self)}, "set self.output_size"),
        ({"__init__": lambda self, size, depth: None}, "memory_kwargs"),
    ],
)
def test_a_mistake_in_a_custom_memory_is_named(methods, message):
    with pytest.raises(InputError, match=message):
        make_policy(memory=type("Mistaken", (Elman,), methods)).agent().act(np.zeros(3))


def test_a_custom_memory_may_name_its_methods_freely():
    class Chess(Elman):
        def pieces(self):
            return 32

    values = []
    for memory in (Chess, Elman):
        agent = make_policy(memory=memory).agent()
        agent.act(np.ones(3))
        values.append(agent.value)
    assert values[0] == values[1]


@pytest.mark.parametrize("kind", MEMORIES)
def test_a_copy_of_a_policy_has_weights_of_its_own(kind):
    def value(policy):
        agent = policy.agent()
        agent.act(np.ones(3))
        return agent.value

    policy = make_policy(memory=MEMORIES[kind])
    before, copy = value(policy), deepcopy(policy)
    shake(policy)
    assert value(copy) == before != value(policy)
