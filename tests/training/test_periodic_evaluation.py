"""`eval_steps`: what it reports and keeps, and that training does not notice it."""

import gymnasium as gym
import numpy as np
import pytest
from training.run_toys import ALGOS, Leaky, Walk, differences, lines, resume, small, train

import backstory
from backstory.errors import BackstoryWarning, InputError
from backstory.training.run_folder import open_checkpoint


class Global(Walk):
    def noise(self):
        return np.random.normal(size=2)  # noqa: NPY002


@pytest.mark.parametrize(
    ("algo", "own"),
    [
        *((algo, {}) for algo in ALGOS),
        ("ppo", {"env": Global, "memory": Leaky, "memory_size": None}),
    ],
)
def test_training_is_the_same_bit_for_bit(algo, own, tmp_path):
    for name, evaluation in (("plain", {}), ("watched", {"eval_steps": 32, "eval_episodes": 3})):
        np.random.seed(0)  # noqa: NPY002
        train(small(algo, **own, **evaluation, max_steps=160), tmp_path / name)
    assert differences(tmp_path / "plain", tmp_path / "watched", ("/report/eval_",)) == []


def scoring(*scores):
    """An env function. Each evaluation makes one env, whose episodes return the next score."""
    lengths = iter([None] * 4 + list(scores))
    return lambda: Walk(next(lengths))


def best(run):
    tree, _ = open_checkpoint(run / "best.ckpt")
    return tree["score"], tree["progress"]["env_steps"]


EVERY_ROUND = {"eval_steps": 32, "eval_episodes": 1}


def test_it_reports_at_every_multiple_and_keeps_the_best(tmp_path):
    train(small(env=scoring(3, 7, 5), eval_steps=48, eval_episodes=1, max_steps=160), tmp_path)
    reports = lines(tmp_path / "metrics.jsonl")
    for name in ("eval_return_mean", "eval_length_mean"):
        assert [report[name] for report in reports] == [None, 3, 7, None, 5]
    assert best(tmp_path) == (7, 96)
    train(small(env=Walk, max_steps=96), tmp_path / "shorter")
    ignore = ("/report/eval_", "/score")
    assert differences(tmp_path / "best.ckpt", tmp_path / "shorter", ignore) == []


def test_a_long_iteration_reports_its_last_evaluation(tmp_path):
    train(small(env=scoring(3, 7, 5), **EVERY_ROUND, report_steps=96, max_steps=96), tmp_path)
    assert [report["eval_return_mean"] for report in lines(tmp_path / "metrics.jsonl")] == [5]
    assert best(tmp_path) == (7, 64)


def test_the_best_score_survives_a_resume_from_before_it(tmp_path):
    train(small(env=scoring(3, 7), **EVERY_ROUND, checkpoint_steps=32, max_steps=64), tmp_path)
    (tmp_path / "checkpoints/step-000000000064.ckpt").unlink()
    resume(tmp_path, env=scoring(4, 6), max_steps=96)
    assert best(tmp_path) == (7, 64)
    resume(tmp_path, env=scoring(8), max_steps=128)
    assert best(tmp_path) == (8, 128)


def test_a_run_goes_on_from_its_best_checkpoint(tmp_path):
    train(small(env=scoring(7, 3), **EVERY_ROUND, max_steps=64), tmp_path)
    with pytest.warns(BackstoryWarning, match="were moved"):
        backstory.Trainer.resume(tmp_path / "best.ckpt", env=scoring()).close()
    assert open_checkpoint(tmp_path)[0]["progress"]["env_steps"] == 32
    resume(tmp_path, env=Walk, eval_steps=None)
    assert [report["iteration"] for report in lines(tmp_path / "metrics.jsonl")] == [1, 2]


def test_a_damaged_best_checkpoint_is_replaced(tmp_path):
    train(small(env=scoring(7), **EVERY_ROUND, max_steps=32), tmp_path)
    (tmp_path / "best.ckpt").write_bytes(b"")
    with pytest.warns(BackstoryWarning, match="will be replaced"):
        resume(tmp_path, env=scoring(2), max_steps=64)
    assert best(tmp_path) == (2, 64)


def test_its_seeds_are_the_same_each_time_and_none_of_trainings():
    seeds = []

    class Noting(Walk):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    train(small(env=lambda: Noting(5), eval_steps=32, eval_episodes=2, max_steps=96))
    # Training starts 4 + 16 episodes. An evaluation starts two, and two more that it never plays.
    assert sorted(map(seeds.count, set(seeds))) == [1] * 20 + [3] * 4


def test_a_ready_vector_env_is_refused():
    with pytest.raises(InputError, match="eval_steps makes envs of its own"):
        backstory.Trainer(small(env=gym.vector.SyncVectorEnv([Walk] * 4), eval_steps=32))
