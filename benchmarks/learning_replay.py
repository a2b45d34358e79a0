"""Whether DQN, R2D2 and ACER reach their pass marks, on default settings.

    python benchmarks/learning_replay.py [TASK]... [--seeds 0 1 2] [--to-the-end]

Every 10,000 steps the greedy policy plays 10 episodes. If they reach the mark it plays 100 others,
and if those do too the run has passed and stops. Results are written after each run.
"""

import argparse
import json
import time
from pathlib import Path

import backstory
from backstory import ACER, DQN, R2D2

RESULTS = Path(__file__).parent / "results" / "learning_replay.json"
REPEAT = {"env": "RepeatAfterMe", "env_kwargs": {"repeat_delay": 2}}
TASKS = {
    "dqn-cartpole": (DQN(env="CartPole-v1", max_steps=150_000), 475),
    "r2d2-stateless-cartpole": (R2D2(env="StatelessCartPole", max_steps=500_000), 400),
    "acer-stateless-cartpole": (ACER(env="StatelessCartPole", max_steps=500_000), 400),
    "r2d2-repeat-after-me": (R2D2(**REPEAT, max_steps=500_000), 90),
    "acer-repeat-after-me": (ACER(**REPEAT, max_steps=500_000), 90),
    "acer-pendulum": (ACER(env="Pendulum-v1", max_steps=500_000), -300),
}


def run(settings, mark, to_the_end):
    """When the run passed (None if it did not), and its mean return then or at the end."""
    result, start = {"passed_at_steps": None}, time.process_time()
    with backstory.Trainer(settings) as trainer:

        def score(episodes, seed):
            played = backstory.evaluate(trainer.policy, settings.env, episodes, seed=seed)
            return round(float(played.mean), 1)

        steps = 0
        while steps < settings.max_steps and (to_the_end or not result["passed_at_steps"]):
            steps = trainer.step()["env_steps"]
            if not result["passed_at_steps"] and score(10, steps) >= mark:
                result["return"] = score(100, steps + 1)
                result["passed_at_steps"] = steps if result["return"] >= mark else None
        if to_the_end or not result["passed_at_steps"]:
            result["final_return" if result["passed_at_steps"] else "return"] = score(100, 0)
    return {**result, "cpu_seconds": round(time.process_time() - start)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(TASKS)}; default: all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--to-the-end", action="store_true", help="also score the last policy")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"no such task: {', '.join(unknown)}")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    print(
        f"{'task':26}{'mark':>6}{'seed':>6}{'passed at':>11}{'return':>9}{'final':>9}{'CPU s':>7}"
    )
    for name in arguments.tasks or TASKS:
        settings, mark = TASKS[name]
        results[name] = {"mark": mark, "max_steps": settings.max_steps, "seeds": {}}
        for seed in arguments.seeds:
            own = settings.replace(seed=seed, threads=1, device="cpu", report_steps=10_000)
            results[name]["seeds"][seed] = result = run(own, mark, arguments.to_the_end)
            at = f"{result['passed_at_steps']:,}" if result["passed_at_steps"] else "never"
            scores = f"{result['return']:>9}{result.get('final_return', ''):>9}"
            print(
                f"{name:26}{mark:>6}{seed:>6}{at:>11}{scores}{result['cpu_seconds']:>7}", flush=True
            )
            RESULTS.parent.mkdir(exist_ok=True)
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
