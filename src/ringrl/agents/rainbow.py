"""Rainbow (Hessel et al. 2018): DQN with all its extensions on, and categorical returns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ringrl import DQN, PRESETS, EnvSpec, RefusedError, parts, setting


@dataclass(frozen=True, kw_only=True)
class Rainbow(DQN):
    presets = PRESETS["rainbow"]

    atoms: int = setting(at_least=2)
    v_min: float = setting()
    v_max: float = setting()
    compress_values: bool = setting()
    """Puts the atoms closer together near 0, so that one support suits rewards of many sizes."""

    def check_settings(self) -> None:
        super().check_settings()
        if self.v_max <= self.v_min:
            raise RefusedError(
                f"--set v_max got {self.v_max}, but must be above v_min, {self.v_min}."
            )

    def make_distribution(self, env: EnvSpec) -> "Categorical":
        env.require_one_choice()  # A mean of several choices' logits has no best option.
        shape = self.v_min, self.v_max, self.atoms
        even = torch.linspace(*shape, dtype=torch.float64).float()
        return Categorical(parts.compressed_support(*shape) if self.compress_values else even)


class Categorical(parts.ReturnDistribution):
    """The outputs are the logits of the returns in `support` (Bellemare et al. 2017)."""

    are_logits = True
    support: Tensor

    def __init__(self, support: Tensor) -> None:
        super().__init__()
        self.size = len(support)
        self.register_buffer("support", support, persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.support

    def loss(self, taken: Tensor, rewards: Tensor, discounts: Tensor, following: Tensor) -> Tensor:
        returns = rewards[:, None] + discounts[:, None] * self.support
        return parts.divergence(taken, parts.project(returns, following.softmax(1), self.support))
