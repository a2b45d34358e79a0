"""How soon PPO and A2C learn small tasks: python benchmarks/learning.py [TASK]... [--out FILE].

Every task runs on default settings, apart from those shown, with seeds 0, 1, ... and one thread.
`make peers` installs gymnasium-robotics.
"""

import argparse
import json
from pathlib import Path

from contenders.common import stateless_cartpole
from contenders.torch_lstm import TorchLstm

import backstory

POLE = {"env": "StatelessCartPole", "max_steps": 300_000}
REPEAT = {"env": "RepeatAfterMe", "env_kwargs": {"repeat_delay": 2}, "max_steps": 300_000}
FETCH = {"env": "gymnasium_robotics:FetchReachDense-v4", "max_steps": 300_000}

# The settings, the figure to reach and its mark, and the number of seeds.
TASKS = {
    "cartpole": (backstory.PPO(**POLE), "return_mean", 475, 5),
    "cartpole-gymnasium": (
        backstory.PPO(**POLE).replace(env=stateless_cartpole),
        "return_mean",
        475,
        5,
    ),
    "cartpole-no-memory": (backstory.PPO(**POLE, memory="none"), "return_mean", 100, 3),
    "pendulum": (backstory.PPO(env="Pendulum-v1", max_steps=300_000), "return_mean", -200, 3),
    "repeat-a2c": (backstory.A2C(**REPEAT), "return_mean", 90, 3),
    **{
        f"repeat-{name}": (backstory.PPO(**REPEAT, memory=name), "return_mean", 90, 3)
        for name in ("lstm", "gru", "attention", "lru")
    },
    "repeat-custom": (
        backstory.PPO(**REPEAT, memory=TorchLstm, memory_size=64),
        "return_mean",
        90,
        3,
    ),
    "fetch": (backstory.PPO(**FETCH), "success_rate", 0.9, 1),
}


def run(settings, figure, mark):
    """Train until the figure, over the last 100 episodes, reaches the mark or steps run out."""
    curve = []

    def watch(trainer, report):
        if report["episodes"] >= 100:
            curve.append(report[figure])
            if report[figure] >= mark:
                trainer.stop("reached")

    with backstory.Trainer(settings, callbacks=[watch]) as trainer:
        steps = trainer.run()["env_steps"]
    reached = trainer.stop_reason == "reached"
    return {"seed": settings.seed, "reached": reached, "steps": steps, "best": round(max(curve), 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--out", type=Path, help="a JSON file to add the results to")
    options = parser.parse_args()
    for name in options.tasks or TASKS:
        settings, figure, mark, seeds = TASKS[name]
        runs = [run(settings.replace(seed=s, threads=1), figure, mark) for s in range(seeds)]
        cells = [f"{r['steps']:,}" if r["reached"] else f"not reached ({r['best']})" for r in runs]
        print(f"{name}: steps to {figure} {mark}: {', '.join(cells)}", flush=True)
        if options.out:
            saved = json.loads(options.out.read_text()) if options.out.exists() else {}
            saved[name] = {"figure": figure, "mark": mark, "runs": runs}
            options.out.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
