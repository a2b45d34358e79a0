"""Sample Factory on a workload. It cannot pause, so each repeat is a run in a new process."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import answer, stateless_cartpole, workload

WARM_UP_ITERATIONS = 2


def one_run(w, seed, folder):
    from sample_factory.algo.runners.runner import AlgoObserver
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import make_runner

    batch, solving = w["num_envs"] * w["rollout_len"], w["measure"] == "solve"
    options = {
        "env": "cartpole",
        "train_dir": folder,
        "device": "gpu" if w["device"] == "cuda" else "cpu",
        "seed": seed,
        "num_workers": 2,
        "num_envs_per_worker": w["num_envs"] // 2,
        "worker_num_splits": 2,
        "async_rl": True,
        "rollout": w["rollout_len"],
        "recurrence": w["seq_len"],
        "batch_size": w["minibatch_steps"],
        "num_batches_per_epoch": batch // w["minibatch_steps"],
        "num_epochs": w["epochs"],
        "learning_rate": w["lr"],
        "rnn_type": "lstm",
        "rnn_size": w["width"],
        "encoder_mlp_layers": w["width"],
        "nonlinearity": "tanh",
        "decorrelate_envs_on_one_worker": False,
        "decorrelate_experience_max_seconds": 0,
        "train_for_env_steps": 2_000_000,
        **w.get("sample_factory", {}),
    }
    argv = [f"--{name}={value}" for name, value in options.items()]
    register_env("cartpole", stateless_cartpole)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(argv)[0], argv))
    result, marks = Path(folder, "result"), []

    class Clock(AlgoObserver):
        def on_training_step(self, runner, _):
            marks.append((time.perf_counter(), runner.env_steps.get(0, 0)))
            returns = runner.policy_avg_stats.get("reward", [[]])[0]
            if result.exists():
                return
            # The clock starts after its first batch, which is in its favour.
            if solving and len(returns) >= 100 and sum(returns) / len(returns) >= 475:
                result.write_text(json.dumps(marks[-1][0] - marks[0][0]))
            elif not solving and len(marks) > WARM_UP_ITERATIONS + w["iterations"]:
                (start, before), (end, after) = marks[WARM_UP_ITERATIONS], marks[-1]
                result.write_text(json.dumps((after - before) / (end - start)))
            if result.exists():
                runner.cfg.train_for_env_steps = 1

    runner.register_observer(Clock())
    runner.init()
    runner.run()


def repeat(seed):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, sys.argv[1], str(seed), folder]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(run.stderr[-3000:])
        result = Path(folder, "result")
        return json.loads(result.read_text()) if result.exists() else float("inf")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        one_run(workload(), int(sys.argv[2]), sys.argv[3])
    else:
        seeds = itertools.count()
        answer(lambda: repeat(next(seeds)), warm_up=False)
