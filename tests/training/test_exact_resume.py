"""2N steps straight, against N steps, a resume in a new process, and N more."""

import sys
import warnings
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from training.run_toys import (
    ALGOS,
    Leaky,
    Walk,
    differences,
    lines,
    python,
    resume,
    small,
    timeless,
    train,
)

import backstory
from backstory.errors import BackstoryWarning

N = 160
WHOLE = {"batch_mode": "complete_episodes"}
DECAY = {"lr_schedule": "linear", "lr_decay_steps": 400}
INPUTS = {"prev_action": True, "prev_reward": True, "frame_stack": 2}
VARIANTS = {
    "builtin": {},
    "gymnasium": {"env": "CartPole-v1", **INPUTS, **DECAY},
    "function": {"env": lambda: Walk(), "memory": Leaky, "memory_size": None},
    "held": {"env": lambda: Walk(), **WHOLE, **DECAY, "lr_schedule": "cosine"},
}
CASES = {f"{algo}-{name}": (algo, own) for algo in ALGOS for name, own in VARIANTS.items()} | {
    "continuous": ("ppo", {"env": "Pendulum-v1", "memory": "gru", "critic": "separate"}),
    "acer-continuous": ("acer", {"env": "StatelessPendulum"}),
    "async": ("ppo", {"env": "CartPole-v1", "vectorize": "async", "num_envs": 1}),
    "rounds": ("ppo", {"batch_steps": 70, "seq_stride": 2, "memory_layers": 2}),
    "plain-torch": ("a2c", {"compiled": False, "reset_each_round": True}),
    "attention": ("r2d2", {"memory": "attention", "attention_len": 3, "compress": True}),
    "evaluated": ("ppo", {"eval_steps": 64, "eval_episodes": 2}),
}


def objects(case):
    return {name: value for name, value in CASES[case][1].items() if callable(value)}


def go_on(root):
    warnings.simplefilter("error", BackstoryWarning)
    for case in CASES:
        resume(root / case / "halves", max_steps=2 * N, **objects(case))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("resume")
    for case, (algo, own) in CASES.items():
        for name, steps in (("straight", 2 * N), ("halves", N)):
            train(small(algo, **own, trace=True, max_steps=steps), root / case / name)
    assert python("-m", "training.test_exact_resume", root).wait() == 0
    return root


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_is_the_straight_one_bit_for_bit(runs, case):
    straight, halves = runs / case / "straight", runs / case / "halves"
    assert differences(straight, halves) == []
    reports = [[timeless(r) for r in lines(run / "metrics.jsonl")] for run in (straight, halves)]
    assert reports[0] == reports[1]
    trace = lines(halves / "trace.jsonl")
    assert trace == lines(straight / "trace.jsonl")
    assert len(trace) == reports[0][-1]["updates"] > 0
    rows = [(run / "monitor.csv").read_text().splitlines()[2:] for run in (straight, halves)]
    assert [row.split(",")[:2] for row in rows[0]] == [row.split(",")[:2] for row in rows[1]]


@pytest.mark.parametrize("algo", ["ppo", "r2d2"])
def test_saving_within_a_loop_of_steps_changes_nothing(algo, tmp_path):
    settings = small(algo, env=Walk, memory=Leaky, memory_size=None, **WHOLE, max_iterations=6)
    train(settings).save(tmp_path / "straight.ckpt")
    with backstory.Trainer(settings) as trainer:
        for number in range(6):
            report = trainer.step()
            torch.rand(3)
            trainer.save(tmp_path / f"{number}.ckpt")
            assert number != 2 or report["pending_steps"] > 0
    resume(tmp_path / "2.ckpt", env=Walk, memory=Leaky).save(tmp_path / "resumed.ckpt")
    assert differences(tmp_path / "straight.ckpt", tmp_path / "5.ckpt") == []
    assert differences(tmp_path / "straight.ckpt", tmp_path / "resumed.ckpt") == []
    assert all(path.is_file() for path in tmp_path.iterdir())


def test_a_stop_within_a_cycle_keeps_its_learning_rate(tmp_path):
    settings = small(env=Walk, **WHOLE, **DECAY, batch_steps=100, max_steps=400)
    train(settings, tmp_path / "straight")
    with backstory.Trainer(settings, tmp_path / "stopped") as trainer:
        first = trainer.step()
        trainer.stop()
        short = trainer.step()
    assert (short["env_steps"], short["updates"]) == (first["env_steps"] + 32, first["updates"])
    assert short["policy_loss"] is None
    resume(tmp_path / "stopped", env=Walk)
    found = differences(tmp_path / "straight", tmp_path / "stopped")
    assert found == ["/progress/iteration", "/report/iteration"]


def test_a_checkpoint_from_within_an_iteration(tmp_path):
    settings = small("r2d2", report_steps=128, checkpoint_steps=96, max_steps=256)
    train(settings, tmp_path / "a")
    resume(tmp_path / "a/checkpoints/step-000000000096.ckpt", out=tmp_path / "b")
    assert differences(tmp_path / "a", tmp_path / "b") == []


class Unseeded(Walk):
    def reset(self, *, seed=None, options=None):
        Unseeded.resets = getattr(Unseeded, "resets", 0) + 1
        return super().reset(seed=Unseeded.resets)


def ready():
    return gym.vector.SyncVectorEnv([lambda: Unseeded(length=20)] * 4)


@pytest.mark.parametrize("algo", ["ppo", "r2d2", "acer"])
@pytest.mark.parametrize("make", [lambda: lambda: Unseeded(length=20), ready])
def test_envs_that_cannot_be_restored_are_truncated_and_the_run_says_so(algo, make, tmp_path):
    with backstory.Trainer(small(algo, env=make(), **WHOLE), tmp_path) as trainer:
        while not (before := trainer.step())["episodes"]:
            pass
    assert before["pending_steps"] > 0
    with pytest.warns(BackstoryWarning, match="could not be restored.*truncated"):
        trainer = backstory.Trainer.resume(tmp_path, env=make())
    with trainer:
        after = trainer.step()
    assert after["consumed_steps"] >= before["env_steps"]
    assert after["env_steps"] == after["consumed_steps"] + after["pending_steps"]
    assert (after["return_mean"], after["dropped_steps"]) == (20, 0)


if __name__ == "__main__":
    go_on(Path(sys.argv[1]))
