"""Twin critics, which value state-action pairs and own their regression."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ringrl.agents.losses import compressed_support, critic_loss, cross_entropy, project
from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.backbone import Backbone
from ringrl.agents.parts.dense import scale_rows_to_one
from ringrl.agents.parts.mean_head import MeanHead
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.algorithm import Loss
from ringrl.core.errors import RefusedError

Pairs = tuple[Tensor, Tensor]
"""Features [B, F], and the actions that go with them."""

_LARGEST_REWARD, _SHORTEST_HORIZON, _LONGEST_HORIZON = 4.0, 100, 10_000
"""The outermost atoms are worth this normalised reward, paid over the discount's horizon. Even a
short horizon needs room for one rare reward, which normalisation can leave at several hundred."""
_STANDBY_WEIGHT = 1e-4
"""An unused mean head must be ready to take over. At this weight Adam trains its own rows at the
full rate, and the layers below hardly notice it."""


@dataclass(frozen=True)
class Returns:
    """B returns, each with its mean and perhaps a categorical distribution.

    Arithmetic with a tensor [B] moves both, so one formula for a target serves any critic."""

    mean: Tensor
    atoms: Tensor | None = None
    probabilities: Tensor | None = None

    def __add__(self, terms: Tensor) -> "Returns":
        atoms = None if self.atoms is None else terms[..., None] + self.atoms
        return Returns(terms + self.mean, atoms, self.probabilities)

    def __sub__(self, terms: Tensor) -> "Returns":
        atoms = None if self.atoms is None else self.atoms - terms[..., None]
        return Returns(self.mean - terms, atoms, self.probabilities)

    def __mul__(self, factors: Tensor) -> "Returns":
        atoms = None if self.atoms is None else factors[..., None] * self.atoms
        return Returns(factors * self.mean, atoms, self.probabilities)

    __radd__, __rmul__ = __add__, __mul__

    def on(self, support: Tensor) -> Tensor:
        """The probabilities of the atoms in `support`. -> [B, N]"""
        if self.atoms is None or self.probabilities is None:
            return project(self.mean[:, None], torch.ones_like(self.mean[:, None]), support)
        return project(self.atoms, self.probabilities, support)


class Critics(nn.Module):
    """Two heads from `agent.make_head`, which read a backbone's features and an action.
    With `privileged`, its features follow the backbone's.

    With `atoms` and normalised rewards, each learns a categorical distribution. That learns faster
    than a mean, but resolves only returns near the rewards' scale. So if the agent has a mean head,
    it takes over as the rewards' tail gets heavy.

    If the heads have batch norm, pass the batch's other pairs as `beside`. Stored actions and the
    policy's differ, so statistics of one kind alone would shift the other's values (Bhatt et al.
    2024).
    """

    support: Tensor | None

    def __init__(
        self,
        agent: AgentSettings,
        backbone: Backbone,
        atoms: int = 0,
        batch_norm: bool = False,
        privileged: Backbone | None = None,
    ) -> None:
        super().__init__()
        normalizer, atoms = backbone.normalizer, atoms if agent.normalize_rewards else 0
        self.parts = ActionParts(normalizer.env)
        outputs = atoms + MeanHead.OUTPUTS if agent.mean_head else atoms or 1
        inputs = backbone.width + (privileged.width if privileged else 0) + self.parts.coding.width
        self.twins = nn.ModuleList(agent.make_head(inputs, outputs) for _ in range(2))
        self.register_buffer("support", _support(agent, atoms) if atoms else None)
        self.mean_head = MeanHead() if agent.mean_head else None
        self._has_batch_norm = batch_norm
        # Unlike a bound method, a function is not copied along with the target critics.
        self._resolution: Callable[[], Tensor | None] = lambda: normalizer.resolution()

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Both critics' values. Batch norm uses its running statistics. -> [B, 2]"""
        return self._values(self._outputs((features, actions), None, is_training=False))

    def first(self, features: Tensor, actions: Tensor) -> Tensor:
        """The first critic's values, at half the cost of both. -> [B]"""
        if self._has_batch_norm:
            self.eval()
        return self._value(self.twins[0](self._joined(features, actions)))

    def lesser(self, features: Tensor, actions: Tensor, beside: Pairs | None = None) -> Returns:
        """The returns of the critic with the lower value, as in Fujimoto et al. 2018."""
        outputs = self._outputs((features, actions), beside, is_training=beside is not None)
        q = self._values(outputs)
        if self.support is None:
            return Returns(q.min(1).values)
        first, second = map(self._logits, outputs)
        logits = torch.where(q[:, :1] < q[:, 1:], first, second)
        return Returns(q.min(1).values, self.support, logits.softmax(1))

    def mixed(self, features: Tensor, actions: Tensor, beside: Pairs | None = None) -> Returns:
        """An even mixture of both critics' returns, which has no bias from their disagreement."""
        outputs = self._outputs((features, actions), beside, is_training=beside is not None)
        mean = self._values(outputs).mean(1)
        if self.support is None:
            return Returns(mean)
        first, second = (self._logits(each).softmax(1) for each in outputs)
        return Returns(mean, self.support, (first + second) / 2)

    def loss(
        self,
        features: Tensor,
        actions: Tensor,
        targets: Returns | Tensor,
        beside: Pairs | None = None,
    ) -> Loss:
        """Both critics' loss for each of the B targets, which may be plain values."""
        targets = targets if isinstance(targets, Returns) else Returns(targets)
        outputs = self._outputs((features, actions), beside, is_training=True)
        errors = self._values(outputs) - targets.mean[:, None]
        if self.support is None:
            losses = self._mean_loss(outputs, targets.mean)
        else:
            probabilities, (first, second) = targets.on(self.support), map(self._logits, outputs)
            losses = cross_entropy(first, probabilities) + cross_entropy(second, probabilities)
            if self.mean_head:
                weight, of_mean = self._mean_weight(), self._mean_loss(outputs, targets.mean)
                losses = (1 - weight) * losses + (weight + _STANDBY_WEIGHT) * of_mean
        return Loss(losses, errors.abs().mean(1), {"mean_target": targets.mean})

    def regrets(self, features: Tensor, chosen: Tensor, stored: Tensor) -> Tensor:
        """How much less the stored actions are worth than those that the policy chose. -> [B]"""
        q: Tensor = self(torch.cat([features, features]), torch.cat([chosen, stored]))
        of_chosen, of_stored = q.mean(1).chunk(2)
        return of_chosen - of_stored

    def scale_rows_to_one(self) -> None:
        for twin in self.twins:
            scale_rows_to_one(twin, MeanHead.OUTPUTS if self.mean_head else 0)

    def _outputs(self, pairs: Pairs, beside: Pairs | None, is_training: bool) -> list[Tensor]:
        """Each twin's outputs [B, N]: any logits, and then any outputs of the mean head."""
        inputs = self._joined(*pairs)
        if self._has_batch_norm:
            if is_training and len(inputs) < 2:
                raise RefusedError(
                    "Batch norm needs --batch-size 2 or more, or --set batch_norm=false."
                )
            self.train(is_training)
        if not (self._has_batch_norm and beside):
            return [twin(inputs) for twin in self.twins]
        both = torch.cat([inputs, self._joined(*beside)])
        return [_first_rows(twin, both, len(inputs)) for twin in self.twins]

    def _values(self, outputs: list[Tensor]) -> Tensor:
        return torch.stack([self._value(each) for each in outputs], 1)

    def _value(self, outputs: Tensor) -> Tensor:
        if self.support is None:
            return self._mean(outputs)
        of_atoms = self._logits(outputs).softmax(1) @ self.support
        if self.mean_head is None:
            return of_atoms
        return of_atoms + self._mean_weight() * (self._mean(outputs) - of_atoms)

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs if self.mean_head is None else outputs[:, : -MeanHead.OUTPUTS]

    def _mean_weight(self) -> Tensor:
        """The mean head's weight against the atoms', in a value and in the loss."""
        resolution = self._resolution()
        assert resolution is not None  # Atoms need normalised rewards.
        return (2 - 2 * resolution).clamp_max(1)

    def _mean(self, outputs: Tensor) -> Tensor:
        if self.mean_head is None:
            return outputs.squeeze(1)
        values: Tensor = self.mean_head(outputs[:, -MeanHead.OUTPUTS], self._resolution())
        return values

    def _mean_loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        q = torch.stack([self._mean(each) for each in outputs], 1)
        if self.mean_head is None:
            return critic_loss(q, targets)
        precisions = torch.stack([each[:, -1] for each in outputs], 1)
        return self.mean_head.loss(q, targets[:, None], precisions, self._resolution()).sum(1)

    def _joined(self, features: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([features, self.parts.encode(actions)], 1)


def _support(agent: AgentSettings, atoms: int) -> Tensor:
    gamma = agent.schedules["gamma"]
    horizon = 1 / max(1 - max(gamma.start, gamma.end), 1 / _LONGEST_HORIZON)
    largest = _LARGEST_REWARD * max(horizon, _SHORTEST_HORIZON)
    return compressed_support(-largest, largest, atoms)


def _first_rows(layers: nn.Module, inputs: Tensor, count: int) -> Tensor:
    """Computes `layers(inputs)[:count]`, and skips a last dense layer for the other rows."""
    if type(layers) is not nn.Sequential or type(layers[-1]) is not nn.Linear:
        return layers(inputs)[:count]  # type: ignore[no-any-return]
    *body, last = layers
    for layer in body:
        inputs = layer(inputs)
    return last(inputs[:count])  # type: ignore[no-any-return]
