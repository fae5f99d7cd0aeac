"""QR-DQN (Dabney et al. 2018): DQN that learns the quantiles of each action's return."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ringrl.agents.dqn import DQN
from ringrl.agents.losses import quantile_huber_loss
from ringrl.agents.parts.q_network import QNetwork
from ringrl.core.batch import Transitions
from ringrl.core.settings import require
from ringrl.core.specs import EnvSpec


@dataclass(frozen=True, kw_only=True)
class QRDQN(DQN):
    in_reward_units: ClassVar[tuple[str, ...]] = (*DQN.in_reward_units, "kappa")

    layer_norm: bool = True
    quantiles: int = 32
    kappa: float = 1.0
    """Where the Huber loss turns from square to linear. 0 is plain quantile regression."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "above 0", lambda value: value > 0, "quantiles")
        require(self, "0 or more", lambda value: value >= 0, "kappa")

    def make_network(self, env: EnvSpec) -> QNetwork:
        return QNetwork(self, env, self.quantiles)

    def output_loss(
        self, online: QNetwork, outputs: Tensor, next_outputs: Tensor, step: Transitions
    ) -> Tensor:
        samples = step.rewards[:, None] + step.discounts[:, None] * next_outputs
        return quantile_huber_loss(outputs, samples, self.kappa)
