"""MuZero's settings, in a class of their own so that the model and the trainer can import them."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from torch import Tensor

from ringrl import PRESETS, Agent, Loss, RefusedError, Schedule, setting
from ringrl.agents.muzero.search import SearchSettings
from ringrl.agents.muzero.targets import Predictions, Unroll


@dataclass(frozen=True, kw_only=True)
class MuZeroSettings(Agent):
    presets = PRESETS["muzero"]
    plays_games = True
    tunable: ClassVar[tuple[str, ...]] = (*Agent.tunable, "epsilon", "target_every")

    latent_map: bool = setting()
    """Whether an image's latent state is a small map from a residual CNN, as in the papers.
    Otherwise it is a vector from DQN's CNN, which costs far less."""
    blocks: int = setting()
    """The residual blocks in the dynamics, and at each image size on the way to a latent map."""
    action_layers: bool = setting()
    """Whether each action also has a dense layer of its own in the dynamics of a latent vector."""
    support: int = setting(above=0)
    """The range of squashed values and rewards, on either side of 0. 30 stands for about 900."""

    search: Literal["puct", "gumbel"] = setting()
    simulations: int = setting(above=0)
    temperature: float = setting(at_least=0)
    dirichlet_alpha: float = setting(above=0)
    dirichlet_share: float = setting(at_least=0, at_most=1)
    considered: int = setting(above=0)
    """The most actions that Gumbel search tries at the root."""
    entropy: float = setting(at_least=0)
    """Gumbel search keeps actions about equally likely if their values differ by less than this."""
    random_steps: int = setting()
    """The number of steps at the run's start that take random actions, with no search."""
    epsilon: float | str = setting()
    """The probability of a random action in place of the search's. A number or a schedule."""
    noise_repeat: float = setting(at_least=0, below=1)
    """The probability that an environment draws its action with its last step's noise again."""

    unroll: int = setting(above=0)
    value_weight: float = setting(at_least=0)
    fresh_values: bool = setting()
    """Whether targets bootstrap from the target network. The stored searches are cheaper."""
    greedy_values: bool = setting()
    """Whether a fresh value is that of the best imagined step, as in Q-learning. Otherwise it is
    the value of the stored play, with its exploration and its old policies."""
    advantage_learning: float = setting(at_least=0, below=1)
    """A reward's target is lowered by this fraction of its action's gap to the best action. Only
    fresh, greedy values give those gaps."""
    reanalyse: float = setting(at_least=0, at_most=1)
    """The fraction of each batch whose policies are searched again."""

    consistency_weight: float = setting(at_least=0)
    projection: int = setting(above=0)

    def check_settings(self) -> None:
        for name in ("recurrent", "her"):
            if getattr(self, name) != "none":
                raise RefusedError(
                    f"--set {name} cannot go with MuZero, whose model and stored searches assume "
                    "one observation and its own goal."
                )
        super().check_settings()

    @cached_property
    def schedules(self) -> dict[str, Schedule]:
        return super().schedules | {"epsilon": Schedule.parse("epsilon", self.epsilon)}

    @property
    def widening(self) -> float:
        """The strength of advantage learning that is in effect."""
        return self.advantage_learning if self.fresh_values and self.greedy_values else 0.0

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
