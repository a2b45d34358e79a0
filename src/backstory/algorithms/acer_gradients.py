"""ACER's policy gradient for each step, with respect to the distribution's parameters.

Nothing here is differentiated. The learner multiplies the result by those parameters, which
sends it back through the network (Wang et al. 2017, equations 9 and 12).
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Keeps 1 / probability finite where the policy has all but ruled an action out.
_LEAST_PROBABILITY = 1e-6


def traces(log_ratios: Tensor, dimensions: int = 1) -> Tensor:
    """Retrace's c = min(1, rho^(1/d)) [N]; d is 1, or the number of Box values."""
    return (log_ratios / dimensions).clamp(max=0).exp()


def trust_region_step(gradient: Tensor, kl_gradient: Tensor, delta: float) -> Tensor:
    """[N, 1] the least m >= 0 for which k . (g - m k) <= delta; g and k are [N, P]."""
    excess = (kl_gradient * gradient).sum(1, keepdim=True) - delta
    return excess.clamp(min=0) / (kl_gradient.square().sum(1, keepdim=True) + 1e-12)


def categorical_gradient(
    pi: Tensor,
    mu: Tensor,
    q: Tensor,
    actions: Tensor,
    returns: Tensor,
    clip: float,
    average: Tensor | None = None,
    delta: float | None = None,
) -> Tensor:
    """[N, A] the weight of each action's log-probability in the objective.

    The action taken gets min(c, rho) (Qret - V). Every action gets the bias correction
    pi max(0, 1 - c / rho) (Q - V), which is max(0, pi - c mu) (Q - V).

    Args:
        pi, mu, average: [N, A] probabilities now, when acting, and under the average policy.
        q: [N, A].
        actions, returns: [N, 1] the action taken, and its Retrace target.
    """
    value = (pi * q).sum(1, keepdim=True)
    ratio = pi.gather(1, actions) / mu.gather(1, actions)
    weights = (pi - clip * mu).clamp(min=0) * (q - value)
    weights.scatter_add_(1, actions, ratio.clamp(max=clip) * (returns - value))
    if average is None or delta is None:
        return weights
    # The parameters are the probabilities: g = weights / pi, and k = -average / pi.
    inverse = 1 / (pi + _LEAST_PROBABILITY)
    return weights + average * trust_region_step(weights * inverse, -average * inverse, delta)


class Gaussian(NamedTuple):
    """Independent normals: each part is [N, D]."""

    mean: Tensor
    log_std: Tensor

    def log_ratio(self, other: "Gaussian", actions: Tensor) -> Tensor:
        """[N] the log of this density over the other's."""
        mine, theirs = self._standard(actions), other._standard(actions)
        return (0.5 * (theirs.square() - mine.square()) + other.log_std - self.log_std).sum(1)

    def score(self, actions: Tensor) -> Tensor:
        """[N, 2D] the gradient of the log-density with respect to (mean, log_std)."""
        standard = self._standard(actions)
        return torch.cat([standard / self.log_std.exp(), standard.square() - 1], 1)

    def kl_gradient(self, average: "Gaussian") -> Tensor:
        """[N, 2D] the gradient of KL(average || self) with respect to (mean, log_std)."""
        spread = (2 * (average.log_std - self.log_std)).exp()
        return -self.score(average.mean) - torch.cat([torch.zeros_like(spread), spread], 1)

    def _standard(self, actions: Tensor) -> Tensor:
        return (actions - self.mean) / self.log_std.exp()


def gaussian_gradient(
    pi: Gaussian,
    mu: Gaussian,
    actions: Tensor,
    advantages: Tensor,
    drawn: Tensor,
    drawn_advantages: Tensor,
    clip: float,
    average: Gaussian | None = None,
    delta: float | None = None,
) -> Tensor:
    """[N, 2D] the objective's gradient with respect to (mean, log_std).

    Args:
        actions, advantages: [N, D] the action taken, and [N] its Qret - V.
        drawn, drawn_advantages: [N, D] an action drawn from pi, and [N] its Q - V. It estimates
            the bias correction, whose weight is max(0, 1 - c / rho).
    """
    taken = pi.log_ratio(mu, actions).exp().clamp(max=clip) * advantages
    correction = (1 - clip * mu.log_ratio(pi, drawn).exp()).clamp(min=0) * drawn_advantages
    gradient = taken[:, None] * pi.score(actions) + correction[:, None] * pi.score(drawn)
    if average is None or delta is None:
        return gradient
    kl_gradient = pi.kl_gradient(average)
    return gradient - trust_region_step(gradient, kl_gradient, delta) * kl_gradient
