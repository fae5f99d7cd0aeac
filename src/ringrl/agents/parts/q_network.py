"""The value agents' network: from observations to an estimate of each action's return."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ringrl.agents.losses import dueling, of_actions, only_allowed
from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.encoders import EncoderSettings, describe, encode, make_encoder
from ringrl.agents.parts.mean_head import MeanHead
from ringrl.agents.parts.normalizer import Normalizer
from ringrl.agents.parts.recurrent_core import Memory
from ringrl.agents.parts.sequences import Unrolled
from ringrl.core.batch import Observations, Transitions
from ringrl.core.specs import EnvSpec

LARGEST_GAP = 1.0
"""Advantage learning widens a gap only up to this size, which is a typical reward. Errors cannot
change the order of actions that lie further apart."""


class ValueSettings(EncoderSettings, Protocol):
    """The settings and methods of DQN that shape its network."""

    @property
    def hidden(self) -> tuple[int, ...]: ...
    @property
    def dueling(self) -> bool: ...
    @property
    def noisy(self) -> bool: ...
    @property
    def shift(self) -> int: ...
    @property
    def mean_head(self) -> bool: ...
    @property
    def applied_advantage_learning(self) -> float: ...
    def make_normalizer(self, env: EnvSpec) -> Normalizer: ...
    def make_memory(
        self, env: EnvSpec, features: int, hidden: tuple[int, ...]
    ) -> Memory | None: ...
    def make_head(self, features: int, outputs: int) -> nn.Module: ...


class Estimates(NamedTuple):
    """What a network says of each action, [B, actions, ...], or of one for each state, [B, ...]."""

    q: Tensor
    outputs: Tensor
    """N for each: DQN's value again, or a distribution's quantiles or logits."""
    precisions: Tensor
    """The mean head's second output. A network that has none repeats `q` here."""


class QNetwork(nn.Module):
    """Has a value for each action, and for DQN's subclasses a distribution of returns.

    Where actions have too many combinations, it has them for each option of each part, and an
    action's are the mean of its parts'. Then the best action is each part's best option.
    """

    def __init__(self, agent: ValueSettings, env: EnvSpec, distribution_size: int = 0) -> None:
        super().__init__()
        env.require_discrete()
        self.is_dueling, self.has_masks = agent.dueling, env.has_action_masks
        self._advantage_learning = agent.applied_advantage_learning
        self.parts = None if env.action_coding.is_one_choice else ActionParts(env)
        self.distribution_size = distribution_size
        self.mean_head = MeanHead() if agent.mean_head else None
        width = distribution_size + MeanHead.OUTPUTS if agent.mean_head else distribution_size or 1
        self.shape = (env.action_coding.options + agent.dueling, width)
        self.precision = torch.float32
        """Of the encoder. Actions often differ by less than bf16 could tell apart in the head."""
        self.is_learning = self.is_target = False
        self.normalizer = agent.make_normalizer(env)
        self.encoder, features = make_encoder(
            self.normalizer, agent, agent.hidden, agent.noisy, agent.shift
        )
        self.memory = agent.make_memory(env, features, agent.hidden[-1:])
        features = self.memory.features if self.memory else features
        self.head = agent.make_head(features, self.shape[0] * self.shape[1])
        self.description = describe(self.encoder, *filter(None, [self.memory]))

    def forward(self, observations: Observations) -> Tensor:
        """[B, actions]"""
        q = self.estimate(observations).q
        return q if self.has_masks else self.as_returns(q, None)  # which would need the masks

    def outputs(self, observations: Observations) -> Tensor:
        """[B, actions, N]"""
        return self.estimate(observations).outputs

    def encode(self, observations: Observations) -> Tensor:
        return encode(self.encoder, self.normalizer(observations), self.precision)

    def estimate(self, observations: Observations) -> Estimates:
        if isinstance(observations, Unrolled):
            features = observations.target if self.is_target else observations.online
        else:
            features = self.encode(observations)
            features = self.memory(features, None)[0] if self.memory else features
        outputs: Tensor = self.head(features).unflatten(1, self.shape)
        outputs = dueling(outputs) if self.is_dueling else outputs
        if self.mean_head is None:
            outputs = self.read_distribution(outputs)
            return Estimates(q := self.mean_of(outputs), outputs, q)
        q = self.in_own_units(self.mean_head.values(outputs[..., -2], self.normalizer.resolution()))
        size = self.distribution_size
        distribution = self.read_distribution(outputs[..., :size]) if size else q[..., None]
        return Estimates(q, distribution, outputs[..., -1])

    def read_distribution(self, outputs: Tensor) -> Tensor:
        return self.in_own_units(outputs)

    def in_own_units(self, values: Tensor) -> Tensor:
        """A loss works in normalised rewards, and everything else in the environment's."""
        return values if self.is_learning else self.normalizer.in_reward_units(values)

    def mean_of(self, outputs: Tensor) -> Tensor:
        """[..., N] -> [...]"""
        return outputs.mean(-1) if self.shape[1] > 1 else outputs.squeeze(-1)

    def taken(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """[B, actions, N] -> [B, N]"""
        if self.parts is None:
            return of_actions(outputs, actions)
        return (outputs * self.parts.one_hot(actions)[..., None]).sum(1) / actions.shape[1]

    def value_of(self, q: Tensor, actions: Tensor) -> Tensor:
        """[B, actions] -> [B]"""
        return self.taken(q[..., None], actions).squeeze(1)

    def select(self, estimates: Estimates, actions: Tensor) -> Estimates:
        q, outputs, precisions = estimates
        return Estimates(
            self.value_of(q, actions),
            self.taken(outputs, actions),
            self.value_of(precisions, actions),
        )

    def gaps(self, q: Tensor, actions: Tensor, masks: Tensor | None) -> Tensor:
        """How far each action's value is behind the best allowed action's. -> [B]"""
        return self.value_of(q, self.best(q, masks)) - self.value_of(q, actions)

    def best(self, q: Tensor, masks: Tensor | None) -> Tensor:
        if self.parts is None:
            return only_allowed(q, masks).argmax(1)
        return self.parts.by_choice(q, masks).argmax(2)

    def as_returns(self, q: Tensor, masks: Tensor | None) -> Tensor:
        """Adds what advantage learning took off, which keeps the actions' order. [B, actions]"""
        if self.is_learning or not self._advantage_learning:
            return q
        if self.parts is None:
            best, count = only_allowed(q, masks).amax(1, keepdim=True), 1
        else:
            each = self.parts.by_choice(q, masks).amax(2)
            best, count = each.index_select(1, self.parts.choice_of), each.shape[1]
        largest = self.in_own_units(torch.full_like(q, count * LARGEST_GAP))
        return q + self._advantage_learning * (best - q).minimum(largest)

    def conservative_loss(self, q: Tensor, step: Transitions) -> Tensor:
        """Kumar et al. 2020, equation 4. -> [B]"""
        masks = step.action_masks
        options = only_allowed(q, masks)[:, None]
        options = options if self.parts is None else self.parts.by_choice(q, masks)
        return options.logsumexp(2).mean(1) - self.value_of(q, step.actions)
