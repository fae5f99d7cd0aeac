"""The settings that every agent has. The parts read these, and `presets.py` has the defaults."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

from torch import nn

from ringrl.agents.parts.dense import dense_layers
from ringrl.core.algorithm import Algorithm
from ringrl.core.errors import RefusedError, unknown_name
from ringrl.core.schedules import Schedule
from ringrl.core.settings import setting
from ringrl.core.specs import EnvSpec


@dataclass(frozen=True, kw_only=True)
class AgentSettings(Algorithm):
    # These five settings say what kind of task it is, and so choose among the presets.
    preset: Literal["tuned", "paper"] = "tuned"
    encoder: str = ""
    """The user's own network for observations, as `--encoder` names it."""
    recurrent: Literal["none", "lstm", "gru"] = "none"
    her: Literal["none", "future", "final"] = "none"
    """Which of an episode's achieved goals may replace the goal that it was given."""
    long_run: bool = False
    """A run that is not given this setting chooses it from its steps."""

    critic_only: tuple[str, ...] = ()
    """The keys of a Dict observation that the critics see, and the policy does not."""
    takes_critic_only: ClassVar[bool] = False
    """Whether the agent has critics that read `AgentTrainer.privileged`."""

    lr: float | str = setting()
    adam_eps: float = setting(above=0)
    weight_decay: float = setting(at_least=0)
    """Decoupled weight decay, as in AdamW."""
    max_grad_norm: float = setting(at_least=0)
    """The norm to which gradients are clipped. 0 turns clipping off."""
    tau: float = setting(above=0, at_most=1)
    """The rate of the target networks' soft update. With 1, they are copied instead."""
    target_every: int = setting(above=0)
    """The updates between copies to the target networks, if `tau` is 1."""

    gamma: float | str = setting()
    n_step: int = setting(above=0)
    cut_returns: bool = setting()
    """Whether a multi-step return ends before an action that is worse than the policy's own."""
    regret_tolerance: float = setting(at_least=0)
    """How much worse an action must look to cut a return. A smaller difference is mostly the
    network's noise. That noise falls with the learning rate, and so does the tolerance."""
    mean_head: bool = setting()
    """Whether expected returns are learnt by a regression that is unbiased for any rewards."""

    normalize_observations: bool = setting()
    clip_observations: bool = setting()
    """Whether normalised outliers are clipped to 10 standard deviations, and not compressed."""
    damp_runaways: bool = setting()
    """Whether steps with huge costs count for less in the observations' statistics."""
    normalize_rewards: bool = setting()
    clip_rewards: bool = setting()
    curiosity: float = setting(at_least=0)
    """The size of a bonus for novel observations, which lasts until rewards are found."""

    prioritized: bool = setting()
    priority_exponent: float = setting(at_least=0, at_most=1)
    importance_exponent: float | str = setting()
    """Prioritized replay's beta. Below 1, surprising outcomes count for more than they should."""
    recency: int = setting(at_least=1, at_most=100)
    """Biases sampling towards recent transitions: a sample is the newest of this many draws."""
    recent_share: float = setting(at_least=0, at_most=1)
    """The fraction of each batch to which `recency` applies."""
    demonstration_share: float = setting(above=0, below=1)
    unseen_penalty: float = setting(at_least=0)
    """The weight of an offline term that keeps the policy from actions which the data lacks."""

    hidden: tuple[int, ...] = setting()
    layer_norm: bool = setting()
    channels: int = setting(above=0)
    """The channels of the CNN's first layer. Later layers have twice as many."""
    small_cnn: bool = setting()
    """Whether a small image, such as a board, gets a CNN. Otherwise it is flattened."""
    board_layers: int = setting(at_least=0)
    """The convolutions of the network for a game's board. With 0, a grid gets the small CNN."""
    subtract_background: bool = setting()
    """Whether the CNN subtracts each pixel's mean over training."""
    global_pool: bool = setting()
    """Whether the dense layers also get the maximum of each of the CNN's last channels."""
    shift: int = setting(at_least=0)
    """The most pixels by which training shifts a stack of images."""

    recurrent_size: int = setting(above=0)
    sequence_length: int = setting(above=0)
    """The steps of each sample that a recurrent agent learns from."""
    burn_in: int = setting(at_least=0)
    """The steps before a sequence that only refresh the stored recurrent state."""
    her_goals: int = setting(above=0)
    """The number of relabelled samples for each sample that keeps its goal."""
    her_horizon: int = setting(above=0)
    """How many steps ahead a relabelled goal may lie."""

    graph: str = "auto"
    """Whether to capture the update and replay it: "auto", "true" or "false"."""
    bf16_products: bool = setting()
    """Whether a compiled update may round the operands of wide matrix products to bf16."""
    publish_every: int = setting(above=0)

    @property
    def beta(self) -> float | str:
        """The paper's name for `importance_exponent`."""
        return self.importance_exponent

    @cached_property
    def schedules(self) -> dict[str, Schedule]:
        names = ("lr", "gamma", "importance_exponent")
        return {name: Schedule.parse(name, getattr(self, name)) for name in names}

    def policy_env(self, env: EnvSpec) -> EnvSpec:
        if not self.critic_only:
            return env
        space = env.observation
        if not self.takes_critic_only:
            raise RefusedError(
                f"--set critic_only needs critics apart from the policy, and {type(self).__name__} "
                "has none that can read hidden parts. Pass --algo sac or ppo."
            )
        if space.kind != "Dict":
            raise RefusedError(
                f"--set critic_only names keys of a Dict observation, but the observation is "
                f"{space!s:.100}. Give the hidden values a key of their own."
            )
        for key in (key for key in self.critic_only if key not in space.parts):
            raise unknown_name("key of the observation in --set critic_only:", key, space.parts)
        parts = {key: part for key, part in space.parts.items() if key not in self.critic_only}
        if not parts:
            raise RefusedError("--set critic_only hides the whole observation. Leave a key out.")
        return replace(env, observation=replace(space, parts=parts))

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """Builds the layers that follow the encoder. [B, features] -> [B, outputs]"""
        layers = dense_layers(features, self.hidden, self.layer_norm)
        return layers.append(nn.Linear(self.hidden[-1], outputs))
