"""Rainbow (Hessel et al. 2018): DQN with all its options on, and categorical returns."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ringrl.agents.dqn import DQN
from ringrl.agents.losses import compressed_support, divergence, project
from ringrl.agents.parts.q_network import QNetwork
from ringrl.core.batch import Transitions
from ringrl.core.settings import require
from ringrl.core.specs import EnvSpec


@dataclass(frozen=True, kw_only=True)
class Rainbow(DQN):
    in_reward_units: ClassVar[tuple[str, ...]] = (*DQN.in_reward_units, "v_min", "v_max")
    prioritizes_losses: ClassVar[bool] = True

    noisy: bool = True
    prioritized: bool = True
    priority_exponent: float = 0.5
    epsilon_final: float = 0.0
    epsilon_steps: int = 0

    atoms: int = 51
    v_min: float = -300.0
    v_max: float = 300.0
    compress_values: bool = True
    """Puts the atoms closer together near 0, so that one support suits rewards of many sizes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "2 or more", lambda value: value >= 2, "atoms")
        require(self, f"above v_min, {self.v_min}", lambda value: value > self.v_min, "v_max")

    @classmethod
    def env_defaults(cls, env: EnvSpec) -> dict[str, Any]:
        own: dict[str, Any] = {"double": True}
        # Noisy layers alone would leave many states of a table unvisited.
        own |= {} if env.observation.is_tabular else {"epsilon_final": 0.0, "epsilon_steps": 0}
        for_atari = {"v_min": -10.0, "v_max": 10.0, "compress_values": False}
        return super().env_defaults(env) | own | (for_atari if env.is_atari else {})

    def make_network(self, env: EnvSpec) -> QNetwork:
        env.require_one_choice()  # a mean of the parts' logits has no best option
        return CategoricalNetwork(self, env)

    def output_loss(
        self, online: QNetwork, outputs: Tensor, next_outputs: Tensor, step: Transitions
    ) -> Tensor:
        support = online.get_buffer("returns")
        returns = step.rewards[:, None] + step.discounts[:, None] * support
        return divergence(outputs, project(returns, next_outputs.softmax(1), support))


class CategoricalNetwork(QNetwork):
    """Its outputs are the logits of the returns in `support` (Bellemare et al. 2017)."""

    returns: Tensor

    def __init__(self, agent: Rainbow, env: EnvSpec) -> None:
        super().__init__(agent, env, agent.atoms)
        shape = agent.v_min, agent.v_max, agent.atoms
        even = torch.linspace(*shape, dtype=torch.float64).float()
        support = compressed_support(*shape) if agent.compress_values else even
        self.register_buffer("returns", support, persistent=False)

    @property
    def support(self) -> Tensor:
        return self.in_own_units(self.returns)

    def read_distribution(self, outputs: Tensor) -> Tensor:
        return outputs

    def mean_of(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) @ self.support
