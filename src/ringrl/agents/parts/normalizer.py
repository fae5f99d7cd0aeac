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

from ringrl.agents.parts.runaways import Runaways
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.batch import Batch, Observations, map_leaves
from ringrl.core.errors import RingrlWarning
from ringrl.core.spaces import Space, map_parts, pick
from ringrl.core.specs import EnvSpec

_CLIP = 10.0
_LINEAR_RANGE = 5.0
"""Past this many standard deviations, a normalised value grows as a logarithm."""
_LEAST_WEIGHT = 2.0**-18
"""The least weight of a new batch in the statistics. With a smaller weight, float32's rounding
errors would add up to a drift."""
_MOST_REWARDS = 2.0**24
"""The reward count stops here, which avoids the same drift."""
_HEAVY_TAIL = 16.0
"""Rewards have a heavy tail once their root mean square is this many times their typical size."""
_RARE = 1 / 64
"""Large gains must also be this rare, or up to twice as common. A shaped reward such as a Gaussian
of a distance is often tiny, yet only its large values matter. Costs are left out of this test,
because a good policy stays where they are tiny."""
_FINEST_RESOLUTION = 1e-6
_MEAN_DEVIATION_OF_NORMAL = math.sqrt(2 / math.pi)


class Standardizer(nn.Module):
    """Each element's running mean and variance. They are measured relative to the first value
    seen, so that float32 is precise enough for values far from zero.

    A value that is nearly always the same, such as a contact force, has a standard deviation far
    below its rare spikes, which would then swamp the other inputs. With `damp_spikes`, the scale is
    the variance divided by the mean absolute deviation. That follows a spike's size however rare it
    is, and is calibrated to equal the standard deviation of a normal distribution.
    """

    count: Tensor
    origin: Tensor
    mean: Tensor
    variance: Tensor
    deviation: Tensor | None

    def __init__(self, leaf: Space, damp_spikes: bool = False, clips: bool = False) -> None:
        super().__init__()
        self._clips = clips
        self._rounding = 2 * float(np.finfo(leaf.dtype).eps) if "float" in leaf.dtype else 0.0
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
        if self._clips:
            return (centred / (scale + 1e-30)).clamp(-_CLIP, _CLIP)
        # This floor stops rounding errors from being magnified into a signal.
        scale = scale.maximum(self._rounding * self.origin.float().abs()) + 1e-30
        # The network has learnt nothing about an element that never changed, so it never sees one.
        return _compress_outliers(torch.where(self.variance > 0, centred / scale, 0.0))

    def observe(self, values: Tensor, emphasis: Tensor | None = None) -> None:
        """Merges the moments of [B, *shape] with those so far (Chan et al. 1979). `emphasis` [B]
        weights the samples, and has a mean of 1."""

        def average(each: Tensor) -> Tensor:
            if emphasis is not None:
                each = each * emphasis.view(-1, *[1] * (each.ndim - 1))
            return each.mean(0)

        self.origin.copy_(torch.where(self.count > 0, self.origin, values[0]))
        values = (values - self.origin).float()
        mean = average(values)
        variance = average((values - mean).square())
        weight = (len(values) / self.count.add_(len(values))).clamp_min(_LEAST_WEIGHT)
        shift = mean - self.mean
        self.variance.copy_(_mix(self.variance, variance + (1 - weight) * shift**2, weight))
        self.mean.add_(weight * shift)
        if self.deviation is not None:
            deviation = average((values - self.mean).abs()) / _MEAN_DEVIATION_OF_NORMAL
            self.deviation.copy_(_mix(self.deviation, deviation, weight))


def _mix(old: Tensor, new: Tensor, weight: Tensor) -> Tensor:
    """Interpolates, but lets the first batch replace the initial value without rounding error."""
    return torch.where(weight < 1, old + weight * (new - old), new)


def _compress_outliers(values: Tensor) -> Tensor:
    """Keeps rare readings small enough for a network. Unlike clipping, it keeps them apart."""
    inner = values.clamp(-_LINEAR_RANGE, _LINEAR_RANGE)
    excess = 2 * ((values - inner).abs() / 2).log1p()
    return inner + torch.where(values < 0, -excess, excess)


class RewardScale(nn.Module):
    """The root mean square of the rewards that are not zero. Leaving the zeros out keeps a rare
    reward near 1, however rare it is."""

    count: Tensor
    mean_square: Tensor
    mean_log: Tensor | None
    log_mean_gain: Tensor | None

    def __init__(self, measures_tail: bool = False) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("mean_square", torch.zeros(()))
        for name in ("mean_log", "log_mean_gain"):
            self.register_buffer(name, torch.zeros(()) if measures_tail else None)

    def forward(self) -> Tensor:
        return torch.where(self.mean_square > 0, self.mean_square, 1.0).sqrt()

    def resolution(self) -> Tensor:
        """How finely values must be resolved, in normalised rewards. It is 1 for ordinary rewards.
        If a few are far larger than the rest, it is proportional to their geometric mean."""
        assert self.mean_log is not None
        assert self.log_mean_gain is not None
        typical: Tensor = self.mean_log.exp() / self()
        # If the rewards had only two sizes, far apart, this would be the larger one's share.
        share_of_large = (self.log_mean_gain.exp() / self()).square()
        rarity: Tensor = (2 - share_of_large / _RARE).clamp(0, 1)
        return (_HEAVY_TAIL * typical).clamp(_FINEST_RESOLUTION, 1.0) ** rarity

    def observe(self, rewards: Tensor, weights: Tensor | float = 1.0) -> None:
        is_paid = rewards != 0
        count = is_paid.float().sum()
        total = self.count.add_(count).clamp_max_(_MOST_REWARDS).clamp_min(1)
        self.mean_square.add_((rewards.square().sum() - count * self.mean_square) / total)
        if self.mean_log is not None and self.log_mean_gain is not None:
            kept = (1 - count / total) * self.log_mean_gain.exp()
            # Without the importance weights, prioritized replay would make rare rewards common.
            gained = (weights * rewards.clamp_min(0)).sum() / total
            self.log_mean_gain.copy_((kept + gained + 1e-30).log())
            logs = torch.where(is_paid, rewards.abs(), 1.0).log()
            self.mean_log.add_((logs.sum() - count * self.mean_log) / total)


class Normalizer(nn.Module):
    """Normalises observations and rewards. If both are off, it has no state and does nothing."""

    def __init__(self, agent: AgentSettings, env: EnvSpec, damp_spikes: bool = False) -> None:
        super().__init__()
        observations = agent.normalize_observations
        has_measurement, env = env.observation.has_measurement, agent.policy_env(env)
        self.raw_space = env.observation
        leaves = {path: leaf for path, leaf in self.raw_space.leaves() if leaf.is_measurement}
        self._paths = list(leaves) if observations else []
        if observations and not has_measurement:
            warnings.warn(
                "normalize_observations has no effect: the observations are only categories, bits "
                "or images of bytes, which are scaled from 0 to 1 anyway.",
                RingrlWarning,
                stacklevel=1,
            )
        self.parts = nn.ModuleList(
            Standardizer(leaves[path], damp_spikes, agent.clip_observations) for path in self._paths
        )
        self.runaways = Runaways() if self._paths and agent.damp_runaways else None
        self.reward_scale = RewardScale(agent.mean_head) if agent.normalize_rewards else None
        self.env = replace(env, observation=_standardized(env.observation)) if self._paths else env
        """The environment as the encoder sees it."""

    def forward(self, stacks: Observations) -> Observations:
        """Normalises observations. All frames of a stack use the same statistics."""
        if not self._paths:
            return stacks
        parts = dict(zip(self._paths, self.parts, strict=True))
        return map_leaves(
            lambda at, _, x: parts[at](x) if at in parts else x, self.raw_space, stacks
        )

    @torch.no_grad()
    def observe(self, batch: Batch) -> Batch:
        """Adds each window's first step to the statistics, and returns the batch with its rewards
        scaled. The networks normalise the observations themselves."""
        newest = map_parts(lambda each: each[:, batch.history - 1], batch.frames)
        self.observe_frames(newest, batch.rewards[:, 0])
        rewards = self.scaled_after_observing(batch.rewards, batch.rewards[:, 0], batch.weights)
        return replace(batch, rewards=rewards)

    @torch.no_grad()
    def scaled_after_observing(
        self, rewards: Tensor, counted: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """Adds the `counted` rewards [N] to the statistics, and returns `rewards` as normalised."""
        if self.reward_scale is None:
            return rewards
        self.reward_scale.observe(counted, 1.0 if weights is None else weights / weights.mean())
        return rewards / self.reward_scale()  # type: ignore[no-any-return]

    @torch.no_grad()
    def observe_frames(self, frames: Observations, rewards: Tensor) -> None:
        """Adds B single frames to the statistics. `rewards` are those of their steps."""
        emphasis = self.runaways(rewards) if self.runaways else None
        for path, part in zip(self._paths, self.parts, strict=True):
            part.observe(pick(frames, path), emphasis)  # type: ignore[operator]

    def resolution(self) -> Tensor | None:
        """The rewards' resolution, or None unless they are normalised for a mean head."""
        scale = self.reward_scale
        return None if scale is None or scale.mean_log is None else scale.resolution()

    def at_resolution(self, values: Tensor) -> Tensor:
        """Scales down a quantity that is meant to be small compared with a typical reward."""
        resolution = self.resolution()
        return values if resolution is None else values * resolution

    def in_reward_units(self, values: Tensor) -> Tensor:
        return values if self.reward_scale is None else values * self.reward_scale()


def _standardized(space: Space) -> Space:
    if space.parts:
        return replace(space, parts={key: _standardized(part) for key, part in space.parts.items()})
    usual_range = (-_CLIP,), (_CLIP,)
    return Space(space.shape, "float32", "Box", *usual_range) if space.is_measurement else space
