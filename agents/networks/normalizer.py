"""A run's statistics of observations and rewards.

They are buffers of the acting network, so they go wherever its weights go: to the actors, into
checkpoints and into exported policies. Only the learner changes them, from the batches it samples.
"""

import math
import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ringrl.core.batch import Batch, Observations, map_leaves
from ringrl.core.errors import RingrlWarning
from ringrl.core.spaces import Space, pick
from ringrl.core.specs import EnvSpec

CLIP = 10.0
"""In standard deviations."""
_MEAN_DEVIATION_OF_NORMAL = math.sqrt(2 / math.pi)


class Standardizer(nn.Module):
    """Each element's running mean and variance. They are measured from the first value seen, so
    that float32 will do for values far from zero.

    A value that is nearly always the same, such as a contact force, has a standard deviation far
    below its rare spikes, which would then drown the other inputs. To damp them, the scale is the
    variance over the mean absolute deviation instead. That follows a spike's size however rare it
    is, and a constant makes it the standard deviation of a normal distribution.
    """

    count: Tensor
    origin: Tensor
    mean: Tensor
    variance: Tensor
    deviation: Tensor | None

    def __init__(self, leaf: Space, damp_spikes: bool = False) -> None:
        super().__init__()
        exact = torch.float32 if np.can_cast(leaf.dtype, np.float32) else torch.float64
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("origin", torch.zeros(leaf.shape, dtype=exact))
        self.register_buffer("mean", torch.zeros(leaf.shape))
        self.register_buffer("variance", torch.ones(leaf.shape))
        self.register_buffer("deviation", torch.ones(leaf.shape) if damp_spikes else None)

    def forward(self, values: Tensor) -> Tensor:
        centred = (values - self.origin).float() - self.mean
        if self.deviation is None:
            scale = self.variance.sqrt()
        else:
            scale = self.variance / (self.deviation + 1e-30)
        return (centred / (scale + 1e-30)).clamp(-CLIP, CLIP)

    def observe(self, values: Tensor) -> None:
        """Merges the moments of [B, *shape] with those so far (Chan et al. 1979)."""
        self.origin.copy_(torch.where(self.count > 0, self.origin, values[0]))
        values = (values - self.origin).float()
        mean = values.mean(0)
        variance = (values - mean).square().mean(0)
        share, shift = len(values) / self.count.add_(len(values)), mean - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * variance)
        self.mean.add_(share * shift)
        if self.deviation is not None:
            deviation = (values - self.mean).abs().mean(0) / _MEAN_DEVIATION_OF_NORMAL
            self.deviation.copy_((1 - share) * self.deviation + share * deviation)


class RewardScale(nn.Module):
    """The root mean square of the rewards that are not zero. Leaving the zeros out keeps a rare
    reward near 1, however rare it is."""

    count: Tensor
    mean_square: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean_square", torch.zeros(()))

    def forward(self) -> Tensor:
        return torch.where(self.mean_square > 0, self.mean_square, 1.0).sqrt()

    def observe(self, rewards: Tensor) -> None:
        count = (rewards != 0).float().sum()
        excess = rewards.square().sum() - count * self.mean_square
        self.mean_square.add_(excess / self.count.add_(count).clamp_min(1))


class Normalizer(nn.Module):
    """With both switched off it has no state, and changes nothing."""

    def __init__(
        self, env: EnvSpec, observations: bool, rewards: bool, damp_spikes: bool = False
    ) -> None:
        super().__init__()
        self.raw_space = env.observation
        leaves = {path: leaf for path, leaf in self.raw_space.leaves() if leaf.is_measurement}
        self._paths = list(leaves) if observations else []
        if observations and not leaves:
            warnings.warn(
                "normalize_observations has no effect: the observations are only categories, bits "
                "or images of bytes, which are scaled from 0 to 1 anyway.",
                RingrlWarning,
                stacklevel=1,
            )
        self.parts = nn.ModuleList(Standardizer(leaves[path], damp_spikes) for path in self._paths)
        self.reward_scale = RewardScale() if rewards else None
        self.env = replace(env, observation=_standardized(env.observation)) if self._paths else env
        """The environment as the encoder sees it."""

    def forward(self, stacks: Observations) -> Observations:
        """Every frame of a stack has the same statistics."""
        if not self._paths:
            return stacks
        parts = dict(zip(self._paths, self.parts, strict=True))
        return map_leaves(
            lambda at, _, x: parts[at](x) if at in parts else x, self.raw_space, stacks
        )

    @torch.no_grad()
    def observe(self, batch: Batch) -> Batch:
        """Takes each window's first step into the statistics. Gives the batch with its rewards
        scaled; the networks normalize the observations themselves."""
        for path, part in zip(self._paths, self.parts, strict=True):
            part.observe(pick(batch.frames, path)[:, batch.history - 1])  # type: ignore[operator]
        if self.reward_scale is None:
            return batch
        self.reward_scale.observe(batch.rewards[:, 0])
        return replace(batch, rewards=batch.rewards / self.reward_scale())

    def in_reward_units(self, values: Tensor) -> Tensor:
        return values if self.reward_scale is None else values * self.reward_scale()


def _standardized(space: Space) -> Space:
    if space.parts:
        return replace(space, parts={key: _standardized(part) for key, part in space.parts.items()})
    return (
        Space(space.shape, "float32", "Box", (-CLIP,), (CLIP,)) if space.is_measurement else space
    )
