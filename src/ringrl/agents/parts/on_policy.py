"""What an on-policy loss needs from a batch: every step of each window, and its advantage."""

import torch
from torch import Tensor, nn

from ringrl.agents.parts.backbone import Backbone
from ringrl.agents.parts.dense import dense_layers
from ringrl.agents.parts.returns import newest_at, observations_at
from ringrl.agents.parts.sequences import unroll
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.algorithm import Loss
from ringrl.core.batch import Batch
from ringrl.core.spaces import map_parts

_LEAST_RATE = 0.01
"""The least weight of a new batch in running moments, which so span about 100 updates."""
_LEAP = 10.0
"""A batch that raises the scale by this factor, such as a first reward, would swamp Adam."""
_FINEST_SCALE = 1e-3
"""The least standard deviation of running moments, as a fraction of their mean."""


def step_weights(batch: Batch) -> Tensor:
    """Weights of the steps, with a mean of 1. Those past a window's end have 0. -> [B, L]"""
    places = torch.arange(batch.rewards.shape[1], device=batch.steps.device)
    weights = torch.where(places < batch.steps[:, None], batch.weights[:, None], 0.0)
    return weights / weights.mean().clamp_min(1e-8)


def weighted(loss: Loss | Tensor, weights: Tensor) -> tuple[Loss, Tensor]:
    """Applies the steps' weights [N] to a loss and its metrics. Returns `minimize`'s arguments."""
    losses, _, metrics = loss if isinstance(loss, Loss) else Loss(loss)
    if losses.shape == weights.shape:  # `minimize` refuses any other shape.
        losses = losses * weights
    metrics = {name: x * weights if x.shape == weights.shape else x for name, x in metrics.items()}
    return Loss(losses, metrics=metrics), torch.ones_like(weights)


def window_features(
    network: Backbone, batch: Batch, privileged: Backbone | None = None
) -> tuple[Tensor, Tensor]:
    """Adds every step to the normalizer's statistics. Returns the features of each window's
    observations from its start on, [B, 1 + L, F], and its rewards as normalised, [B, L]. The
    features of `privileged` follow the network's."""
    (count, length), features = batch.rewards.shape, network.features
    # A window holds zeros past its end, which may not be valid, so its own steps stand in.
    places, steps = torch.arange(length + 1, device=batch.steps.device), batch.steps[:, None]
    offsets = places % (steps + 1)
    if features.core:
        newest = newest_at(batch, offsets)
    else:
        newest = stacks = observations_at(batch, offsets)
        if batch.history > 1:
            newest = map_parts(lambda each: each[:, -1], stacks)
    paid = batch.rewards.gather(1, offsets.minimum(steps - 1)).flatten()
    features.normalizer.observe_frames(newest, paid)
    if privileged:
        features = features._replace(privileged=privileged.features)
        privileged.normalizer.observe_frames(newest, paid)
    rewards = features.normalizer.scaled_after_observing(batch.rewards, batch.rewards.flatten())
    if features.core:
        encoded = unroll(batch, features, ()).by_core[features.core]
    else:
        encoded = features(stacks).reshape(count, length + 1, -1)
    return encoded, rewards


def vtrace_advantages(
    batch: Batch, values: Tensor, ratios: Tensor, gamma: Tensor | float, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016), whose traces are cut by V-trace's
    truncated ratios (Espeholt et al. 2018, remark 2). With ratios of 1 they are plain GAE.

    `values` is [B, 1 + L]. `ratios` [B, L] are the actions' probabilities under the present policy
    over those under the actors'. A step's own ratio is left to the loss. -> [B, L]
    """
    length, steps = batch.rewards.shape[1], batch.steps[:, None]
    places = torch.arange(length, device=steps.device)
    is_terminal = batch.terminated[:, None] & (places + 1 == steps)
    targets = batch.rewards + gamma * torch.where(is_terminal, 0.0, values[:, 1:])
    errors = torch.where(places < steps, targets - values[:, :-1], 0.0).unbind(1)
    traces = (gamma * gae_lambda * ratios.clamp(max=1)).unbind(1)
    advantages = [errors[-1]]
    for step in reversed(range(length - 1)):
        advantages.append(errors[step] + traces[step + 1] * advantages[-1])
    return torch.stack(advantages[::-1], 1)


class RunningMoments(nn.Module):
    """The mean and the standard deviation of recent batches. They start at 0 and 1."""

    count: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, value in {"count": 0.0, "mean": 0.0, "scale": 1.0}.items():
            self.register_buffer(name, torch.tensor(value))

    def standardize(self, values: Tensor, weights: Tensor) -> Tensor:
        """Observes the values, and returns them in the units that held before. Units that a rare,
        large value had itself raised would discount it. Only a leap in scale counts at once."""
        mean, scale = self.mean.clone(), self.scale.clone()
        self.observe(values, weights)
        has_leapt = (self.count == 1) | (self.scale > _LEAP * scale)
        mean = torch.where(has_leapt, self.mean, mean)
        return (values - mean) / torch.where(has_leapt, self.scale, scale)

    def observe(self, values: Tensor, weights: Tensor) -> None:
        """`weights` must have a mean of 1."""
        rate = (1 / self.count.add_(1)).clamp_min(_LEAST_RATE)
        mean = (values * weights).mean()
        shift, variance = mean - self.mean, ((values - mean).square() * weights).mean()
        variance = (1 - rate) * (self.scale.square() + rate * shift.square()) + rate * variance
        self.mean.add_(rate * shift)
        self.scale.copy_(variance.sqrt().maximum(_FINEST_SCALE * self.mean.abs() + 1e-12))


class StateValues(nn.Module):
    """A head for state values. With `normalize`, it learns them in standard units, and its last
    layer is rescaled whenever those units change (PopArt: van Hasselt et al. 2016)."""

    def __init__(self, agent: AgentSettings, features: int, normalize: bool = True) -> None:
        super().__init__()
        self.dense = dense_layers(features, agent.hidden, agent.layer_norm)
        self.last = nn.Linear(agent.hidden[-1], 1)
        for parameter in self.last.parameters():  # The first targets are then rewards, not noise.
            nn.init.zeros_(parameter)
        self.units, self._normalizes = RunningMoments(), normalize

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the values of features [B, 1 + L, F] in units of reward, with no gradient. Also
        returns the last hidden layer, for `errors`."""
        hidden = self.dense(features.flatten(0, 1))
        with torch.no_grad():
            values = self.last(hidden) * self.units.scale + self.units.mean
        return values.view(features.shape[:2]), hidden

    def errors(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Adapts the units to the targets [B, L], and returns the values' errors in those units."""
        if self._normalizes:
            self._adapt(targets, weights)
        values: Tensor = self.last(hidden).view(len(targets), -1)[:, :-1]
        return values - (targets - self.units.mean) / self.units.scale

    @torch.no_grad()
    def _adapt(self, targets: Tensor, weights: Tensor) -> None:
        units, last = self.units, self.last
        scale, offset = units.scale.clone(), last.bias * units.scale + units.mean
        units.observe(targets, weights)
        last.weight.mul_(scale / units.scale)
        # The first values are not worth preserving, and may lie far from their targets.
        last.bias.copy_(torch.where(units.count > 1, (offset - units.mean) / units.scale, 0.0))
