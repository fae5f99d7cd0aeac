"""The jobs that the fork server can run, and the messages that it exchanges."""

import signal
from dataclasses import dataclass, field
from typing import Any

from ringrl.core.config import RunConfig
from ringrl.core.run_defaults import RunDefaults
from ringrl.core.specs import EnvSpec, ReplaySpec, RingShape, WeightSpec

SHOW_STACK = signal.SIGRTMAX
"""This signal makes a worker print its stack. Simulators and schedulers use SIGUSR1 and SIGUSR2."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits within which a probe must stay."""

    memory_limit: int | None
    supervisor_pid: int
    host_bytes: int
    """The memory that the user's program holds, if its own loop is to be the learner."""
    is_patient: bool
    """Whether the user has raised `--step-timeout`."""


@dataclass(frozen=True, kw_only=True)
class ProbeActor:
    """A job that makes the environment and the policy, and plays briefly. Most fields are flags."""

    limits: Limits
    env: str
    env_kwargs: dict[str, Any]
    wrapper: list[str]
    eval_env: str | None
    eval_env_kwargs: dict[str, Any] | None
    eval_max_steps: int
    eval_opponent: str | None
    script_state: dict[str, str]
    max_episode_steps: int | None
    frame_stack: int | None
    action_repeat: int
    algo: str
    set: dict[str, Any]
    envs_per_actor: int
    actors: int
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
    steps: int | None = None
    batch_size: int | None = None
    samples_per_insert: float | None = None
    is_width_given: bool = False
    """Whether the user passed `--envs-per-actor`."""
    has_stop_criterion: bool = True
    """Whether the user said when to stop. If not, the run takes its algorithm's default steps."""
    is_brief: bool = False
    """Whether to play as little as possible, because the environment failed in a longer probe."""
    resume: bool = False
    run_dir: str | None = None
    actor_buffer: int | None = None
    observed: tuple[str, ...] = ()
    """The kinds of task, as presets name them, that the probe's own steps have shown."""
    robot: "RobotFacts | None" = None
    """A real-time environment is never made by a probe, so this describes it."""


@dataclass(frozen=True)
class MakeRobot:
    """An order to make a real-time run's environment, and to keep it for the run's actor."""

    flags: ProbeActor
    working_dir: str
    variables: dict[str, str]
    seed: int
    may_restart: bool


@dataclass(frozen=True)
class RobotFacts:
    env: EnvSpec
    script_state: dict[str, str]
    private_bytes: int


@dataclass(frozen=True)
class ReadScriptState:
    """A job that only imports the run's code."""

    flags: ProbeActor


@dataclass(frozen=True)
class ScriptFacts:
    state: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class RowCosts:
    raw_bytes: int
    typical_bytes: float
    """The mean size of an encoded row in random play."""
    rows_per_step: float
    """This is above 1, since each episode has one more observation than it has steps."""


@dataclass(frozen=True)
class Device:
    name: str
    has_bf16: bool
    remark: str = ""
    """The GPU's name, or the reason why no GPU is used."""
    warning: str | None = None


@dataclass(frozen=True)
class ActorSizing:
    envs_per_actor: int
    most_actors: int | None = None
    """The number of actors that keep the learner busy, if the agent wants no more than that."""
    leaves_learner_idle: bool = False
    """Whether the learner will have so little to do that an actor can share its core."""


@dataclass(frozen=True)
class DataSetSize:
    ring: RingShape
    """A ring that holds the whole data set."""
    transitions: int


@dataclass(frozen=True)
class UsedPreset:
    name: str
    settings: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ActorFacts:
    env: EnvSpec
    algo: str
    replay: ReplaySpec
    defaults: RunDefaults
    settings: dict[str, Any]
    preset: UsedPreset | None
    """An agent's defaults for this kind of task. Other algorithms have none."""
    weights: dict[str, WeightSpec]
    network: str
    """A description of the network for the user."""
    script_state: dict[str, str]
    raised_sizes: dict[str, float]
    device: Device
    sizing: ActorSizing
    agents: int
    rows: RowCosts
    private_bytes: int
    data_sets: dict[str, DataSetSize] = field(default_factory=dict)
    """The size of each data set that the run reads, by its flag's name."""
    opponent: str | None = None
    """Whom evaluation plays, if the environment is a contest of two."""


@dataclass(frozen=True)
class ProbeLearner:
    """A job that makes the trainer and runs real updates."""

    config: RunConfig
    env: EnvSpec
    limits: Limits
    raised_sizes: dict[str, float]
    suspects: dict[str, float]
    """The raised sizes that may be absurdly large, and so limit the probe's time and memory."""


@dataclass(frozen=True)
class LearnerFacts:
    private_bytes: int
    rounds_products: bool
    state_bytes: int = 0
    """The size of the trainer's `state_dict`, without its frozen weights."""
    frozen_weights: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunRole:
    """A job that joins the run at `address`, and takes a role in it until the run ends."""

    address: str
    role: str
    slot: int | None = None


Probe = ProbeActor | ProbeLearner | ReadScriptState
Job = Probe | RunRole


@dataclass(frozen=True)
class Start:
    """Starts a worker. The message carries descriptors for the worker's output, its heartbeat and,
    if it is a probe, its pickled arguments."""

    name: str
    job: bytes


@dataclass(frozen=True)
class Started:
    name: str
    pid: int


@dataclass(frozen=True)
class Signal:
    """Signals a worker. The fork server sends it, as only a parent knows that a pid is not
    reused."""

    pid: int
    number: int


@dataclass(frozen=True)
class Outcome:
    """A worker's result or error. A worker that is killed sends none."""

    name: str
    result: bytes = b""
    error: str | None = None
    headline: str = ""
    """The error in one line."""


@dataclass(frozen=True)
class Exited:
    name: str
    code: int
    """The exit code, or minus the number of the signal that killed the worker."""
