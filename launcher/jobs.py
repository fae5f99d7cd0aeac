"""What the fork server can be asked to run, and what comes back."""

from dataclasses import dataclass
from typing import Any

from ringrl.algorithm import RunDefaults
from ringrl.config import RunConfig
from ringrl.specs import ArraySpec, EnvSpec, ReplaySpec


@dataclass(frozen=True, kw_only=True)
class ProbeActor:
    """Make the environment and the policy, and play a little. The fields are flags."""

    env: str
    env_kwargs: dict[str, Any]
    max_episode_steps: int | None
    algo: str
    set: dict[str, Any]
    envs_per_actor: int
    device: str
    serial: bool


@dataclass(frozen=True, kw_only=True)
class RowCosts:
    raw_bytes: int
    typical_bytes: float
    """Encoded, in random play."""
    rows_per_step: float
    """Above 1, since each episode has one more observation than it has steps."""


@dataclass(frozen=True, kw_only=True)
class ActorFacts:
    env: EnvSpec
    replay: ReplaySpec
    defaults: RunDefaults
    settings: dict[str, Any]
    weights: dict[str, ArraySpec]
    device: str
    rows: RowCosts
    private_bytes: int


@dataclass(frozen=True)
class ProbeLearner:
    """Make the trainer and run real updates."""

    config: RunConfig
    env: EnvSpec


@dataclass(frozen=True)
class LearnerFacts:
    private_bytes: int


@dataclass(frozen=True)
class TakePart:
    """Join the run at this address, and play a role until it ends."""

    address: str
    role: str
    seat: int | None = None


Job = ProbeActor | ProbeLearner | TakePart


@dataclass(frozen=True)
class Start:
    """Comes with a descriptor for the process's output."""

    name: str
    job: bytes


@dataclass(frozen=True)
class Outcome:
    """A process's last word, if it had time for one."""

    name: str
    result: bytes = b""
    error: str | None = None


@dataclass(frozen=True)
class Exited:
    name: str
    code: int
    """Negative for a signal."""
