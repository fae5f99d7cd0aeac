"""The policy network of a policy-gradient agent, for continuous, discrete or mixed actions."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.backbone import Backbone
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.specs import EnvSpec

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_LARGEST_LOG_STD = 1.0
_FIRST_OUTPUT_SCALE = 0.01
"""Small first outputs make the first policy about uniform (Andrychowicz et al. 2021)."""


class PlainActor(Backbone):
    """Each discrete choice is categorical. Continuous dimensions are Gaussian, with a standard
    deviation that does not depend on the observation. A draw may lie outside [-1, 1], and
    `bounded` turns it into the action to take."""

    def __init__(
        self,
        agent: AgentSettings,
        env: EnvSpec,
        dtype: torch.dtype = torch.float32,
        *,
        initial_std: float = 1.0,
        **backbone: Any,
    ) -> None:
        """The head comes from `agent.make_head`. Any other keywords go to `Backbone`."""
        super().__init__(agent, env, dtype, **backbone)
        self.parts, coding = ActionParts(env), env.action_coding
        self._dimensions, self._has_choices = coding.dimensions, bool(coding.choices)
        self.head = agent.make_head(self.width, coding.width)
        if isinstance(last := [*self.head.modules()][-1], nn.Linear):
            for parameter in last.parameters():
                parameter.data *= _FIRST_OUTPUT_SCALE
        if coding.dimensions:
            self.log_std = nn.Parameter(torch.full((coding.dimensions,), math.log(initial_std)))

    def greedy(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        means, scores = outputs[:, : self._dimensions], outputs[:, self._dimensions :]
        if not self._dimensions:
            return self.parts.best(scores, masks)
        if not self._has_choices:
            return means.clamp(-1, 1)
        return self.parts.join(means.clamp(-1, 1), self.parts.best(scores, masks))

    def draw(self, outputs: Tensor, masks: Tensor | None, generator: torch.Generator) -> Tensor:
        numbers = None
        if self._dimensions:
            means = outputs[:, : self._dimensions]
            noise = torch.empty(means.shape).normal_(generator=generator)
            numbers = means + self.log_std.exp() * noise
            if not self._has_choices:
                return numbers
        scores = outputs[:, self._dimensions :]
        uniform = torch.empty(scores.shape).uniform_(1e-12, 1, generator=generator)
        choices = self.parts.best(scores - (-uniform.log()).log(), masks)  # the Gumbel-max trick
        return choices if numbers is None else self.parts.join(numbers, choices)

    def bounded(self, draws: Tensor) -> Tensor:
        if not self._dimensions:
            return draws
        numbers = draws[:, : self._dimensions].clamp(-1, 1)
        return (
            self.parts.join(numbers, draws[:, self._dimensions :]) if self._has_choices else numbers
        )

    def excesses(self, outputs: Tensor) -> Tensor:
        """The squared distance of the means from the action's bounds, if they are outside. [B]"""
        if not self._dimensions:
            return torch.zeros(len(outputs), device=outputs.device)
        return (outputs[:, : self._dimensions].abs() - 1).relu().square().sum(1)

    @torch.no_grad()
    def scale_std(self, factor: Tensor, least: Tensor) -> None:
        """Scales the standard deviations, and keeps them from falling below `least` or growing
        without bound."""
        if self._dimensions:
            scaled = self.log_std + factor.log()
            self.log_std.copy_(scaled.maximum(least.log()).clamp(max=_LARGEST_LOG_STD))

    def evaluate(
        self, outputs: Tensor, masks: Tensor | None, draws: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the log probability of each draw, and the policy's entropy there. [B] each"""
        terms = []
        if self._dimensions:
            log_std = self.log_std
            noise = (draws[:, : self._dimensions] - outputs[:, : self._dimensions]) / log_std.exp()
            spread = (log_std + _LOG_ROOT_TWO_PI).sum()
            entropy = (spread + self._dimensions / 2).expand(len(outputs))
            terms.append((-noise.square().sum(1) / 2 - spread, entropy))
        if self._has_choices:
            log_p = self._log_probabilities(outputs[:, self._dimensions :], masks)
            chosen = log_p.gather(2, self.parts.choices(draws)[..., None])
            terms.append((chosen.sum((1, 2)), -(log_p.exp() * log_p).sum((1, 2))))
        (log_probabilities, entropies), *others = terms
        for more_log_probabilities, more_entropies in others:
            log_probabilities = log_probabilities + more_log_probabilities
            entropies = entropies + more_entropies
        return log_probabilities, entropies

    def _log_probabilities(self, scores: Tensor, masks: Tensor | None) -> Tensor:
        """[B, A] -> [B, P, M]"""
        if masks is None and self.parts.coding.is_one_choice:
            return scores[:, None].log_softmax(2)
        return self.parts.by_choice(scores, masks).log_softmax(2)
