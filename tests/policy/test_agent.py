"""`Agent` and `predict` do what the actor did."""

import numpy as np
import pytest
import torch
from core_toys import MEMORIES, RAW, Watched, box, make_policy, noise
from gymnasium import spaces

from backstory.errors import InputError

HISTORY = {"prev_action": True, "prev_reward": True, "frame_stack": 3}
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(3), seen=box(2))


@pytest.fixture(scope="module", params=MEMORIES)
def played(request):
    """A policy, its greedy actor's episodes, and the value that it recorded at each step."""
    diary, memory = [], MEMORIES[request.param]
    changes = {"num_envs": 1, "rollout_len": 30, "lr": 0, "critic": "separate", **HISTORY, **RAW}
    with Watched(noise(MASKED, diary=diary), shaken=True, memory=memory, **changes) as trainer:
        trainer._source._actor.deterministic = True
        trainer.step()
    assert len(diary) > 2
    return trainer.policy, [page for page in diary if page], trainer.column("value")


def test_an_agent_repeats_the_actor(played):
    policy, episodes, recorded = played
    agent, values = policy.agent(), []
    for episode in episodes:
        agent.reset()
        for observation, reward, action in episode:
            assert agent.act(observation, reward=reward) == action
            values.append(agent.value)
    np.testing.assert_allclose(values, recorded, atol=1e-5)


def test_predict_repeats_the_actor(played):
    policy, episodes, _ = played
    state = None
    for episode in episodes:
        for t, (observation, reward, action) in enumerate(episode):
            chosen, state = policy.predict(observation, state, [t == 0], True, reward=reward)
            assert chosen == action and chosen.shape == ()


def test_batches_whose_episodes_start_at_different_times(played):
    policy, episodes, recorded = played
    steps = [step for episode in episodes for step in episode]
    shift = len(episodes[0])
    agent, state = policy.agent(n=2), None
    for t in range(len(steps) - shift):
        observations, rewards, actions = zip(steps[t], steps[t + shift], strict=True)
        batch = {key: np.stack([o[key] for o in observations]) for key in MASKED}
        starts = np.array([reward is None for reward in rewards])
        rewards = [99.0 if reward is None else reward for reward in rewards]  # the last episode's
        agent.reset(starts)
        assert agent.act(batch, reward=rewards).tolist() == list(actions)
        np.testing.assert_allclose(agent.value, recorded[[t, t + shift]], atol=1e-5)
        chosen, state = policy.predict(batch, state, starts, True, reward=rewards)
        assert chosen.tolist() == list(actions)


@pytest.mark.parametrize(
    ("observation", "reward", "message"),
    [
        ([0, 0, 0], None, "needs reward="),
        ([0, 0, 0], np.nan, "reward is NaN"),
        ([0, 0, 0], 1e39, "reward is NaN or infinite"),
        ([0, 0, 0], [1, 2], "one value for each of 1"),
        ([0, np.nan, 0], 1, "NaN or infinite"),
        ([0, 0], 1, "has shape"),
    ],
)
def test_a_refused_call_leaves_the_memory_as_it_was(observation, reward, message):
    policy = make_policy(**HISTORY)
    agent, untroubled = policy.agent(), policy.agent()
    for each in (agent, untroubled):
        each.act([1, 0, 1])
    with pytest.raises(InputError, match=message):
        agent.act(observation, reward)
    for each in (agent, untroubled):
        each.act([0, 1, 0], reward=1)
    assert agent.value == untroubled.value


@pytest.mark.parametrize("changes", [{"memory": "gru"}, {"memory_size": 5}, {"frame_stack": 2}])
def test_predict_refuses_the_state_of_another_policy(changes):
    _, state = make_policy(**changes).predict(np.zeros(3))
    with pytest.raises(InputError, match="state"):
        make_policy().predict(np.zeros(3), state)


def test_predict_leaves_the_state_that_it_was_given():
    policy = make_policy(**HISTORY)
    _, state = policy.predict(np.ones((2, 3)))
    before = [part.tolist() for part in state]
    policy.predict(np.zeros((2, 3)), state, [True, False], reward=[0, 1])
    assert [part.tolist() for part in state] == before
    with pytest.raises(InputError, match="not that of 3 episodes"):
        policy.predict(np.zeros((3, 3)), state, reward=[0, 1, 2])


@pytest.mark.parametrize("deterministic", [True, False])
def test_one_legal_action_and_none(deterministic):
    agent = make_policy(MASKED).agent(deterministic, n=60)
    legal = np.arange(60) % 3
    observation = {"action_mask": np.eye(3, dtype=np.int8)[legal], "seen": np.zeros((60, 2))}
    assert agent.act(observation).tolist() == legal.tolist()
    observation["action_mask"][7] = 0
    with pytest.raises(InputError, match="allows no action"):
        agent.act(observation)


def test_a_mask_of_the_wrong_size_is_refused():
    with pytest.raises(InputError, match=r"action_mask has 3 entries, but .* needs 4"):
        make_policy(MASKED, spaces.Discrete(4))


def test_draws_follow_the_seed_and_differ_between_episodes():
    policy = make_policy(actions=box(1, low=-np.inf, high=np.inf), memory="none")

    def draws(seed):
        agent, actions = policy.agent(deterministic=False, n=2, seed=seed), []
        for _ in range(3):
            agent.reset()
            actions += agent.act(np.zeros((2, 3)))[:, 0].tolist()
        return actions

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2), *draws(None), *draws(None)}) == 24


def test_a_new_episode_sees_weights_that_were_changed_through_data():
    policy = make_policy()
    agent = policy.agent()
    agent.act(np.ones(3))
    for parameter in policy.parameters():
        parameter.data.zero_()
    agent.reset()
    agent.act(np.ones(3))
    assert agent.value == 0


def test_the_seed_alone_fixes_the_weights():
    before = torch.get_rng_state()
    first, again, other = (make_policy(seed=seed).network.state_dict() for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not all(torch.equal(first[name], other[name]) for name in first)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda policy: policy.agent(n=2.5), "whole number"),
        (lambda policy: policy.agent(seed="x"), "whole number"),
        (lambda policy: policy.agent(n=2).reset([0, 5]), "not their indices"),
        (lambda policy: policy.agent().act((MASKED.sample(), {})), "needs a dict.*not a tuple"),
        (lambda policy: policy.predict(MASKED.sample(), 3), "what predict returned"),
    ],
)
def test_slips_are_named(slip, message):
    with pytest.raises(InputError, match=message):
        slip(make_policy(MASKED, spaces.Discrete(3)))
