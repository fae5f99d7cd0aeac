"""The algorithm interface. The actors, the learner and the ring know nothing beyond it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from ringrl.specs import Array, EnvSpec, ReplaySpec

if TYPE_CHECKING:
    import torch

    from ringrl.batch import Batch


@dataclass(frozen=True, kw_only=True)
class PolicyInputs:
    """One step of N environments. The arrays are reused: copy what you keep."""

    observations: Array
    """[N, history, *observation], oldest first, with zeros before the episode's start."""
    episode_starts: Array
    """[N], true where the observation is an episode's first."""
    streams: Array
    """[N], each environment's index in the run."""
    env_steps: int
    """The run's steps so far, over all actors."""
    evaluation: bool


class Decision(NamedTuple):
    actions: Array
    """[N]"""
    extras: dict[str, Array]
    """[N, *shape] for each of the replay spec's extra columns."""


class Policy(Protocol):
    """Acts, on the CPU."""

    @property
    def network(self) -> torch.nn.Module:
        """Receives the state of the trainer's `acting_network`."""

    def act(self, inputs: PolicyInputs) -> Decision: ...


class Stateful(Protocol):
    """What a checkpoint can hold: a module, an optimizer, a schedule or anything like them."""

    def state_dict(self) -> Mapping[str, Any]:
        """Tensors, arrays, numbers and text, in dicts, lists and tuples."""

    def load_state_dict(self, state: Any, /) -> object: ...


class Update(NamedTuple):
    priorities: torch.Tensor | None
    """[B], at least 0, before the priority exponent. None leaves them as they are."""
    metrics: dict[str, torch.Tensor]
    """Scalars. They stay tensors so that a GPU is only waited for when one is reported."""


class Trainer(Stateful, Protocol):
    """Learns, on the learner's device. Its state is all that it needs to carry on."""

    @property
    def acting_network(self) -> torch.nn.Module:
        """The part that acting needs, and so all that actors receive."""

    def update(self, batch: Batch) -> Update: ...


@dataclass(frozen=True, kw_only=True)
class RunDefaults:
    """An algorithm's defaults for the flags of the same names."""

    batch_size: int
    samples_per_insert: float
    learning_starts: int
    replay_capacity: int
    steps: int
    """Used only when no stop criterion is given."""
    eval_every: int
    """Used only when the run stops at the environment's own solved return."""
    heavy_update: bool
    """Whether an update is arithmetic rather than overhead, and so gains from threads and bf16."""


class Algorithm(ABC):
    """Subclass as a frozen dataclass: its fields are the keys of `--set`."""

    publish_every: int = 16
    """Updates between one publication of the weights and the next."""

    @classmethod
    def defaults_for(cls, env: EnvSpec) -> Self:
        return cls()

    @abstractmethod
    def run_defaults(self, env: EnvSpec) -> RunDefaults: ...

    @abstractmethod
    def replay_spec(self, env: EnvSpec) -> ReplaySpec: ...

    @abstractmethod
    def make_policy(self, env: EnvSpec, seed: int) -> Policy: ...

    @abstractmethod
    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> Trainer:
        """`dtype` is the precision for heavy arithmetic; parameters stay in float32."""
