"""Whether time and memory grow linearly, and stay flat over a long run.

python benchmarks/scaling.py [sizes] [long]. Each case runs on one thread, in its own process.
"""

import multiprocessing
import resource
import sys
from statistics import median

import psutil

import backstory

W64 = backstory.PPO(
    env="StatelessCartPole", num_envs=64, minibatch_steps=2048, head_layers=[], threads=1
)
# Episodes that outlast every sequence, so that sequences really have the length asked for.
LONG = W64.replace(env="StatelessPendulum", seq_len=20, rollout_len=200, minibatch_steps=3200)
SIZES = {
    "W64": W64,
    "10 times the batch": W64.replace(num_envs=640, minibatch_steps=20480),
    "sequences of 20": LONG,
    "sequences of 200": LONG.replace(seq_len=200),
}


def cost(settings):
    """Microseconds a step, and the peak megabytes that training adds to a warm process."""
    with backstory.Trainer(settings.replace(num_envs=2, minibatch_steps=64)) as trainer:
        trainer.step()
    before = psutil.Process().memory_info().rss
    with backstory.Trainer(settings) as trainer:
        speeds = [trainer.step()["steps_per_second"] for _ in range(6)][1:]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return 1e6 / median(speeds), (peak - before) / 1e6


def long_run():
    with backstory.Trainer(W64.replace(report_steps=1_000_000)) as trainer:
        for _ in range(10):
            report = trainer.step()
            megabytes = psutil.Process().memory_info().rss / 1e6
            speed = report["steps_per_second"]
            print(f"{report['env_steps']:>12,} steps {speed:>9,.0f} steps/s {megabytes:6.0f} MB")


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["sizes", "long"]
    for name, settings in SIZES.items() if "sizes" in wanted else ():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            microseconds, megabytes = pool.apply(cost, [settings])
        print(f"{name:20}{microseconds:6.1f} us a step {megabytes:6.0f} MB", flush=True)
    if "long" in wanted:
        long_run()
