"""A model of an offline data set's actions, which shows which actions the data lacks.

Nothing corrects a value that is too high for an action that was never taken, so the policy must be
kept from such actions. A penalty on every departure from the data, as CQL and TD3+BC have, also
overrides data that does show a better action. This model's penalty is zero within the data.
"""

import math

import torch
from torch import Tensor, nn

from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.dense import dense_layers
from ringrl.agents.parts.encoders import make_encoder
from ringrl.agents.parts.normalizer import Normalizer
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.batch import Observations

_RAREST_OPTION = 0.002
"""An option is unseen if its probability is below this fraction of the likeliest option's."""
_WIDEST_DEVIATION = 2.0
"""A continuous action is unseen past this many standard deviations of the data's actions."""
_LOG_STD_RANGE = (-4, 0)


class Behaviour(nn.Module):
    """A Gaussian for the continuous dimensions, and a categorical distribution for each choice."""

    def __init__(self, normalizer: Normalizer, agent: AgentSettings) -> None:
        super().__init__()
        self.parts = ActionParts(normalizer.env)
        coding, width = self.parts.coding, agent.hidden[-1]
        self.encoder, features = make_encoder(normalizer, agent, [width])
        self.head = dense_layers(features, [width])
        self.head.append(nn.Linear(width, 2 * coding.dimensions + coding.options))

    def forward(self, normalized: Observations) -> "SeenActions":
        return SeenActions(self.head(self.encoder(normalized)), self.parts)


def make_behaviour(
    agent: AgentSettings, normalizer: Normalizer, device: torch.device
) -> Behaviour | None:
    """Builds the model if the agent has an `unseen_penalty`."""
    return Behaviour(normalizer, agent).to(device) if agent.unseen_penalty else None


class SeenActions:
    """The data's action distribution in B states, according to the model."""

    def __init__(self, outputs: Tensor, parts: ActionParts) -> None:
        self._parts, self._dimensions = parts, (count := parts.coding.dimensions)
        self._mean, self._logits = outputs[:, :count], outputs[:, 2 * count :]
        low, high = _LOG_STD_RANGE
        self._log_std = low + (high - low) * outputs[:, count : 2 * count].sigmoid()

    def loss(self, actions: Tensor) -> Tensor:
        """The negative log likelihood of the stored actions, less a constant. -> [B]"""
        terms = []
        if self._dimensions:
            deviations = (actions[:, : self._dimensions] - self._mean) / self._log_std.exp()
            terms.append(deviations.square() / 2 + self._log_std)
        if self._parts.coding.choices:
            log_p = self._parts.by_choice(self._logits, None).log_softmax(2)
            terms.append(-log_p.gather(2, self._parts.choices(actions)[..., None]).squeeze(2))
        return torch.cat(terms, 1).sum(1)

    def unseen_options(self) -> Tensor:
        """True for each option that the data lacks. -> [B, options]"""
        logits = self._logits.detach()
        likeliest = self._parts.by_choice(logits, None).amax(2)
        return logits - likeliest.index_select(1, self._parts.choice_of) < math.log(_RAREST_OPTION)

    def distances(self, actions: Tensor) -> Tensor:
        """How far continuous actions lie outside the data. [B, D] -> [B]"""
        reach = _WIDEST_DEVIATION * self._log_std.detach().exp()
        return ((actions - self._mean.detach()).abs() - reach).relu().mean(1)
