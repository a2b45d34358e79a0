"""Actor-critic with experience replay (Wang et al. 2017), for Discrete and for Box actions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backstory.algorithms.acer_gradients import (
    Gaussian,
    categorical_gradient,
    gaussian_gradient,
    traces,
)
from backstory.algorithms.learner import Means
from backstory.algorithms.off_policy import Follower, ReplayLearner
from backstory.algorithms.playback import Outputs, Playback
from backstory.data.ragged import starts_of
from backstory.data.replay.windows import Windows, fresh_windows
from backstory.data.returns import retrace
from backstory.data.steps import Steps
from backstory.data.types import Array
from backstory.policy.acer_heads import CategoricalAcerHead, GaussianAcerHead
from backstory.policy.devices import to_device, to_host
from backstory.policy.distributions import Distribution
from backstory.policy.heads import PolicyHead
from backstory.policy.policy import Policy
from backstory.settings import ACER

# Actions drawn to centre the advantages of the stochastic dueling network.
_DUELING_DRAWS = 5


class Played(NamedTuple):
    """The N trained steps of some windows.

    Attributes:
        now, following: the network's outputs at each step and at the row after it.
        distribution, average: the policy, and the average policy if there is a trust region.
        action, behaviour: [N, ...] what the actor recorded.
    """

    windows: Windows
    now: Outputs
    following: Outputs
    distribution: Distribution
    average: Distribution | None
    action: Tensor
    behaviour: Tensor


class Terms(NamedTuple):
    """All [N]. Only the gradient of `objective` means anything: it is the policy gradient."""

    objective: Tensor
    value_loss: Tensor
    errors: Tensor
    log_ratio: Tensor
    advantage: Tensor


class AcerLearner(ReplayLearner):
    """After each round, one update from its steps, then `updates_per_round` from the replay."""

    _settings: ACER

    def __init__(
        self, settings: ACER, policy: Policy, round_steps: int, exact_rounds: bool
    ) -> None:
        super().__init__(settings, policy, round_steps, exact_rounds)
        assert isinstance(policy.head, CategoricalAcerHead | GaussianAcerHead)
        self._head = policy.head
        twin = policy.twin()
        assert isinstance(twin.head, PolicyHead)
        self._average_network = Follower(policy.network, twin.network)
        self._average_head: Follower[PolicyHead] = Follower(policy.head, twin.head)
        self._followers = [self._average_network, self._average_head]
        self._means = Means("policy_loss", "value_loss", "entropy", "kl")

    def _learn_from_new(self, steps: Steps, lr: float) -> None:
        self._learn_from(fresh_windows(steps, self.replay.rule.seq_len), lr)

    def _learn_from(self, windows: Windows, lr: float) -> None:
        super()._learn_from(windows, lr)
        for follower in self._followers:
            follower.move(1 - self._settings.average_decay)

    def losses(self, windows: Windows) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        settings, head, played = self._settings, self._head, self._play(windows)
        if isinstance(head, GaussianAcerHead):
            terms = self._gaussian_terms(played, head)
        else:
            terms = self._categorical_terms(played)
        entropy = played.distribution.entropy()
        losses = settings.value_coef * terms.value_loss - terms.objective
        figures = {
            "policy_loss": -terms.log_ratio.exp().clamp(max=settings.clip_importance)
            * terms.advantage,
            "value_loss": terms.value_loss.detach(),
            "entropy": entropy.detach(),
            "kl": terms.log_ratio.expm1() - terms.log_ratio,
        }
        return losses - settings.entropy_coef * entropy, terms.errors, figures

    def _play(self, windows: Windows) -> Played:
        playback, network = Playback(self._policy, windows), self._policy.network
        steps = to_device(windows.steps, network.device)
        outputs = playback.outputs(network)
        now = {name: output.index_select(0, steps) for name, output in outputs.items()}
        following = {name: o.detach().index_select(0, steps + 1) for name, o in outputs.items()}
        average = None
        if self._settings.trust_region is not None:
            with torch.no_grad():
                theirs = playback.outputs(self._average_network.module, windows.steps)
                average = self._average_head.module.distribution(theirs, now.get("mask"))
        action, behaviour = (
            to_device(windows.outputs[name][windows.steps], network.device)
            for name in ("action", "behaviour")
        )
        distribution = self._head.distribution(now, now.get("mask"))
        return Played(windows, now, following, distribution, average, action, behaviour)

    def _retrace(self, windows: Windows, next_values: Tensor, q: Tensor, trace: Tensor) -> Tensor:
        """[N] Qret, which bootstraps from V at each window's end."""
        rewards, discounts, _ = self._returns(windows, 1)
        trace = trace.index_fill(0, to_device(starts_of(windows.trained), q.device), 0)
        earned, discount = to_device(rewards, q.device), to_device(discounts, q.device)
        return retrace(earned, discount, next_values, q, trace, int(windows.trained.max()))

    def _categorical_terms(self, played: Played) -> Terms:
        settings, q, following = self._settings, played.now["q"], played.following
        log_pi, action = played.distribution.log_probs[0].t(), played.action.long()
        taken = q.gather(1, action)[:, 0]
        with torch.no_grad():
            pi, mu = log_pi.exp(), played.behaviour
            log_ratio = (log_pi.gather(1, action) - mu.gather(1, action).log())[:, 0]
            next_pi = self._head.distribution(following, following.get("mask")).log_probs[0].exp()
            next_values = (next_pi * following["q"].t()).sum(0)
            returns = self._retrace(played.windows, next_values, taken, traces(log_ratio))
            average = None if played.average is None else played.average.log_probs[0].exp().t()
            weights = categorical_gradient(
                pi, mu, q, action, returns[:, None],
                settings.clip_importance, average, settings.trust_region,
            )  # fmt: skip
            advantage = returns - (pi * q).sum(1)
        errors = returns - taken
        return Terms((weights * log_pi).sum(1), 0.5 * errors.square(), errors, log_ratio, advantage)

    def _gaussian_terms(self, played: Played, head: GaussianAcerHead) -> Terms:
        settings, action, value = self._settings, played.action, played.now["value"][:, 0]
        pi, mu = _gaussian(played.distribution), Gaussian(*played.behaviour.chunk(2, 1))
        noise = self._random.standard_normal((1 + _DUELING_DRAWS, *action.shape), np.float32)
        drawn = (pi.mean + pi.log_std.exp() * to_device(noise, action.device)).detach()
        # Q = V + A - the mean of A under the policy. The first draw serves the bias correction.
        advantages = head.advantages(played.now, torch.cat([action[None], drawn]))
        centred = advantages[:2] - advantages[2:].mean(0)
        taken = value + centred[0]
        with torch.no_grad():
            log_ratio = pi.log_ratio(mu, action)
            trace = traces(log_ratio, action.shape[1])
            returns = self._retrace(played.windows, played.following["value"][:, 0], taken, trace)
            value_targets = value + traces(log_ratio) * (returns - taken)
            advantage = returns - value
            average = None if played.average is None else _gaussian(played.average)
            gradient = gaussian_gradient(
                pi, mu, action, advantage, drawn[0], centred[1],
                settings.clip_importance, average, settings.trust_region,
            )  # fmt: skip
        errors = returns - taken
        value_loss = 0.5 * (errors.square() + (value_targets - value).square())
        return Terms((gradient * torch.cat(pi, 1)).sum(1), value_loss, errors, log_ratio, advantage)

    def gaps(self, windows: Windows) -> Array:
        now = Playback(self._policy, windows).outputs(self._policy.network, windows.steps)
        action = to_device(windows.outputs["action"][windows.steps], now["policy"].device)
        log_prob = self._head.distribution(now, now.get("mask")).log_prob(action)
        return np.asarray(np.abs(to_host(log_prob) - windows.outputs["log_prob"][windows.steps]))


def _gaussian(distribution: Distribution) -> Gaussian:
    return Gaussian(distribution.mean, distribution.log_std.expand_as(distribution.mean))
