"""The algorithm interface. The actors, the learner and the ring know nothing beyond it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from ringrl.core.run_defaults import RunDefaults as RunDefaults
from ringrl.core.specs import EnvSpec, ReplaySpec

if TYPE_CHECKING:
    import torch

    from ringrl.core.batch import Batch, Observations
    from ringrl.core.spaces import Array

    Values = torch.Tensor | Array
    Actions = Values | tuple[Values, Mapping[str, Values]]
    """[N], from 0, or for a Box [N, D], from -1 to 1. With them, [N, *shape] for each of the
    replay spec's extra columns."""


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
    """The run's steps so far, over all actors."""
    evaluation: bool
    state: torch.Tensor | None = None
    """[N, size]: what a recurrent agent kept from its last step; zeros at an episode's start."""


class Policy(Protocol):
    """Acts, on the CPU, with no gradients."""

    @property
    def network(self) -> torch.nn.Module:
        """Receives the state of the trainer's `acting_network`."""

    def act(self, inputs: PolicyInputs) -> Actions: ...


def split_actions(result: Actions) -> tuple[Values, Mapping[str, Values]]:
    return result if isinstance(result, tuple) else (result, {})


class Stateful(Protocol):
    """What a checkpoint can hold: a module, an optimizer, a schedule or anything like them."""

    def state_dict(self) -> Mapping[str, Any]:
        """Tensors, arrays, numbers and text, in dicts, lists and tuples."""

    def load_state_dict(self, state: Any, /) -> object: ...


class Loss(NamedTuple):
    """What a built-in agent's `loss` gives. The losses alone will do too."""

    losses: torch.Tensor
    """[B]. The trainer applies the importance weights, and takes the mean."""
    errors: torch.Tensor | None = None
    """[B]. Their sizes become the priorities. By default they are the losses."""
    metrics: Mapping[str, torch.Tensor] = {}
    """The mean of each is reported."""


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


class Algorithm(ABC):
    """Subclass as a frozen dataclass: its fields are the keys of `--set`."""

    publish_every: int = 16
    """Updates between one publication of the weights and the next."""

    tunable: ClassVar[tuple[str, ...]] = ()
    """The settings that may change during a run. Whichever of the trainer and the policy has a
    method `tune(**settings)` is then told the new values."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        algorithm = super().__new__(cls)
        vars(algorithm)["_passed"] = len(args), tuple(kwargs)
        return algorithm

    def chosen_settings(self) -> dict[str, Any]:
        """Those that were passed to the constructor, whatever their values, or changed since."""
        settings = [field for field in fields(self) if field.init]  # type: ignore[arg-type]
        count, keywords = vars(self)["_passed"]
        passed = {*keywords, *[field.name for field in settings if not field.kw_only][:count]}
        return {
            field.name: getattr(self, field.name)
            for field in settings
            if field.name in passed or field.default not in (MISSING, getattr(self, field.name))
        }

    @classmethod
    def defaults_for(cls, env: EnvSpec) -> Self:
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

    def describe_network(self, env: EnvSpec, network: torch.nn.Module) -> str:
        """One line on the policy's network, for the run's start."""
        count = sum(parameter.numel() for parameter in network.parameters())
        return f"{getattr(network, 'description', type(network).__name__)}, {count:,} parameters"

    @abstractmethod
    def make_policy(self, env: EnvSpec, seed: int) -> Policy: ...

    @abstractmethod
    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> Trainer:
        """`dtype` is the precision for heavy arithmetic; parameters stay in float32."""
