"""Keeps states in which a system has run away out of the observations' statistics."""

import math

import torch
from torch import Tensor, nn

_RUNAWAY = 16.0
"""A cost has run away once it is this many times the lower quartile of a run's first rewards."""
_RANKED_REWARDS = 64


class Runaways(nn.Module):
    """Discounts the steps in which a system has run away, which their huge costs show.

    An unstable system goes very far under a poor policy. If those states set the scale, the states
    that a good policy visits would all look the same to the network."""

    ceiling: Tensor
    """The largest cost that counts in full. It is 0 until a reward is seen, and then fixed."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ceiling", torch.zeros(()))

    def forward(self, rewards: Tensor) -> Tensor:
        """Returns each step's weight in the observations' statistics. [B] -> [B]"""
        # Rewards that change sign pass close to 0, so none counts as less than the largest gain.
        sizes = rewards[:: math.ceil(len(rewards) / _RANKED_REWARDS)].abs().maximum(rewards.amax())
        ceiling = self.ceiling
        ceiling.copy_(torch.where(ceiling > 0, ceiling, _RUNAWAY * _lower_quartile(sizes)))
        has_run_away = (ceiling > 0) & (-rewards > ceiling)
        weights = torch.where(has_run_away, (ceiling / rewards).square() + 1e-30, 1.0)
        return weights / weights.mean()


def _lower_quartile(sizes: Tensor) -> Tensor:
    """Leaves out sizes of 0. It counts ranks, because a sort would not be compiled."""
    is_counted = sizes > 0
    ranks = ((sizes < sizes[:, None]) & is_counted).float().sum(1)
    return torch.where(ranks <= is_counted.float().sum() / 4, sizes, 0.0).amax()
