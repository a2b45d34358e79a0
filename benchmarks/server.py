"""Measures `backstory serve` through real client processes on loopback.

    python benchmarks/server.py latency     # under 45 s; run it on a quiet machine
    python benchmarks/server.py soak        # 200 open episodes for ten minutes
    python benchmarks/server.py learn --inference remote
    python benchmarks/server.py learn --inference local --algo r2d2 --target 150

Each prints one line of JSON, and exits with 1 if it missed its target.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import gymnasium
import numpy as np
import psutil

from backstory.client import Client, RequestError


@contextmanager
def server(*flags):
    """The process, URL and run folder of a server for StatelessCartPole with an LSTM."""
    with tempfile.TemporaryDirectory() as folder:
        out, log = Path(folder, "run"), Path(folder, "log")
        command = [sys.executable, "-m", "backstory", "serve", "--env", "StatelessCartPole"]
        command += ["--port", "0", "--threads", "1", "--out", out, *map(str, flags)]
        with log.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file)
        try:
            while "Listening on " not in log.read_text():
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield process, log.read_text().split("Listening on ")[1].split()[0], out
        finally:
            process.terminate()
            if process.wait():
                sys.exit(log.read_text())


def status(url):
    with urllib.request.urlopen(f"{url}/v1/status") as reply:
        return json.load(reply)


class Player:
    """One env, whose episodes follow each other."""

    def __init__(self, client, seed):
        self.client, self.env = client, gymnasium.make("StatelessCartPole-v0")
        self.observation, _ = self.env.reset(seed=seed)
        self.episode = client.start_episode()

    def step(self):
        """Take a step. Returns the seconds that `get_action` took."""
        client, started = self.client, time.perf_counter()
        action = client.get_action(self.episode, self.observation)
        seconds = time.perf_counter() - started
        self.observation, reward, terminated, truncated, _ = self.env.step(action)
        client.log_returns(self.episode, reward)
        if terminated or truncated:
            client.end_episode(self.episode, self.observation, truncated=not terminated)
            self.observation, _ = self.env.reset()
            self.episode = client.start_episode()
        return seconds


def percentiles(seconds):
    names, values = ("median", "p99", "max"), np.percentile(seconds, [50, 99, 100]) * 1e3
    return {"calls": len(seconds)} | {
        f"{name}_ms": round(value, 2) for name, value in zip(names, values, strict=True)
    }


def latency(options):
    """One client. With 100 epochs a batch, the learner is busy for much of the time."""
    with server("--epochs", 100) as (_, url, _):
        player = Player(Client(url), 0)
        for _ in range(50):  # The kernels load on first use.
            player.step()
        idle, learning, deadline = [], [], time.monotonic() + options.seconds
        while time.monotonic() < deadline:
            before = status(url)
            seconds = [player.step() for _ in range(50)]
            after = status(url)
            # A batch of 2,048 steps stays pending for as long as it is being learned from.
            if after["pending_steps"] < 2048 and after["version"] == before["version"]:
                idle += seconds
            elif after["pending_steps"] >= 2048 or before["pending_steps"] >= 2048:
                learning += seconds
    result = {"idle": percentiles(idle), "learning": percentiles(learning or [np.nan])}
    return result, result["idle"]["median_ms"] < 2 and result["learning"]["p99_ms"] < 50


def soak(options):
    """200 episodes are open at all times, and one is abandoned every second."""
    flags = ("--batch-mode", "complete_episodes", "--episode-timeout-seconds", 30, "--compress")
    # A policy that improved would make the episodes, which are held whole, ever longer.
    with server(*flags, "--max-lag-versions", 4, "--lr", 0) as (process, url, _):
        client, memory = Client(url), psutil.Process(process.pid)
        players = [Player(client, seed) for seed in range(200)]
        sizes, steps, balanced, started = [], 0, True, time.monotonic()
        while (elapsed := time.monotonic() - started) < options.seconds:
            players[steps % 200].step()
            steps += 1
            time.sleep(max(0, steps / options.steps_per_second - elapsed))
            if elapsed > len(sizes):
                now = status(url)
                parts = now["consumed_steps"] + now["pending_steps"] + now["dropped_steps"]
                balanced = balanced and parts == now["received_steps"]
                sizes.append(memory.memory_info().rss / 2**20)
                players[len(sizes) % 200] = Player(client, 200 + len(sizes))
    fifths = [round(float(np.median(part)), 1) for part in np.array_split(sizes, 5)]
    del now["report"]
    result = {"rss_mib_by_fifth": fifths, "always_balanced": balanced, **now}
    return result, balanced and fifths[-1] < 1.03 * fifths[1]


def play(url, inference, seed):
    with suppress(RequestError):  # The server stops when it reaches the target.
        player = Player(Client(url, inference, retries=4), seed)
        while True:
            player.step()


def learn(options):
    """Four client processes, until the mean return of 100 episodes reaches the target."""
    flags = ["--algo", options.algo, "--stop-return", options.target, "--seed", options.seed]
    flags += ["--max-steps", 1_000_000, "--max-seconds", options.seconds]
    os.environ["OMP_NUM_THREADS"] = "1"
    with server(*flags) as (process, url, out):
        spawn = multiprocessing.get_context("spawn").Process
        seeds = range(4 * options.seed, 4 * options.seed + 4)
        clients = [spawn(target=play, args=(url, options.inference, seed)) for seed in seeds]
        for client in clients:
            client.start()
        try:
            while process.poll() is None and any(client.is_alive() for client in clients):
                time.sleep(0.5)
            process.wait(120)  # The clients hear of the stop before the checkpoint is written.
        finally:
            for client in clients:
                client.kill()
        reports = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    names = ("return_mean", "env_steps", "dropped_steps", "seconds")
    result = {name: reports[-1][name] for name in names}
    for name in ("lag_max", "actor_learner_gap"):
        result[name] = max(report[name] or 0 for report in reports)
    return result, (result["return_mean"] or 0) >= options.target


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    modes = parser.add_subparsers(dest="mode", required=True)
    parsers = {}
    for measure, seconds in ((latency, 25), (soak, 600), (learn, 3600)):
        parsers[measure] = modes.add_parser(measure.__name__, help=measure.__doc__)
        parsers[measure].add_argument("--seconds", type=float, default=seconds)
        parsers[measure].set_defaults(measure=measure)
    parsers[soak].add_argument("--steps-per-second", type=float, default=80)
    parsers[learn].add_argument("--inference", choices=("remote", "local"), default="remote")
    parsers[learn].add_argument("--algo", default="ppo")
    parsers[learn].add_argument("--target", type=float, default=475)
    parsers[learn].add_argument("--seed", type=int, default=0)
    options = vars(arguments := parser.parse_args())
    result, met = options.pop("measure")(arguments)
    print(
        json.dumps(
            {**options, **result, "load": round(psutil.getloadavg()[0], 1), "met": bool(met)}
        )
    )
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
