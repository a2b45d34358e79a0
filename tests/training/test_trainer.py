"""Reports, stop rules, callbacks and the files of a real run."""

import json
import time
from collections import Counter

import gymnasium
import gymnasium as gym
import numpy as np
import pytest
import torch
from training.run_toys import (
    ALGOS,
    TIMES,
    Leaky,
    Walk,
    checkpoint_steps,
    lines,
    small,
    snapshot,
    train,
)

import backstory
from backstory.errors import InputError

COUNTERS = {
    *("iteration", "env_steps", "episodes", "updates", "trained_steps", "target_updates"),
    *("consumed_steps", "pending_steps", "dropped_steps"),
}
FIGURES = {"return_mean", "length_mean", "success_rate", "lr", "entropy", "actor_learner_gap"}


def walks(length, algo="ppo", **changes):
    return small(algo, env=Walk, env_kwargs={"length": length}, **changes)


def reports(settings):
    seen = []
    trainer = train(settings, callbacks=[lambda _, report: seen.append(report)])
    return seen, trainer.stop_reason


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only in envs: `clock` is their `on_step`, and a round takes one second."""
    now = [0.0]
    monkeypatch.setattr("backstory.training.progress.time", type("Time", (), {}))
    backstory.training.progress.time.perf_counter = lambda: now[0]
    return lambda *_: now.__setitem__(0, now[0] + 1 / 32)


@pytest.mark.parametrize("algo", ALGOS)
def test_reports_have_the_same_keys_throughout_and_are_the_lines_of_the_file(algo, tmp_path):
    with backstory.Trainer(walks(10, algo), tmp_path) as trainer:
        first, second = trainer.step(), trainer.step()
    assert list(first) == list(second) and set(first) > COUNTERS | FIGURES | TIMES
    assert any("loss" in name for name in first) and "eval_return_mean" not in first
    assert all(type(second[name]) is int for name in COUNTERS)
    assert (first["episodes"], first["return_mean"], first["length_mean"]) == (0, None, None)
    assert (second["episodes"], second["return_mean"], second["length_mean"]) == (4, 10, 10)
    assert lines(tmp_path / "metrics.jsonl") == [dict(first), dict(second)]
    with pytest.raises(TypeError):
        first["iteration"] = 5


@pytest.mark.parametrize("algo", ALGOS)
def test_every_step_is_consumed_pending_or_dropped(algo):
    lag = {"max_lag_versions": 0} if algo in ("ppo", "a2c") else {}
    seen, _ = reports(small(algo, env=Walk, batch_mode="complete_episodes", max_steps=320, **lag))
    for r in seen:
        assert r["env_steps"] == r["consumed_steps"] + r["pending_steps"] + r["dropped_steps"]
    assert seen[-1]["pending_steps"] > 0 and (seen[-1]["dropped_steps"] > 0) == bool(lag)


def test_report_steps_does_not_drift_and_max_steps_ends_an_iteration_early():
    seen, reason = reports(small(report_steps=80, max_steps=340))
    assert ([r["env_steps"] for r in seen], reason) == ([96, 160, 256, 320, 352], "max_steps")


@pytest.mark.parametrize(("report_steps", "ends"), [(0, [96, 192]), (128, [128, 256])])
def test_an_iteration_meets_both_report_steps_and_report_seconds(clock, report_steps, ends):
    own = {"report_steps": report_steps, "report_seconds": 2.5, "max_iterations": 2}
    seen, reason = reports(small(env=lambda: Walk(on_step=clock), **own))
    assert ([r["env_steps"] for r in seen], reason) == (ends, "max_iterations")


def test_seconds_are_those_of_training_alone(clock):
    own = {"report_steps": 64, "max_seconds": 2.5, "eval_steps": 32, "eval_episodes": 2}
    seen = []
    callbacks = [clock, lambda _, report: seen.append(report)]
    trainer = train(small(env=lambda: Walk(on_step=clock), **own), callbacks=callbacks)
    names = ("seconds", "collect_seconds", "learn_seconds", "steps_per_second")
    assert [[r[name] for name in names] for r in seen] == [[2, 2, 0, 32], [3, 1, 0, 32]]
    assert trainer.stop_reason == "max_seconds"


def test_stop_return_needs_100_episodes():
    seen, reason = reports(walks(2, stop_return=2, max_iterations=9))
    assert ([r["episodes"] for r in seen[-2:]], reason) == ([96, 112], "stop_return")
    assert reports(walks(2, stop_return=2.01, max_iterations=9))[1] == "max_iterations"


def test_means_are_over_the_last_100_episodes(tmp_path):
    train(small(env=Walk, rollout_len=256, max_iterations=3), tmp_path)
    report = lines(tmp_path / "metrics.jsonl")[-1]
    returns = np.loadtxt(tmp_path / "monitor.csv", delimiter=",", skiprows=2)[:, 0]
    assert len(returns) == report["episodes"] > 100
    assert report["return_mean"] == pytest.approx(returns[-100:].mean())


def test_max_steps_waits_for_a_cycle_but_not_for_episodes_that_never_end():
    whole = {"batch_mode": "complete_episodes", "max_steps": 100}
    assert [r["env_steps"] for r in reports(walks(24, **whole))[0]] == [96, 192]
    (only,), _ = reports(walks(10**9, **whole))
    assert (only["pending_steps"], only["updates"], only["entropy"]) == (128, 0, None)


def test_step_ignores_limits_that_are_behind_it():
    with backstory.Trainer(small(max_steps=32, report_steps=96)) as trainer:
        assert [trainer.step()["env_steps"] for _ in range(3)] == [32, 96, 192]
    for use in (trainer.step, trainer.run):
        with pytest.raises(InputError, match="closed"):
            use()


def test_a_callback_stops_the_run_once():
    def callback(trainer, report):
        if report["iteration"] == 2:
            trainer.stop("enough")

    with backstory.Trainer(small(max_iterations=4), callbacks=[callback]) as trainer:
        assert (trainer.run()["iteration"], trainer.stop_reason) == (2, "enough")
        assert (trainer.run()["iteration"], trainer.stop_reason) == (4, "max_iterations")


def test_checkpoints_come_at_every_multiple_and_at_the_end(tmp_path):
    own = {"checkpoint_steps": 80, "report_steps": 1000, "max_steps": 280}
    assert checkpoint_steps(train(small(**own), tmp_path / "a").out) == [160, 256, 288]
    every = train(small(**own, keep_checkpoints=9), tmp_path / "b").out
    assert checkpoint_steps(every) == [96, 160, 256, 288]


def test_the_callers_torch_state_neither_matters_nor_changes():
    settings = small(memory=Leaky, memory_size=None, max_iterations=2)
    threads, random = torch.get_num_threads(), torch.get_rng_state()
    plain = train(settings).policy.state_dict()
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), random)
    torch.rand(1)
    with torch.inference_mode():
        other = train(settings).policy.state_dict()
    torch.testing.assert_close(other, plain, rtol=0, atol=0)


def test_the_trace_names_every_step_of_every_minibatch(tmp_path):
    train(walks(6, trace=True, max_iterations=2), tmp_path)
    trace = lines(tmp_path / "trace.jsonl")
    assert [(t["iteration"], t["update"]) for t in trace] == [(1 + i // 4, 1 + i) for i in range(8)]
    # Episodes 0 to 3 have six steps, and 4 to 7 the round's last two.
    cuts = [(0, 0, 4), (0, 4, 2), (4, 0, 2)]
    expected = {(env, env + e, first, n, 0): 2 for env in range(4) for e, first, n in cuts}
    assert Counter(tuple(row) for t in trace[:4] for row in t["sequences"]) == expected


@pytest.mark.parametrize(
    ("changes", "keywords", "message"),
    [
        ({"trace": True}, {}, "trace.*needs out"),
        ({"loggers": "tensorboard"}, {}, "tensorboard.*needs out"),
        ({"loggers": "tensorbord"}, {"out": "new"}, "did you mean tensorboard"),
        ({"loggers": "visdom=8097"}, {"out": "new"}, "should name a server"),
        ({}, {"out": "file"}, "it is a file"),
        ({}, {"out": "file/below"}, "it is a file"),
        ({}, {"out": ""}, "folder's path"),
        ({}, {"out": "new", "callbacks": print}, "list of functions"),
        ({}, {"out": "new", "callbacks": [3]}, "list of functions"),
    ],
)
def test_bad_input_is_refused_before_an_env_is_made(
    changes, keywords, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        backstory.Trainer(small(env=lambda: pytest.fail("an env was made"), **changes), **keywords)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_no_out_writes_nothing_and_a_bad_env_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(small(max_steps=64, checkpoint_steps=32, eval_steps=32))
    with pytest.raises(InputError, match="NoSuchEnv"):
        backstory.Trainer(small(env="NoSuchEnv"), "runs/new")
    assert not list(tmp_path.iterdir())


def test_a_folder_with_a_live_or_finished_run_is_refused(tmp_path):
    def refuse_another():
        before = snapshot(tmp_path)
        with pytest.raises(InputError, match="already holds a run"):
            backstory.Trainer(small(env=lambda: pytest.fail("an env was made")), tmp_path)
        assert snapshot(tmp_path) == before

    with backstory.Trainer(small(checkpoint_steps=32), tmp_path) as trainer:
        trainer.step()
        refuse_another()
        backstory.load(tmp_path)
        with pytest.raises(InputError, match="still live"):
            backstory.Trainer.resume(tmp_path)
    refuse_another()
    assert json.loads((tmp_path / "settings.json").read_text()) == trainer.settings.to_dict()


def test_stable_baselines3_reads_the_run_and_evaluates_the_policy(tmp_path):
    pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor, load_results
    from stable_baselines3.common.vec_env import DummyVecEnv

    train(small(env="CartPole-v1", prev_action=True, max_steps=320), tmp_path)
    table, last = load_results(str(tmp_path)), lines(tmp_path / "metrics.jsonl")[-1]
    assert (len(table), table.r.mean()) == (last["episodes"], pytest.approx(last["return_mean"]))

    policy, expected = backstory.load(tmp_path), []
    for seed in (7, 8):
        env, agent = gym.make("CartPole-v1"), policy.agent(deterministic=True)
        for episode in range(3):
            observation, _ = env.reset(seed=None if episode else seed)
            agent.reset()
            length, ended = 0, False
            while not ended:
                observation, _, terminated, truncated, _ = env.step(agent.act(observation))
                length, ended = length + 1, terminated or truncated
            expected.append(length)
    envs = DummyVecEnv([lambda: Monitor(gym.make("CartPole-v1"))] * 2)
    envs.seed(7)
    returns, _ = evaluate_policy(policy, envs, 6, return_episode_rewards=True)
    assert sorted(returns) == sorted(expected)


def test_time_that_an_env_waits_is_reported_as_the_envs():
    class Slow(gymnasium.Wrapper):
        def step(self, action):
            time.sleep(0.01)
            return super().step(action)

    settings = backstory.PPO(
        env=lambda: Slow(gymnasium.make("CartPole-v1")), num_envs=2, rollout_len=5
    )
    with backstory.Trainer(settings) as trainer:
        report = trainer.step()
    assert report["env_seconds"] >= 0.1
    assert report["act_seconds"] > 0
    assert report["env_seconds"] + report["act_seconds"] == pytest.approx(report["collect_seconds"])
