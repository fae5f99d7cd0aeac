"""The action distributions of a stochastic policy, built from its head's outputs."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ringrl.agents.losses import squashed_sample
from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.behaviour import SeenActions
from ringrl.agents.parts.exploration import GaussianNoise

_LOG_STD_RANGE = (-20, 2)


class SquashedGaussian:
    """The distribution of continuous actions: a Gaussian, squashed by tanh."""

    def __init__(self, outputs: Tensor, draw_noise: Callable[[Tensor], Tensor]) -> None:
        self._outputs, self._draw_noise = outputs, draw_noise
        self._halves: tuple[Tensor, Tensor] | None = None

    @property
    def mean(self) -> Tensor:
        return self._split()[0]

    @property
    def log_std(self) -> Tensor:
        return self._split()[1]

    def greedy(self) -> Tensor:
        return self.mean.tanh()

    def explore(self, noise: GaussianNoise, is_uniform: bool) -> Tensor:
        if is_uniform:
            return torch.empty(self.mean.shape).uniform_(-1, 1, generator=noise.generator)
        if noise.is_urgent:
            return self._explore_in_python(noise)
        return (self.mean + self.log_std.exp() * noise(self.mean.shape)).tanh()

    def sample(self) -> tuple[Tensor, Tensor]:
        """Draws actions [B, D] by reparameterisation, and returns their log densities [B] too."""
        return squashed_sample(self.mean, self.log_std, self._draw_noise(self.mean))

    def target_entropy(self, per_dimension: float, fraction_of_choices: float) -> float:
        return per_dimension * self.mean.shape[1]

    def cloning_loss(self, actions: Tensor) -> Tensor:
        return (self.greedy() - actions).square().mean(1)

    def unseen_loss(self, seen: SeenActions) -> Tensor:
        return seen.distances(self.greedy())

    def _split(self) -> tuple[Tensor, Tensor]:
        if self._halves is None:
            mean, log_std = self._outputs.chunk(2, 1)
            self._halves = mean, log_std.clamp(*_LOG_STD_RANGE)
        return self._halves

    def _explore_in_python(self, noise: GaussianNoise) -> Tensor:
        """Draws one robot's action. The caches go cold while a robot moves, and each of torch's
        operators then takes about as long as all of this."""
        (outputs,), (least, most) = self._outputs.tolist(), _LOG_STD_RANGE
        size = len(outputs) // 2
        actions = [
            math.tanh(mean + math.exp(min(max(log_std, least), most)) * draw)
            for mean, log_std, draw in zip(
                outputs, outputs[size:], noise.as_list(size), strict=False
            )
        ]
        return torch.from_numpy(np.array([actions], np.float32))


class Hybrid:
    """A categorical distribution for each discrete choice, and a Gaussian for any continuous
    dimensions. All are independent, given the observation."""

    def __init__(
        self,
        outputs: Tensor,
        draw_noise: Callable[[Tensor], Tensor],
        parts: ActionParts,
        masks: Tensor | None,
    ) -> None:
        self._parts, self._masks, self._dimensions = parts, masks, parts.coding.dimensions
        end = 2 * self._dimensions
        self._gaussian = SquashedGaussian(outputs[:, :end], draw_noise) if end else None
        self._log_p = parts.by_choice(outputs[:, end:], masks).log_softmax(2)

    def greedy(self) -> Tensor:
        numbers = self._gaussian.greedy() if self._gaussian else None
        return self._parts.join(numbers, self._log_p.argmax(2))

    def explore(self, noise: GaussianNoise, is_uniform: bool) -> Tensor:
        numbers = self._gaussian.explore(noise, is_uniform) if self._gaussian else None
        log_p = self._log_p.masked_fill(self._parts.allowed(self._masks) & is_uniform, 0)
        return self._parts.join(numbers, _draw(log_p, noise.generator))

    def sample(self) -> tuple[Tensor, Tensor]:
        """Draws actions and their log densities. The choices' term in a log density is replaced by
        its expectation, which has a gradient."""
        numbers, log_densities = self._gaussian.sample() if self._gaussian else (None, 0)
        expected = (self._log_p.exp() * self._log_p).sum((1, 2))
        return self._parts.join(numbers, _draw(self._log_p)), log_densities + expected

    def choice_loss(self, actions: Tensor, q: Tensor, q_of: Callable[[Tensor], Tensor]) -> Tensor:
        """The policy gradient for the choices, which cannot be reparameterised. It is REINFORCE on
        two draws, with each draw as the other's baseline. -> [B]"""
        with torch.no_grad():
            numbers = actions[:, : self._dimensions] if self._dimensions else None
            others = self._parts.join(numbers, _draw(self._log_p))
            advantages = q - q_of(others)
        return advantages * (self._log_probability(others) - self._log_probability(actions)) / 2

    def target_entropy(self, per_dimension: float, fraction_of_choices: float) -> Tensor:
        """The choices aim at a fraction of the most entropy that their masks allow."""
        largest = self._parts.allowed(self._masks).float().sum(2).log().sum(1).mean()
        return per_dimension * self._dimensions + fraction_of_choices * largest

    def cloning_loss(self, actions: Tensor) -> Tensor:
        loss = -self._log_probability(actions) / self._log_p.shape[1]
        if self._gaussian:
            return loss + self._gaussian.cloning_loss(actions[:, : self._dimensions])
        return loss

    def unseen_loss(self, seen: SeenActions) -> Tensor:
        """The probability of options that the data lacks, plus the Gaussian's distance from it."""
        is_unseen = self._parts.by_choice(seen.unseen_options().float(), self._masks) > 0
        loss = (self._log_p.exp() * is_unseen).sum(2).mean(1)
        return loss + self._gaussian.unseen_loss(seen) if self._gaussian else loss

    def _log_probability(self, actions: Tensor) -> Tensor:
        return self._log_p.gather(2, self._parts.choices(actions)[..., None]).sum((1, 2))


def _draw(log_p: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """The Gumbel-max trick. [B, P, M] -> [B, P]"""
    uniform = torch.rand(log_p.shape, generator=generator, device=log_p.device).clamp_min(1e-12)
    return (log_p.detach() - (-uniform.log()).log()).argmax(2)
