"""Trains on outside tasks, and writes docs/results.md's tables and curves.

    python benchmarks/suite [TASK]... [--part presets|memories|defaults]...

Stop it with Ctrl-C at any time: the same command goes on from the run folders.
"""

import argparse
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import CalledProcessError

import report
from running import complete
from tasks import PARTS, TASKS, runs


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--runs", type=Path, default=Path("runs/suite"), help="the run folders")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--report", action="store_true", help="train nothing")
    options = parser.parse_args()
    if unknown := sorted({*options.tasks} - {*TASKS}):
        parser.error(f"no task {unknown[0]!r}; the tasks are {', '.join(TASKS)}")
    parts, tasks = options.part or PARTS, options.tasks or TASKS
    wanted = dict.fromkeys(run for part in parts for task in tasks for run in runs(part, task))
    left = [run for run in wanted if not (options.runs / run.name / "result.json").exists()]
    done = options.report or train(left, options)
    report.write(options.runs)
    return 0 if done else 1


def train(left, options):
    """Whether every run finished."""
    interrupted = threading.Event()

    def work(run):
        folder = options.runs / run.name
        try:
            if not interrupted.is_set():
                complete(run, folder, options.device)
        except CalledProcessError as error:
            if not interrupted.is_set():
                print(f"{run.name} failed:\n{error.stderr}", file=sys.stderr)
        if finished := (folder / "result.json").exists():
            print(run.name, flush=True)
        return finished

    print(f"{len(left)} runs to do", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            return all(list(pool.map(work, left)))
        except KeyboardInterrupt:
            interrupted.set()
            print("\nStopping. The same command goes on from here.", file=sys.stderr)
            return False


if __name__ == "__main__":
    sys.exit(main())
