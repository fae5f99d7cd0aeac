"""MuZero's settings, apart from the agent so that its model and its trainer can read them."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import Tensor, nn

from ringrl.agents.agent import Agent
from ringrl.agents.muzero.search import SearchSettings
from ringrl.agents.muzero.targets import Predictions, Unroll
from ringrl.core.algorithm import Loss
from ringrl.core.schedules import Schedule
from ringrl.core.settings import require


@dataclass(frozen=True, kw_only=True)
class MuZeroSettings(Agent):
    tunable: ClassVar[tuple[str, ...]] = (*Agent.tunable, "epsilon", "target_every")
    in_reward_units: ClassVar[tuple[str, ...]] = (*Agent.in_reward_units, "support")

    gamma: float | str = 0.997
    max_grad_norm: float = 10.0
    prioritized: bool = True
    hidden: tuple[int, ...] = (64, 64)
    """The last is also the size of a vector's latent state."""
    channels: int = 64
    latent_map: bool = True
    """Whether an image's latent state is a small map from a residual CNN, as in the papers.
    Otherwise it is a vector from DQN's CNN, at a small part of the cost."""
    blocks: int = 1
    """Residual blocks in the dynamics, and on the way to a map at each size of the image."""
    support: int = 30
    """Squashed values and rewards reach from minus this to this. 30 stands for about 900."""

    search: str = "puct"
    simulations: int = 25
    temperature: float = 0.25
    dirichlet_alpha: float = 0.3
    dirichlet_share: float = 0.25
    considered: int = 16
    """The most actions that Gumbel search tries at the root."""
    entropy: float = 0.0
    """Gumbel search leaves actions about equally likely whose values are nearer than this."""
    random_steps: int = 0
    """The run's first steps take random actions, with no search."""
    epsilon: float | str = 0.0
    """The chance of a random action in place of the search's. A number or a schedule."""
    noise_repeat: float = 0.0
    """The chance that an environment draws its action with the noise of its last step again."""

    unroll: int = 5
    value_weight: float = 0.25
    fresh_values: bool = True
    """Bootstraps from the target network. Otherwise from the stored searches, which is cheaper."""
    greedy_values: bool = False
    """A fresh value is that of the best imagined step, as in Q-learning. Otherwise values are
    those of the replay's own play, with its exploration and its old policies."""
    reanalyse: float = 0.0
    """The share of each batch whose policies are searched again."""

    consistency_weight: float = 2.0
    projection: int = 64
    shift: int = 4
    """With the consistency loss, images move by up to so many pixels. 0 augments nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        why = "none: MuZero's model and stored searches are of one observation, with its own goal"
        require(self, why, lambda value: value == "none", "recurrent", "her")
        counts = ("support", "simulations", "considered", "unroll", "projection")
        require(self, "above 0", lambda value: value > 0, *counts, "dirichlet_alpha")
        weights = ("temperature", "value_weight", "consistency_weight", "entropy")
        require(self, "0 or more", lambda value: value >= 0, *weights)
        require(self, "from 0 to 1", lambda value: 0 <= value <= 1, "dirichlet_share", "reanalyse")
        require(self, "from 0 to below 1", lambda value: 0 <= value < 1, "noise_repeat")
        require(self, "puct or gumbel", lambda value: value in ("puct", "gumbel"), "search")

    @cached_property
    def schedules(self) -> dict[str, Schedule]:
        return super().schedules | {"epsilon": Schedule.parse("epsilon", self.epsilon)}

    def search_settings(self, env_steps: int = 0) -> SearchSettings:
        return SearchSettings(
            simulations=self.simulations,
            gamma=self.schedules["gamma"].at(env_steps),
            is_gumbel=self.search == "gumbel",
            considered=self.considered,
            dirichlet_alpha=self.dirichlet_alpha,
            dirichlet_share=self.dirichlet_share,
            temperature=self.temperature,
            entropy=self.entropy,
            noise_repeat=self.noise_repeat,
        )

    @abstractmethod
    def loss(self, predicted: Predictions, targets: Unroll, policies: Tensor) -> Loss | Tensor: ...

    @abstractmethod
    def make_head(self, features: int, outputs: int) -> nn.Module: ...
