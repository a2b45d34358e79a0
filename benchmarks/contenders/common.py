"""What every contender shares: the env, and the way it talks to `speed.py`.

A contender gets a workload as JSON in its first argument. It warms up and prints one line; after
that it makes one timed repeat, and prints one line of JSON, for each line that it reads.
"""

import json
import os
import resource
import sys
import time


def workload():
    return json.loads(sys.argv[1])


def stateless_cartpole(*_, **__):
    """Gymnasium's own CartPole-v1, observing only position and angle."""
    import gymnasium as gym

    class PositionsOnly(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            space = env.observation_space
            self.observation_space = gym.spaces.Box(space.low[::2], space.high[::2])

        def observation(self, observation):
            return observation[::2]

    return PositionsOnly(gym.make("CartPole-v1"))


def per_second(work):
    """Turn a function that returns how much it did into one that returns a rate."""

    def timed():
        start = time.perf_counter()
        done = work()
        return done / (time.perf_counter() - start)

    return timed


def answer(measure, warm_up=True):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not be taken for a reply
    if warm_up:
        measure()
    print("{}", file=replies)
    for _ in sys.stdin:
        value = measure()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"value": value, "peak_bytes": peak}), file=replies)
