"""Values and rewards as probabilities over integers, after an invertible squashing.

Schrittwieser et al. 2020, appendix F, with the squashing of Pohlen et al. 2018.
"""

import torch
from torch import Tensor

from ringrl.parts import squash, unsquash


def expected(logits: Tensor, support: Tensor) -> Tensor:
    """The unsquashed mean of each distribution. [..., 2 S + 1] -> [...]"""
    return unsquash(logits.softmax(-1) @ support)


def cross_entropy(logits: Tensor, values: Tensor) -> Tensor:
    """The loss against two-hot targets on the nearest integers. [..., 2 S + 1] -> [...]."""
    reach = logits.shape[-1] // 2
    place = squash(values.detach()).clamp(-reach, reach)[..., None] + reach
    below = place.floor().clamp_max(2 * reach - 1)
    logs = logits.log_softmax(-1).gather(-1, torch.cat([below, below + 1], -1).long())
    return -(logs * torch.cat([1 - (place - below), place - below], -1)).sum(-1)
