"""What the fork server can be asked to run, and what comes back."""

import signal
from dataclasses import dataclass, field
from typing import Any

from ringrl.core.config import RunConfig
from ringrl.core.run_defaults import RunDefaults
from ringrl.core.specs import ArraySpec, EnvSpec, ReplaySpec, RingShape

SHOW_STACK = signal.SIGRTMAX
"""Makes a worker print where it is. Simulators and schedulers have uses for SIGUSR1 and 2."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a probe must stay within."""

    memory_limit: int | None
    supervisor_pid: int
    host_bytes: int
    """Held by a program whose own loop is to be the learner."""
    is_patient: bool
    """Whether the user has said that steps may take long."""


@dataclass(frozen=True, kw_only=True)
class ProbeActor:
    """Make the environment and the policy, and play a little. Most fields are flags."""

    limits: Limits
    env: str
    env_kwargs: dict[str, Any]
    wrapper: list[str]
    eval_env: str | None
    eval_env_kwargs: dict[str, Any] | None
    eval_max_steps: int
    script_state: dict[str, str]
    max_episode_steps: int | None
    frame_stack: int | None
    algo: str
    set: dict[str, Any]
    envs_per_actor: int
    max_actors: int
    remote_actors: int
    replay_capacity: int | None
    replay_memory: int | None
    device: str
    accelerate: bool
    serial: bool
    step_timeout: float
    prefill: str | None
    demonstrations: str | None
    dataset: str | None
    listen: str | None
    batch_size: int | None = None
    samples_per_insert: float | None = None
    is_width_given: bool = False
    """Whether the user passed `--envs-per-actor`."""
    is_brief: bool = False
    """Play as little as possible: the environment failed partway through a longer try."""
    resume: bool = False
    run_dir: str | None = None


@dataclass(frozen=True, kw_only=True)
class RowCosts:
    raw_bytes: int
    typical_bytes: float
    """Encoded, in random play."""
    rows_per_step: float
    """Above 1, since each episode has one more observation than it has steps."""


@dataclass(frozen=True)
class Device:
    name: str
    has_bf16: bool
    remark: str = ""
    """Which GPU it is, or why it is none."""
    warning: str | None = None


@dataclass(frozen=True)
class ActorSizing:
    envs_per_actor: int
    most_actors: int | None = None
    """The number of actors that keep the learner busy, if the agent wants no more than that."""


@dataclass(frozen=True)
class DataSetSize:
    ring: RingShape
    """A ring that holds the whole data set."""
    transitions: int


@dataclass(frozen=True, kw_only=True)
class ActorFacts:
    env: EnvSpec
    algo: str
    replay: ReplaySpec
    defaults: RunDefaults
    settings: dict[str, Any]
    weights: dict[str, ArraySpec]
    network: str
    """In words."""
    script_state: dict[str, str]
    raised_sizes: dict[str, float]
    device: Device
    sizing: ActorSizing
    agents: int
    rows: RowCosts
    private_bytes: int
    data_sets: dict[str, DataSetSize] = field(default_factory=dict)
    """The size of each data set that the run reads, by its flag's name."""


@dataclass(frozen=True)
class ProbeLearner:
    """Make the trainer and run real updates."""

    config: RunConfig
    env: EnvSpec
    limits: Limits
    raised_sizes: dict[str, float]
    suspects: dict[str, float]
    """Those of them that may be absurd."""


@dataclass(frozen=True)
class LearnerFacts:
    private_bytes: int
    rounds_products: bool
    state_bytes: int = 0
    """The size of the trainer's `state_dict`."""


@dataclass(frozen=True)
class RunRole:
    """Join the run at this address, and play a role until it ends."""

    address: str
    role: str
    slot: int | None = None


Probe = ProbeActor | ProbeLearner
Job = Probe | RunRole


@dataclass(frozen=True)
class Start:
    """Comes with descriptors: its output, its heartbeat, and a probe's pickled arguments."""

    name: str
    job: bytes


@dataclass(frozen=True)
class Started:
    name: str
    pid: int


@dataclass(frozen=True)
class Signal:
    """Only a parent can be sure that an id still names its child."""

    pid: int
    number: int


@dataclass(frozen=True)
class Outcome:
    """A process's last word, if it had time for one."""

    name: str
    result: bytes = b""
    error: str | None = None
    headline: str = ""
    """The error in one line."""


@dataclass(frozen=True)
class Exited:
    name: str
    code: int
    """Negative for a signal."""
