"""The policy's distribution over action rows, for the learner."""

import math
from functools import reduce

import torch
from torch import Tensor

_HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
ILLEGAL = -1e9
"""The logit of a masked option. It is finite, so that 0 * log 0 is 0 and has a gradient."""


class Distribution:
    """Independent categoricals, then independent Gaussians, for N steps.

    Attributes:
        log_probs: for each choice, [options, N]. Torch's CPU kernels are several times faster
            along a long last axis than along one of a few options.
        mean: [N, box], and log_std [box].
    """

    def __init__(
        self, scores: Tensor, sizes: list[int], log_std: Tensor, mask: Tensor | None
    ) -> None:
        self._choices, options = len(sizes), sum(sizes)
        self._box = log_std.shape[0]
        self.log_std = log_std
        logits, self.mean = scores, scores
        if self._box and sizes:
            logits, self.mean = scores.split([options, self._box], 1)
        if mask is not None:
            logits = torch.where(mask, logits, ILLEGAL)
        parts = logits.t().split(sizes) if len(sizes) > 1 else [logits.t()] * len(sizes)
        self.log_probs = [part.log_softmax(0) for part in parts]

    def log_prob(self, action: Tensor) -> Tensor:
        """[N] of action rows [N, A]."""
        chosen = action[:, : self._choices].t().long()
        terms = [part.gather(0, chosen[i : i + 1]) for i, part in enumerate(self.log_probs)]
        if self._box:
            normal = (action[:, self._choices :] - self.mean) * (-self.log_std).exp()
            constant = self.log_std.sum() + self._box * _HALF_LOG_TAU
            terms.append(-0.5 * normal.square().sum(1) - constant)
        return reduce(torch.add, terms).view(-1)

    def entropy(self) -> Tensor:
        """[N]."""
        terms = [-(part.exp() * part).sum(0) for part in self.log_probs]
        if self._box:
            gaussians = self.log_std.sum() + self._box * (0.5 + _HALF_LOG_TAU)
            terms.append(gaussians.expand(self.mean.shape[0]))
        return reduce(torch.add, terms)

    def mode(self) -> Tensor:
        """The likeliest action rows [N, A]."""
        chosen = [part.argmax(0)[:, None].float() for part in self.log_probs]
        return torch.cat([*chosen, self.mean] if self._box else chosen, 1)
