"""The algorithm interface. The actors, the learner and the ring know nothing beyond it.

Every algorithm has a `Policy` and a `Trainer`. The other protocols here are optional abilities.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

from ringrl.core.run_defaults import RunDefaults as RunDefaults
from ringrl.core.settings import FROM_PRESET
from ringrl.core.specs import EnvSpec, ReplaySpec

if TYPE_CHECKING:
    import torch

    from ringrl.core.batch import Batch, Observations
    from ringrl.core.spaces import Array

    Values = torch.Tensor | Array
    Actions = Values | tuple[Values, Mapping[str, Values]]
    """Discrete actions are indices [N], and continuous ones are [N, D] from -1 to 1. They may be
    paired with a value [N, *shape] for each of the replay spec's extra columns."""


@dataclass(frozen=True, kw_only=True)
class PolicyInputs:
    """One step of N environments. The tensors are reused: clone what you keep."""

    observations: Observations
    """[N, *shape], or [N, history, *shape] with the oldest first and zeros before the start."""
    action_masks: torch.Tensor | None
    """[N, actions], true where allowed. None if the environment gives no masks."""
    episode_starts: torch.Tensor
    """[N], true where the observation is an episode's first."""
    streams: torch.Tensor
    """[N], each environment's index in the run."""
    env_steps: int
    """The environment steps that all actors together have taken."""
    evaluation: bool
    state: torch.Tensor | None = None
    """[N, size]: what a recurrent agent kept from its last step; zeros at an episode's start."""
    real_time: bool = False
    """Whether a robot waits for the action. Speed then counts for more than repeating a seed."""


class Policy(Protocol):
    """Chooses actions, on the CPU and without gradients."""

    @property
    def network(self) -> torch.nn.Module:
        """The module that receives the weights of the trainer's `acting_network`."""

    def act(self, inputs: PolicyInputs) -> Actions: ...


@runtime_checkable
class RecurrentPolicy(Protocol):
    """A policy that stores its recurrent state in the extra column `STATE`. It gets that state
    back as `PolicyInputs.state` in the next step."""

    recurrent_state_size: int


@runtime_checkable
class RemembersActions(Protocol):
    """A recurrent policy whose state holds its last action."""

    def state_after(self, state: Array, actions: Array) -> Values:
        """Returns the states [N, size] as they would be had the policy chosen `actions`."""


def recurrent_state_size(policy: Policy) -> int:
    return policy.recurrent_state_size if isinstance(policy, RecurrentPolicy) else 0


@runtime_checkable
class ValuingPolicy(Protocol):
    def values(self, inputs: PolicyInputs) -> Values:
        """The expected return of each action, [N, actions]."""


@runtime_checkable
class Tunable(Protocol):
    """A policy or a trainer whose settings a callback may change during a run."""

    def tune(self, **settings: Any) -> None: ...


@runtime_checkable
class Scheduled(Protocol):
    """A trainer whose settings depend on how far the run has come."""

    def set_progress(self, env_steps: int) -> None: ...


@runtime_checkable
class ImportanceScheduled(Protocol):
    """A trainer that changes the beta of prioritized replay during a run."""

    @property
    def importance_exponent(self) -> float | None: ...


def split_actions(result: Actions) -> tuple[Values, Mapping[str, Values]]:
    return result if isinstance(result, tuple) else (result, {})


class Stateful(Protocol):
    """What a checkpoint can hold: a module, an optimizer, a schedule or anything like them."""

    def state_dict(self) -> Mapping[str, Any]:
        """The state may hold tensors, arrays, numbers and text, in dicts, lists and tuples."""

    def load_state_dict(self, state: Any, /) -> object: ...


class Loss(NamedTuple):
    """The result of an agent's `loss`, which may also return a plain tensor of losses."""

    losses: torch.Tensor
    """[B]. The trainer applies the importance weights, and takes the mean."""
    errors: torch.Tensor | None = None
    """[B]. Their absolute values become the priorities. By default, the losses are used."""
    metrics: Mapping[str, torch.Tensor] = {}
    """The mean of each tensor is logged."""


class Update(NamedTuple):
    priorities: torch.Tensor | None
    """[B], non-negative, before the priority exponent is applied. None keeps the old ones."""
    metrics: dict[str, torch.Tensor]
    """Scalars. They stay tensors, so the learner waits for a GPU only when it logs them."""


class Trainer(Stateful, Protocol):
    """Learns from batches, on the learner's device. Its state is enough to resume training."""

    @property
    def acting_network(self) -> torch.nn.Module:
        """The network that acting needs. Actors receive only its weights."""

    def update(self, batch: Batch) -> Update: ...


class Algorithm(ABC):
    """Subclass as a frozen dataclass: its fields are the keys of `--set`."""

    publish_every: int = 16
    """Updates between one publication of the weights and the next."""

    tunable: ClassVar[tuple[str, ...]] = ()
    """The settings that may change during a run. A `Tunable` trainer or policy is told of each
    change."""

    plays_games: ClassVar[bool] = False
    """Whether it may train on a turn-based game. Its targets must then change sign where the player
    changes, as `rewards + discounts * value` does for `Transitions`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        algorithm = super().__new__(cls)
        vars(algorithm)["_passed"] = len(args), tuple(kwargs)
        return algorithm

    def chosen_settings(self) -> dict[str, Any]:
        """The settings that were passed to the constructor, or that differ from the class's."""
        settings = [field for field in fields(self) if field.init]  # type: ignore[arg-type]
        count, keywords = vars(self)["_passed"]
        passed = {*keywords, *[field.name for field in settings if not field.kw_only][:count]}
        values = ((field, getattr(self, field.name)) for field in settings)
        return {
            field.name: value
            for field, value in values
            if value is not FROM_PRESET
            and (field.name in passed or field.default not in (MISSING, value))
        }

    @classmethod
    def defaults_for(cls, env: EnvSpec) -> Self:
        """The settings that suit this environment. The user's own are applied on top."""
        return cls()

    def run_defaults(self, env: EnvSpec) -> RunDefaults:
        if not env.observation.has_image:
            return RunDefaults()
        return RunDefaults(
            batch_size=32,
            samples_per_insert=8,
            learning_starts=10_000,
            steps=10_000_000,
            eval_every=100_000,
            heavy_update=True,
        )

    def replay_spec(self, env: EnvSpec) -> ReplaySpec:
        return ReplaySpec(history=env.frame_stack)

    def policy_env(self, env: EnvSpec) -> EnvSpec:
        """The environment with only the observation parts that the policy reads. A loaded or an
        exported policy asks for no others."""
        return env

    def describe_network(self, env: EnvSpec, network: torch.nn.Module) -> str:
        """One line that describes the policy's network, which the run prints at its start."""
        count = sum(parameter.numel() for parameter in network.parameters())
        return f"{getattr(network, 'description', type(network).__name__)}, {count:,} parameters"

    @abstractmethod
    def make_policy(self, env: EnvSpec, seed: int) -> Policy: ...

    @abstractmethod
    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> Trainer:
        """`dtype` is the precision for heavy arithmetic; parameters stay in float32."""
