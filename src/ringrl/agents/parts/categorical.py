"""Returns as probabilities over fixed values, the atoms (Bellemare et al. 2017)."""

import torch
from torch import Tensor

from ringrl.agents.losses import compressed_support, divergence, project
from ringrl.agents.parts.q_network import ReturnDistribution


class CategoricalReturns(ReturnDistribution):
    """The outputs are the logits of the returns in `support`."""

    are_logits = True
    support: Tensor

    def __init__(self, low: float, high: float, atoms: int, compress: bool = False) -> None:
        super().__init__()
        self.size = atoms
        even = torch.linspace(low, high, atoms, dtype=torch.float64).float()
        support = compressed_support(low, high, atoms) if compress else even
        self.register_buffer("support", support, persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.support

    def loss(self, taken: Tensor, rewards: Tensor, discounts: Tensor, following: Tensor) -> Tensor:
        returns = rewards[:, None] + discounts[:, None] * self.support
        return divergence(taken, project(returns, following.softmax(1), self.support))
