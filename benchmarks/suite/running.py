"""Trains and evaluates one run with the `backstory` command, and sums it up."""

import json
import subprocess
import sys

import numpy as np
from tasks import TASKS

CURVE_POINTS = 40
EVALUATION = ["--episodes", "100", "--seed", "1000", "--json", "--trust"]


def complete(run, folder, device):
    """Start the run or go on with it, and write `result.json`, unless it is interrupted."""
    if any(folder.glob("checkpoints/*.ckpt")):
        _backstory("train", "--resume", folder, "--trust", "--device", device)
    else:
        flags = run.flags | {"checkpoint_steps": 100_000, "keep_checkpoints": 1, "device": device}
        words = [w for name, value in flags.items() for w in (f"--{name.replace('_', '-')}", value)]
        _set_aside(folder)
        _backstory("train", *filter(None, [run.preset]), *words, "--out", folder)
    task = TASKS[run.task]
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    if last["env_steps"] < task.steps:
        return
    returns, lengths = np.loadtxt(folder / "monitor.csv", delimiter=",", skiprows=2).T[:2]
    result = {
        "final": last["return_mean"],
        "drawn": json.loads(_backstory("eval", folder, *EVALUATION, "--stochastic"))["mean"],
        "likeliest": json.loads(_backstory("eval", folder, *EVALUATION))["mean"],
        "best": np.nanmax(block_means(returns, lengths, task.block, task.steps)),
        "seconds": last["seconds"],
        "curve": block_means(returns, lengths, task.steps // CURVE_POINTS, task.steps),
    }
    rounded = {name: np.round(value, 3).tolist() for name, value in result.items()}
    (folder / "result.part").write_text(json.dumps(rounded))
    (folder / "result.part").replace(folder / "result.json")


def block_means(returns, lengths, block, steps):
    """The mean return in each whole block of `steps`, with the episodes laid end to end."""
    places, count = (np.cumsum(lengths).astype(int) - 1) // block, steps // block
    sums, episodes = (np.bincount(places, weights, count)[:count] for weights in (returns, None))
    return sums / np.where(episodes, episodes, np.nan)


def _set_aside(folder):
    """A run that was killed before its first checkpoint starts again."""
    if folder.exists():
        folder.rename(f"{folder}.killed-{folder.stat().st_mtime_ns}")


def _backstory(*words):
    command = [sys.executable, "-m", "backstory", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
