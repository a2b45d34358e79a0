"""The source whose envs this process steps."""

import numpy as np

from backstory.acting.actor import ALL, Actor, Harvest
from backstory.data.steps import StateRule
from backstory.data.types import Tree
from backstory.envs.factory import make_envs
from backstory.errors import RunError
from backstory.policy.policy import Policy
from backstory.settings import Settings


class LocalSource:
    """One actor, with a slot for each env."""

    _actor: Actor

    def __init__(self, settings: Settings) -> None:
        self._rollout_len, self._reset_each_round = settings.rollout_len, settings.reset_each_round
        self._seed = settings.seed
        self._envs = make_envs(
            settings.env,
            num_envs=settings.num_envs,
            env_kwargs=settings.env_kwargs,
            vectorize=settings.vectorize,
            ignore_keys=settings.ignore_keys,
            seed=settings.seed,
            timeout_seconds=settings.env_timeout_seconds,
        )
        self.observation_space = self._envs.observations.space
        self.action_space = self._envs.actions.space
        self.round_steps = self._envs.num_envs * settings.rollout_len
        self.exact_rounds = not self._envs.has_filler
        # Saved episodes can go on only in envs that were made in the same way.
        plain = settings.to_dict()
        self._recipe = [plain[name] for name in ("env", "env_kwargs", "num_envs", "seed")]
        self._running = np.ones(self._envs.num_envs, bool)  # false while awaiting a filler step
        self._between_rounds = True

    def start(self, policy: Policy, rule: StateRule, saved: Tree | None) -> bool:
        count = self._envs.num_envs
        first_episode = saved["next_episode"] if saved else 0
        self._actor = Actor(policy, count, rule, self._seed, first_episode=first_episode)
        if saved and saved["envs"] is not None and saved["recipe"][1:] == self._recipe[1:]:
            self._actor.restore(saved["actor"])
            observation = self._envs.restore(saved["envs"]) if self._same_env(saved) else None
            if observation is not None and self._actor.shows(observation):
                return True
        observation = self._envs.reset()
        self._actor.begin(np.arange(count), observation)
        policy.normalizer.prime(observation)
        return saved is None

    def _same_env(self, saved: Tree) -> bool:
        """A function cannot be compared by name: the replayed observations decide."""
        names = (saved["recipe"][0], self._recipe[0])
        return names[0] == names[1] or all(name.startswith("<") for name in names)

    def publish(self, version: int, env_steps: int) -> None:
        self._actor.sync(version, env_steps)

    def collect(self, rounds: int) -> Harvest:
        if not self._between_rounds:
            raise RunError("an earlier round was broken off; resume from a checkpoint to go on")
        self._between_rounds = False
        for _ in range(rounds):
            for _ in range(self._rollout_len):
                self._step() if self.exact_rounds else self._step_around_filler()
            if self._reset_each_round:
                self._truncate_all()
        self._between_rounds = True
        return self._actor.harvest()

    def _step(self) -> None:
        actor = self._actor
        got = self._envs.step(actor.act(ALL))
        actor.observe(ALL, got.observation, got.reward, got.terminated, got.truncated, got.success)
        if len(got.restarted):
            actor.begin(got.restarted, got.first_observation)

    def _step_around_filler(self) -> None:
        """Envs that only reset in this step get a placeholder, and the model never sees them."""
        actor, (real,) = self._actor, self._running.nonzero()
        actions = np.zeros((len(self._running), self._envs.actions.width), np.float32)
        if len(real):
            actions[real] = actor.act(real)
        got = self._envs.step(actions)
        if len(real):
            observation = {name: column[real] for name, column in got.observation.items()}
            flags = got.terminated[real], got.truncated[real]
            actor.observe(real, observation, got.reward[real], *flags, got.success)
            self._running[real] = ~(flags[0] | flags[1])
        if len(got.restarted):
            actor.begin(got.restarted, got.first_observation)
            self._running[got.restarted] = True

    def _truncate_all(self) -> None:
        (running,) = (self._running & (self._actor.step > 0)).nonzero()
        if len(running):
            self._actor.truncate(running, finished=True)
            self._actor.begin(running, self._envs.reset(running))

    def state(self) -> Tree:
        return {
            "recipe": self._recipe,
            "next_episode": self._actor.next_episode,
            "actor": self._actor.state(),
            "envs": self._envs.state() if self._between_rounds else None,
        }

    def close(self) -> None:
        self._envs.close()
