"""The network of a stochastic policy, for continuous, discrete or mixed actions."""

from typing import Any

import torch
from torch import Tensor

from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.backbone import Backbone
from ringrl.agents.parts.dense import running_statistics
from ringrl.agents.parts.distributions import Hybrid, SquashedGaussian
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.batch import Observations
from ringrl.core.specs import EnvSpec


class StochasticActor(Backbone):
    def __init__(
        self,
        agent: AgentSettings,
        env: EnvSpec,
        dtype: torch.dtype = torch.float32,
        **backbone: Any,
    ) -> None:
        """The head comes from `agent.make_head`. Any keywords go to `Backbone`."""
        super().__init__(agent, env, dtype, **backbone)
        self.parts, coding = ActionParts(env), env.action_coding
        self.head = agent.make_head(self.width, 2 * coding.dimensions + coding.options)

    def forward(self, observations: Observations) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The Gaussian's mean and log standard deviation, before the tanh. [B, D] each."""
        outputs = super().forward(observations)[:, : 2 * self.parts.coding.dimensions]
        gaussian = SquashedGaussian(outputs, self.draw_noise)
        return gaussian.mean, gaussian.log_std

    def distribution(self, outputs: Tensor, masks: Tensor | None) -> SquashedGaussian | Hybrid:
        """The distribution of actions that the head's outputs describe."""
        if self.parts.coding.choices:
            return Hybrid(outputs, self.draw_noise, self.parts, masks)
        return SquashedGaussian(outputs, self.draw_noise)

    def sample(self, features: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Draws actions for a target, and returns them with their log densities [B].

        Batch norm keeps its running statistics here. Final observations would pull them away from
        the observations that the policy learns on."""
        with running_statistics(self.head):
            return self.distribution(self.head(self.visible(features)), masks).sample()

    def draw_noise(self, mean: Tensor) -> Tensor:
        # Drawing in place is faster to replay than `randn`.
        return torch.empty(mean.shape, device=mean.device).normal_()
