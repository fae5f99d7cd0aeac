"""The way from observations to features: the normalizer, the encoder and any recurrent core."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ringrl.agents.parts.encoders import describe, encode, make_encoder
from ringrl.agents.parts.normalizer import Normalizer
from ringrl.agents.parts.recurrent_core import RecurrentCore
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.batch import Observations
from ringrl.core.specs import EnvSpec


@dataclass(frozen=True)
class Unrolled:
    """The observations in a recurrent agent's transitions. A step means little without those
    before it, so this holds the features that each recurrent core computed for the step."""

    by_core: dict[RecurrentCore | None, Tensor]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Unrolled":
        return Unrolled({core: change(features) for core, features in self.by_core.items()})


class Features(NamedTuple):
    """A function from observations to features [B, F]. It holds no weights of its own."""

    normalizer: Normalizer
    encoder: nn.Module
    core: RecurrentCore | None
    dtype: torch.dtype
    """The encoder's precision. Heads stay in float32, since bf16 cannot tell close values apart."""
    privileged: "Features | None" = None
    """The features of the parts that only critics see. They follow the policy's features."""

    def __call__(self, observations: Observations) -> Tensor:
        if isinstance(observations, Unrolled):
            return observations.by_core[self.core]
        features = self.step(observations, None)[0]
        if self.privileged is None:
            return features
        return torch.cat([features, self.privileged(observations)], 1)

    def step(
        self, observations: Observations, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns one step's features, and the recurrent core's new state if there is a core."""
        encoded = self.encode(observations)
        return self.core(encoded, state) if self.core else (encoded, None)

    def encode(self, observations: Observations) -> Tensor:
        return encode(self.encoder, self.normalizer(observations), self.dtype)


class Backbone(nn.Module):
    """The base class of an acting network. A subclass adds a `head` that takes `width` features.

    `hidden` gives the widths of the encoder's dense layers. By default, vectors are only
    concatenated and an image ends in `image_features`, which suits a head that is an MLP itself.
    """

    head: nn.Module

    def __init__(
        self,
        agent: AgentSettings,
        env: EnvSpec,
        dtype: torch.dtype = torch.float32,
        *,
        hidden: Sequence[int] = (),
        image_features: int = 64,
        noisy: bool = False,
        damp_spikes: bool = False,
    ) -> None:
        super().__init__()
        self._dtype, self._hides_parts = dtype, bool(agent.critic_only)
        self.normalizer = Normalizer(agent, env, damp_spikes)
        layers = hidden or ([image_features] if self.normalizer.raw_space.has_image else [])
        self.encoder, self.width = make_encoder(self.normalizer, agent, layers, noisy, agent.shift)
        self.memory: RecurrentCore | None = None
        """The recurrent core. Stored weights use this name."""
        if agent.recurrent != "none":
            kind, size = agent.recurrent, agent.recurrent_size
            self.memory = RecurrentCore(kind, size, env, self.width, hidden[-1:])
            self.width = self.memory.features

    def forward(self, observations: Observations) -> Tensor:
        return self.from_features(self.features(observations))

    def from_features(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.visible(features))
        return outputs

    def visible(self, features: Tensor) -> Tensor:
        """Drops any privileged features, which follow this network's own."""
        return features[:, : self.width] if self._hides_parts else features

    @property
    def features(self) -> Features:
        return Features(self.normalizer, self.encoder, self.memory, self._dtype)

    def feature_parameters(self) -> list[nn.Parameter]:
        """The parameters of the encoder and the recurrent core, without the head's."""
        return [*self.encoder.parameters(), *(self.memory.parameters() if self.memory else ())]

    @property
    def description(self) -> str:
        return describe(self.encoder, *filter(None, [self.memory]), self.head)
