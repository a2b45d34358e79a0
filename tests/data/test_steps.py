"""`Steps` and the `Batcher`, on steps whose every value says where it belongs."""

import numpy as np
import pytest

from backstory.data.batches import Batcher, without_stale
from backstory.data.steps import Steps
from backstory.errors import RunError


def fragment(episode, first, length, ended=False):
    """Step t of episode e holds 1000 e + t, has version t // 3, and if t is even a stored state."""
    times = np.arange(first, first + length + 1)
    tags, real = 1000 * episode + times, times < first + length
    (stored,) = ((times % 2 == 0) | (times == first) | ~real).nonzero()
    outputs = {"reward": tags * real, "version": times // 3 * real}
    about = (length, episode % 3, episode, first, ended, False)
    return Steps({"obs": tags}, outputs, *(np.array([v]) for v in about), stored, (-tags[stored],))


def contents(steps):
    """The tags of the steps, once every column has been checked against them."""
    tags = []
    for f, first_row in enumerate(steps.first_rows):
        episode, first, length = steps.episode[f], steps.first_step[f], steps.lengths[f]
        wanted, rows = fragment(episode, first, length), slice(first_row, first_row + length + 1)
        for name, column in (wanted.inputs | wanted.outputs).items():
            assert (steps.inputs | steps.outputs)[name][rows].tolist() == column.tolist()
        assert steps.env[f] == episode % 3
        tags += wanted.inputs["obs"][:-1].tolist()
    assert steps.inputs["obs"][steps.step_rows].tolist() == tags
    needed = np.union1d(np.flatnonzero(steps.inputs["obs"] % 2 == 0), steps.bootstrap_rows)
    for rows in (needed, steps.state_rows):
        assert steps.state_at(rows)[0].tolist() == (-steps.inputs["obs"][rows]).tolist()
    return tags


def rounds(random, count):
    """Rounds of three envs, whose episodes end at random."""
    running, following = [[episode, 0] for episode in range(3)], 3
    for _ in range(count):
        parts = []
        for live in running:
            length, ended = int(random.integers(1, 6)), random.random() < 0.3
            parts.append(fragment(*live, length, ended))
            live[:] = (following, 0) if ended else (live[0], live[1] + length)
            following += ended
        yield Steps.concatenate(parts)


@pytest.mark.parametrize("seed", range(8))
def test_concatenating_joining_and_selecting(seed):
    random = np.random.default_rng(seed)
    parts = list(rounds(random, 6))
    steps = Steps.concatenate(parts)
    tags = contents(steps)
    assert tags == [tag for part in parts for tag in contents(part)]
    assert contents(Steps.from_tree(steps.to_tree())) == tags

    joined = steps.select(random.permutation(len(steps.lengths))).joined()
    assert contents(joined) == sorted(tags)
    assert joined.episode.tolist() == sorted(set(steps.episode))
    assert set(joined.episode[joined.terminated]) == set(steps.episode[steps.terminated])

    holed = steps.select(random.random(len(steps.lengths)) < 0.6)
    assert sorted(contents(holed.joined())) == sorted(contents(holed))

    oldest = seed % 4
    fresh = [tag for tag in sorted(tags) if tag % 1000 >= 3 * oldest]
    assert contents(without_stale(joined, oldest)) == fresh
    assert len(without_stale(joined, 99)) == 0


def test_a_state_that_was_not_stored_is_never_made_up():
    with pytest.raises(LookupError, match="stored no state"):
        fragment(0, 0, 4).state_at(np.array([0, 1]))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_ledger_balances_across_checkpoints(whole, seed):
    random = np.random.default_rng(seed)
    batcher, added, taken = Batcher(20, whole, 1000), [], []
    for steps in rounds(random, 30):
        batcher.add(steps)
        added += contents(steps)
        if random.random() < 0.3:
            saved, batcher = batcher.state(), Batcher(20, whole, 1000)
            batcher.restore(saved)
        if batcher.ready:
            batch = batcher.take()
            taken += contents(batch)
            assert len(batch) >= 20 and len(set(batch.episode)) == len(batch.episode)
            assert not whole or (batch.ended.all() and not batch.first_step.any())
        assert len(added) == len(taken) + batcher.pending_steps
    assert taken
    batcher.truncate(None)
    taken += contents(batcher.take()) if batcher.pending_steps else []
    assert sorted(taken) == sorted(added)


def test_an_abandoned_episode_is_released_as_truncated():
    batcher = Batcher(4, True, 1000)
    for steps in (fragment(0, 0, 3), fragment(1, 0, 9), fragment(0, 3, 2)):
        batcher.add(steps)
    assert not batcher.ready
    batcher.truncate([0, 77])
    assert batcher.ready
    batch = batcher.take()
    assert (contents(batch), batch.truncated.tolist()) == ([0, 1, 2, 3, 4], [True])
    assert batcher.pending_steps == 9


def test_an_endless_episode_is_not_held_for_ever():
    batcher = Batcher(4, True, 10)
    batcher.add(fragment(2, 0, 10))
    with pytest.raises(RunError, match=r"env 2 .* max_held_len = 10"):
        batcher.add(fragment(2, 10, 1))
