"""Both paths of Adam, against torch's."""

import numpy as np
import pytest
import torch

from backstory.algorithms.optimizer import Adam, BadGradientError

pytestmark = pytest.mark.parametrize("compiled", [True, False])


def parameters():
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in [(7, 5), (3,), (), (2, 3, 2, 2)]]


def loss(weights, scale=1.0):
    return scale * sum((weight * (i + 1)).sin().sum() for i, weight in enumerate(weights))


@pytest.mark.parametrize("max_norm", [None, 0.5, 30.0])
def test_it_follows_torch(compiled, max_norm):
    ours, theirs = parameters(), parameters()
    adam, reference = Adam(ours, 1e-5, max_norm, compiled), torch.optim.Adam(theirs, eps=1e-5)
    for step in range(30):
        lr, scale = 0.02 / (1 + step), 10.0 ** (1 - step % 7)
        adam.minimize(loss(ours, scale), lr)
        reference.param_groups[0]["lr"] = lr
        reference.zero_grad()
        loss(theirs, scale).backward()
        torch.nn.utils.clip_grad_norm_(theirs, max_norm or np.inf)
        reference.step()
    adam.check()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_a_bad_gradient_changes_nothing(compiled, bad, max_norm):
    weights = parameters()
    adam = Adam(weights, 1e-5, max_norm, compiled)
    adam.minimize(loss(weights), 0.1)

    def everything():
        moments = adam.state()["means"] + adam.state()["squares"]
        return [each.tolist() for each in (*weights, *moments)]

    before = everything()
    with pytest.raises(BadGradientError):
        adam.minimize(loss(weights) + weights[1][2] * bad, 0.1)
        adam.minimize(loss(weights), 0.1)
        adam.check()
    assert everything() == before


def test_frozen_unused_and_empty_parameters_stay(compiled):
    used, unused, empty = (torch.ones(size, requires_grad=True) for size in (2, 2, 0))
    frozen = torch.ones(2)
    Adam([frozen, unused, empty, used], 1e-8, None, compiled).minimize(used @ frozen, 0.25)
    assert torch.cat([used, unused, frozen]).tolist() == pytest.approx([0.75] * 2 + [1] * 4)


def test_one_path_goes_on_from_the_others_state(compiled):
    first, second = parameters(), parameters()
    adam, other = Adam(first, 1e-5, 0.5, compiled), Adam(second, 1e-5, 0.5, not compiled)
    adam.apply([torch.randn_like(weight) for weight in first], 0.0)
    other.restore(adam.state())
    adam.minimize(loss(first), 0.1)
    other.minimize(loss(second), 0.1)
    torch.testing.assert_close(first, second)


def test_a_parameter_that_is_frozen_midway_stops_at_once(compiled):
    weights = parameters()
    adam = Adam(weights, 1e-5, 0.5, compiled)
    adam.minimize(loss(weights), 0.1)
    weights[0].requires_grad_(False)
    before = [weight.clone() for weight in weights]
    adam.minimize(loss(weights), 0.1)
    adam.apply([torch.ones_like(weight) for weight in weights], 0.1)
    assert list(map(torch.equal, weights, before)) == [True, False, False, False]
