"""The settings and the replaceable parts that all of the built-in agents have."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import torch
from torch import nn

from ringrl.agents.parts.normalizer import Normalizer
from ringrl.agents.parts.optimizers import AdamW, Optimizer
from ringrl.agents.parts.recurrent_core import Memory, state_size
from ringrl.core.algorithm import Algorithm, RunDefaults
from ringrl.core.errors import RefusedError
from ringrl.core.schedules import Schedule
from ringrl.core.settings import apply_settings, require
from ringrl.core.specs import ACHIEVED, CONTINUES, DESIRED, STATE, ArraySpec, EnvSpec, ReplaySpec

_FEWEST_SEQUENCES = 8
_MOST_RECENCY = 100


@dataclass(frozen=True, kw_only=True)
class Agent(Algorithm):
    """The defaults here are for vectors, and `env_defaults` has those for images.

    A setting that may be text takes a schedule, such as "linear:3e-4:0".
    """

    tunable: ClassVar[tuple[str, ...]] = ("lr", "gamma", "importance_exponent", "beta")
    in_reward_units: ClassVar[tuple[str, ...]] = ("clip_rewards", "loss")

    lr: float | str = 1e-3
    adam_eps: float = 1e-8
    weight_decay: float = 0.0
    """As in AdamW."""
    max_grad_norm: float = 0.0
    """0 clips nothing."""
    gamma: float | str = 0.99
    n_step: int = 5
    cut_returns: bool = True
    """Ends a multi-step return before an action that is worse than the policy's own."""
    regret_tolerance: float = 0.1
    """How much worse it must look. Below this, the difference is mostly the network's own noise.
    That noise falls with the learning rate, and so does the tolerance."""
    tau: float = 1.0
    """Below 1, target networks move this share of the way to the trained ones in every update."""
    target_every: int = 100
    """With a `tau` of 1, the updates between whole copies to the target networks."""

    normalize_observations: bool = False
    clip_observations: bool = False
    """Clips normalised observations to 10 standard deviations, instead of compressing them."""
    normalize_rewards: bool = False
    clip_rewards: bool = False
    mean_head: bool = False
    """Learns expected returns by a regression that is unbiased for rewards of any distribution."""

    prioritized: bool = False
    priority_exponent: float = 0.6
    importance_exponent: float | str = 1.0
    """Below 1, prioritized replay gives surprising outcomes more weight than they have."""
    recency: int = 1
    """Each sample is the newest of so many draws from the replay."""
    recent_share: float = 1.0
    """The share of each batch for which that holds. The other samples are single draws."""

    encoder: str = ""
    """What `--encoder` gave. It takes the place of the built-in network for observations."""
    hidden: tuple[int, ...] = (128, 128)
    channels: int = 16
    """Of the CNN's first layer. The others have twice as many."""
    subtract_background: bool = False
    """Whether an image's CNN sees each pixel less its mean over training."""
    global_pool: bool = False
    """Whether the dense layers also get the largest value of each of a CNN's last channels."""
    shift: int = 0
    """In training, each stack of images moves by up to so many pixels."""
    small_cnn: bool = True
    """Whether a small image, such as a board, gets a CNN. Otherwise it is flattened."""
    layer_norm: bool = False

    recurrent: Literal["none", "lstm", "gru"] = "none"
    recurrent_size: int = 64
    sequence_length: int = 16
    """The steps of a sample from which a recurrent agent learns."""
    burn_in: int = 8
    """The steps before those, which only bring the stored state up to date."""

    her: Literal["none", "future", "final"] = "none"
    """Which of the goals that an episode achieved may replace the one that it was given."""
    her_goals: int = 4
    """Samples with a replaced goal, for each with its own."""
    her_horizon: int = 50
    """How many steps ahead such a goal may lie."""

    demonstration_share: float = 0.5
    unseen_penalty: float = 0.0
    """The weight of a term that keeps the policy from actions which the data lacks in a state."""

    graph: str = "auto"
    """Whether to capture the update and replay it: "auto", "true" or "false"."""
    bf16_products: bool = False
    """Whether a compiled update may round the factors of its wide matrix products to bf16."""
    publish_every: int = 16

    def __post_init__(self) -> None:
        positive: tuple[str, ...] = (
            "adam_eps",
            "n_step",
            "target_every",
            "channels",
            "publish_every",
        )
        positive += ("recurrent_size", "sequence_length", "her_goals", "her_horizon")
        require(self, "above 0", lambda value: value > 0, *positive)
        require(self, "above 0, and below 1", lambda value: 0 < value < 1, "demonstration_share")
        require(self, f"from 1 to {_MOST_RECENCY}", lambda n: 1 <= n <= _MOST_RECENCY, "recency")
        longest = self.sequence_length
        require(self, f"sequence_length, {longest}, at most", lambda n: n <= longest, "burn_in")
        if self.recurrent != "none" and self.her != "none":
            raise RefusedError(
                "--set her cannot go with --set recurrent: a stored state remembers the goal that "
                "the episode was given. Leave one out."
            )
        weights = "max_grad_norm", "weight_decay", "unseen_penalty", "regret_tolerance"
        require(self, "0 or more", lambda value: value >= 0, *weights, "shift")
        if self.recurrent != "none":
            require(self, "0 for a recurrent agent", lambda value: not value, "unseen_penalty")
        require(self, "above 0, and 1 at most", lambda value: 0 < value <= 1, "tau")
        require(
            self, "from 0 to 1", lambda value: 0 <= value <= 1, "priority_exponent", "recent_share"
        )
        choices = ("auto", "true", "false")
        require(self, "auto, true or false", lambda value: str(value).lower() in choices, "graph")
        for name, (start, end, *_) in self.schedules.items():
            low, high = min(start, end), max(start, end)
            if low < 0 or (high == 0 if name == "lr" else high > 1):
                allowed = "above 0" if name == "lr" else "from 0 to 1"
                raise RefusedError(
                    f"--set {name} got {getattr(self, name)!r}, but must be {allowed}."
                )

    @classmethod
    def env_defaults(cls, env: EnvSpec) -> dict[str, Any]:
        """The settings whose defaults depend on the environment."""
        coding = env.action_coding
        # Parts explore on their own, so few later steps of a return would be the best ones.
        by_part = {"n_step": 1} if coding.choices and not coding.is_one_choice else {}
        return by_part | {
            "mean_head": True,
            "clip_rewards": env.is_atari,
            "normalize_rewards": not env.is_atari,
            "normalize_observations": any(
                leaf.is_measurement for _, leaf in env.observation.leaves()
            ),
        }

    @classmethod
    def implied_settings(cls, chosen: Collection[str]) -> dict[str, Any]:
        """The defaults that give way to the settings and methods that a user has chosen. Whoever
        brings an encoder, a loss or a number in the rewards' units, means the raw values."""
        needs_raw = {"encoder": "normalize_observations"}
        needs_raw |= dict.fromkeys(cls.in_reward_units, "normalize_rewards")
        implied: dict[str, Any] = {needs_raw[name]: False for name in chosen if name in needs_raw}
        # In a sequence, each step would move on its own, which looks like motion.
        implied |= {"shift": 0} if {"encoder", "recurrent"}.intersection(chosen) else {}
        # A user's loss may leave the mean head's outputs untrained.
        implied |= {"mean_head": False} if "loss" in chosen else {}
        is_offline = "dataset" in chosen and "recurrent" not in chosen
        implied |= {"unseen_penalty": 1.0} if is_offline else {}
        # A return's later steps were taken for another goal, and no goal lies far ahead.
        return implied | ({"n_step": 1, "gamma": 0.95} if "her" in chosen else {})

    @classmethod
    def defaults_for(cls, env: EnvSpec) -> Self:
        """A default that a user's subclass writes down holds in every environment."""
        subclasses = [kind for kind in cls.__mro__ if not kind.__module__.startswith("ringrl.")]
        written = {name for kind in subclasses for name in vars(kind)}
        own = {f.name: getattr(cls, f.name) for f in fields(cls) if f.init and f.name in written}
        return cls(**cls.env_defaults(env) | cls.implied_settings(written) | own)

    @classmethod
    def _default_lr(cls, schedule: str, constant: float) -> float | str:
        """A user's subclass may take `self.lr` for a number."""
        return schedule if cls.__module__.startswith("ringrl.") else constant

    @property
    def beta(self) -> float | str:
        """The paper's name for `importance_exponent`."""
        return self.importance_exponent

    @cached_property
    def schedules(self) -> dict[str, Schedule]:
        names = ("lr", "gamma", "importance_exponent")
        return {name: Schedule.parse(name, getattr(self, name)) for name in names}

    def with_settings(self, settings: dict[str, Any]) -> Self:
        """A copy with other settings, which may be text as `--set` gives it."""
        if "beta" in settings and "beta" not in {field.name for field in fields(self)}:
            settings = dict(settings)
            settings["importance_exponent"] = settings.pop("beta")
        return apply_settings(self, settings)

    def replay_spec(self, env: EnvSpec) -> ReplaySpec:
        if self.her != "none":
            _require_goals(env)
        spec = ReplaySpec(
            history=env.frame_stack,
            lookahead=self.n_step if self.her == "none" else max(self.n_step, self.her_horizon),
            demonstration_share=self.demonstration_share,
            recency=self.recency,
            recent_share=self.recent_share,
            priority_exponent=self.priority_exponent if self.prioritized else 0.0,
            importance_exponent=self.schedules["importance_exponent"].start,
        )
        if self.recurrent == "none":
            return spec
        size = state_size(self.recurrent, self.recurrent_size, env)
        return replace(
            spec,
            lookahead=self.sequence_length + self.n_step - 1,
            stride=max(self.sequence_length // 2, self.burn_in, 1),
            burn_in=self.burn_in,
            extras={STATE: ArraySpec((size,), "float32"), CONTINUES: ArraySpec((), "bool")},
        )

    def in_sequences(self, usual: RunDefaults) -> RunDefaults:
        """For a recurrent agent, a sample is a whole sequence."""
        if self.recurrent == "none":
            return usual
        return replace(
            usual,
            batch_size=max(2 * usual.batch_size // self.sequence_length, _FEWEST_SEQUENCES),
            samples_per_insert=usual.samples_per_insert / self.sequence_length,
        )

    def make_normalizer(self, env: EnvSpec, damp_spikes: bool = False) -> Normalizer:
        return Normalizer(
            env,
            self.normalize_observations,
            self.normalize_rewards,
            clips=self.clip_observations,
            damp_spikes=damp_spikes,
            measures_tail=self.mean_head,
        )

    def make_memory(self, env: EnvSpec, features: int, hidden: tuple[int, ...]) -> Memory | None:
        if self.recurrent == "none":
            return None
        return Memory(self.recurrent, self.recurrent_size, env, features, hidden)

    def make_optimizer(
        self, parameters: list[nn.Parameter], lr: float
    ) -> Optimizer | torch.optim.Optimizer:
        """A subclass may give any optimizer of `torch.optim`. The trainer keeps its state in
        checkpoints, and moves its learning rate along the schedule."""
        return AdamW(parameters, lr, self.adam_eps, self.weight_decay)


def _require_goals(env: EnvSpec) -> None:
    achieved, desired = map(env.observation.parts.get, (ACHIEVED, DESIRED))
    if not (achieved and desired) or achieved.parts or achieved.shape != desired.shape:
        raise RefusedError(
            f"--set her needs a Dict observation whose {ACHIEVED} and {DESIRED} are arrays of one "
            f"shape, but it is {env.observation}."
        )
    if env.frame_stack > 1:
        raise RefusedError(
            "--set her cannot go with --frame-stack: each frame would need its own goal. Stack "
            "only the other parts, in a wrapper."
        )
