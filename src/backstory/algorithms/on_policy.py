"""The cycle that PPO and A2C share: a batch, its advantages, and epochs of minibatches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backstory.algorithms.learner import Counters, Means, Moment
from backstory.algorithms.optimizer import Adam
from backstory.data.advantages import advantages
from backstory.data.batches import Batcher, without_stale
from backstory.data.ragged import ranges
from backstory.data.sequences import Sequences, cut, deal, uses
from backstory.data.steps import StateRule, Steps
from backstory.data.types import Array, Tree
from backstory.policy.devices import take_rows, to_device
from backstory.policy.distributions import Distribution
from backstory.policy.heads import PolicyHead
from backstory.policy.policy import Policy
from backstory.settings import OnPolicy


class Targets(NamedTuple):
    """What a loss needs to know of each step: all [N]. `log_prob` and `value` are the actor's."""

    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    value_target: Tensor
    weight: Tensor


class Replayed(NamedTuple):
    """What the current weights make of N steps."""

    distribution: Distribution
    log_prob: Tensor
    value: Tensor


def rounds_per_batch(batch_steps: int | None, round_steps: int) -> int:
    """The rounds that it takes to reach `batch_steps`."""
    return -(-(batch_steps or round_steps) // round_steps)


def state_rule_of(settings: OnPolicy) -> StateRule:
    """Where a sequence can start, or a target bootstrap."""
    whole = settings.batch_mode == "complete_episodes"
    # When an episode's stale start is dropped, its cuts move, and may fall on any step.
    anywhere = whole and settings.max_lag_versions is not None and settings.seq_stride
    period = 1 if anywhere else settings.seq_stride
    return StateRule(period, from_episode_start=whole, at_bootstrap=True)


def trace_rows(steps: Steps, sequences: Sequences) -> Array:
    """[S, 5] the sequences as `Learner.trace` gets them."""
    fragment, offset, length = sequences
    where = steps.env[fragment], steps.episode[fragment], steps.first_step[fragment] + offset
    return np.stack([*where, length, np.zeros_like(length)], 1)


class OnPolicyLearner(ABC):
    """A subclass supplies the loss of each step."""

    def __init__(
        self, settings: OnPolicy, policy: Policy, round_steps: int, exact_rounds: bool
    ) -> None:
        assert isinstance(policy.head, PolicyHead)
        self._settings, self._policy, self._head = settings, policy, policy.head
        whole = settings.batch_mode == "complete_episodes"
        self.rounds = 1 if whole else rounds_per_batch(settings.batch_steps, round_steps)
        needed = (settings.batch_steps or round_steps) if whole or exact_rounds else 1
        self._batcher = Batcher(needed, whole, settings.max_held_len)
        self.state_rule = state_rule_of(settings)

        self._optimizer = Adam(
            policy.parameters(), settings.adam_epsilon, settings.max_grad_norm, settings.compiled
        )
        self._random = np.random.default_rng([settings.seed, 1])
        self.counters = Counters()
        self.trace: Callable[[Array], None] | None = None
        self._means = Means("policy_loss", "value_loss", "entropy", "kl")
        self._gap: Tensor | None = None
        self._explained_variance: float | None = None

    @abstractmethod
    def losses(self, now: Replayed, targets: Targets) -> tuple[Tensor, Tensor]:
        """The policy's and the critic's loss at each step, both [N]."""

    def has_gone_far_enough(self, epoch_kl: Tensor) -> bool:
        """Whether to skip the batch's remaining epochs."""
        return False

    def learn(self, moment: Moment) -> None:
        settings, normalizer = self._settings, self._policy.normalizer
        steps = taken = self._batcher.take()
        if settings.max_lag_versions is not None:
            steps = without_stale(taken, moment.version - settings.max_lag_versions)
        if len(steps):
            normalizer.prime_rewards(steps)
            self._train(steps, moment)
            self._optimizer.check()
            normalizer.update(steps)
        self.counters.consumed_steps += len(steps)
        self.counters.dropped_steps += len(taken) - len(steps)

    def _train(self, steps: Steps, moment: Moment) -> None:
        settings = self._settings
        sequences = cut(steps.lengths, settings.seq_len, settings.seq_stride)
        table = self._table(steps, sequences)
        shuffle = self._random if settings.shuffle_sequences else None
        first_rows = steps.first_rows[sequences.fragment] + sequences.offset
        fresh = steps.outputs["version"][first_rows] == moment.version
        for epoch in range(settings.epochs):
            minibatches = deal(sequences.length, settings.minibatch_steps, shuffle)
            # One divisor for the epoch: a step weighs the same in a small minibatch as in a large.
            mean_size = len(steps) / len(minibatches)
            epoch_kl = []
            for number, chosen in enumerate(minibatches):
                own = sequences.take(chosen)
                if self.trace is not None:
                    self.trace(trace_rows(steps, own))
                rows, now = self._replay(steps, own)
                if epoch == number == 0:
                    self._measure_gap(steps, sequences, fresh, chosen, now)
                targets = Targets(*to_device(table.take(rows, 1), now.value.device))
                epoch_kl.append(self._update(now, targets, mean_size, moment.lr))
                self.counters.updates += 1
                self.counters.trained_steps += len(rows)
            if self.has_gone_far_enough(torch.stack(epoch_kl).sum() / len(steps)):
                break

    def _update(self, now: Replayed, targets: Targets, mean_size: float, lr: float) -> Tensor:
        """One optimiser step. Returns the steps' summed KL from the actor's policy."""
        settings, weight = self._settings, targets.weight
        policy_loss, value_loss = self.losses(now, targets)
        with torch.set_grad_enabled(settings.entropy_coef > 0):
            entropy = now.distribution.entropy()
        loss = torch.add(policy_loss, value_loss, alpha=settings.value_coef)
        if settings.entropy_coef > 0:
            loss = torch.add(loss, entropy, alpha=-settings.entropy_coef)
        self._optimizer.minimize(loss.dot(weight / mean_size), lr)

        with torch.no_grad():
            log_ratio = now.log_prob - targets.log_prob
            kl = log_ratio.expm1() - log_ratio
            each = {
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "entropy": entropy,
                "kl": kl,
            }
            sums = {name: values.dot(weight) for name, values in each.items()}
        self._means.add(sums, mean_size)
        return sums["kl"]

    def _table(self, steps: Steps, sequences: Sequences) -> Array:
        """[5, R] the fields of `Targets`, for every row."""
        settings, rows = self._settings, steps.step_rows
        value = steps.outputs["value"].copy()
        if len(final := steps.bootstrap_rows[~steps.terminated]):
            outputs, _ = self._policy.outputs(steps.inputs_at(final), steps.state_at(final))
            value[final] = outputs["value"][:, 0]
        reward = self._policy.normalizer.rewards(steps.outputs["reward"])
        advantage = advantages(reward, value, steps.lengths, settings.gamma, settings.gae_lambda)
        value_target = advantage + value
        real, spread = advantage[rows], value_target[rows].var()
        self._explained_variance = float(1 - real.var() / spread) if spread > 0 else None
        if settings.normalize_advantages and len(real) > 1:
            advantage = (advantage - real.mean()) / (real.std() + 1e-8)
        weight = np.zeros(len(value))
        weight[rows] = 1 / uses(steps.lengths, sequences)
        columns = [steps.outputs["log_prob"], value, advantage, value_target, weight]
        return np.array(columns, np.float32)

    def _replay(self, steps: Steps, sequences: Sequences) -> tuple[Array, Replayed]:
        """Unroll sequences from their stored states: their rows, and the result."""
        network = self._policy.network
        first_rows = steps.first_rows[sequences.fragment] + sequences.offset
        rows = ranges(first_rows, sequences.length)
        at_episode_start = steps.first_step[sequences.fragment] + sequences.offset == 0
        state = network.start_state(steps.state_at(first_rows), at_episode_start)
        features = self._policy.features(steps.inputs_at(rows))
        outputs, _ = network(features, sequences.length, state)
        distribution = self._head.distribution(outputs, features.get("mask"))
        action = to_device(steps.outputs["action"].take(rows, 0), network.device)
        return rows, Replayed(
            distribution, distribution.log_prob(action), outputs["value"].view(-1)
        )

    def _measure_gap(
        self, steps: Steps, sequences: Sequences, fresh: Array, chosen: Array, now: Replayed
    ) -> None:
        """On the `fresh` sequences of the first minibatch or, if it has none, on some others."""
        if not fresh[chosen].any():
            chosen = np.flatnonzero(fresh)[: len(chosen)]
            if not len(chosen):
                return
            with torch.no_grad():
                _, now = self._replay(steps, sequences.take(chosen))
        own = sequences.take(chosen)
        rows = ranges(steps.first_rows[own.fragment] + own.offset, own.length)
        compared = np.flatnonzero(fresh[chosen].repeat(own.length))
        recorded = to_device(steps.outputs["log_prob"][rows[compared]], now.value.device)
        gap = (take_rows(now.log_prob.detach(), compared) - recorded).abs().max()
        self._gap = gap if self._gap is None else self._gap.maximum(gap)

    @property
    def ready(self) -> bool:
        return self._batcher.ready

    @property
    def pending_steps(self) -> int:
        return self._batcher.pending_steps

    def add(self, steps: Steps) -> None:
        self._batcher.add(steps)

    def truncate(self, episodes: Collection[int] | None) -> None:
        self._batcher.truncate(episodes)

    def report(self) -> dict[str, float | None]:
        gap = None if self._gap is None else float(self._gap)
        figures = {"explained_variance": self._explained_variance, "actor_learner_gap": gap}
        self._gap = self._explained_variance = None
        return self._means.take() | figures

    def state(self) -> Tree:
        return {
            "counters": asdict(self.counters),
            "optimizer": self._optimizer.state(),
            "random": dict(self._random.bit_generator.state),
            "batcher": self._batcher.state(),
        }

    def restore(self, state: Tree) -> None:
        self.counters = Counters(**state["counters"])
        self._optimizer.restore(state["optimizer"])
        self._random.bit_generator.state = state["random"]
        self._batcher.restore(state["batcher"])
