"""Every message of a run. They carry indices and counts, never observations or weights.

    actor      -- Commit -->  learner                 over zmq
    actor      <-- Grant --   learner

    anyone     -- Join -->    supervisor              over a Unix socket, which can carry
    anyone     <-- Welcome or Refusal --              the memory's descriptors
    learner    <-- LiveActors, Pause, SaveNow, Stop -- | -- Progress, Episodes, Saved, Notice -->
    evaluator  <-- Evaluate --                         | -- Evaluation -->
    gateway    <-- RunEnded --                         | -- RemoteReport, RemoteLoss -->
    a program  <-- Events --                           | -- Handled, Adjustments, Stop -->
    an actor, the learner  <-- Adjustments --

An epoch identifies one incarnation of one process. The supervisor assigns epochs in rising order.

Commit, Grant and LiveActors each carry their sender's full state, and not a change. Losing or
repeating one does no harm, and a new process needs no earlier messages.
"""

from dataclasses import dataclass, field
from typing import Any

from ringrl.core.specs import BlockRows, Lease, RunSpec
from ringrl.protocol.actor_report import ActorReport
from ringrl.protocol.episodes import EpisodeCounts
from ringrl.protocol.wire import unpack_table

ACTOR, LEARNER, EVALUATOR = "actor", "learner", "evaluator"
GATEWAY, RAY_DRIVER = "gateway", "ray"
SAVER = "saver"
"""A saver joins when a dead learner will not be restarted, and only saves its snapshot."""
ROBOT = "robot"
"""A real-time run's actor has this role until the run is planned, and only holds its robot."""
REMOTE_ACTOR = "remote actor"
"""A remote actor joins its relay, and the gateway joins the run on its behalf."""


@dataclass(frozen=True)
class Commit:
    actor_epoch: int
    steps: int
    """This incarnation's steps so far."""
    blocks: bytes
    """A packed table of `BlockRows`."""
    episodes: list[bytes]
    """The packed records of the episodes that no grant has acknowledged."""
    earlier_episodes: int = 0
    """The number of this actor's episodes that ended before the first of `episodes`."""
    report: ActorReport | None = None

    def __post_init__(self) -> None:
        unpack_table(self.blocks, BlockRows)


@dataclass(frozen=True)
class Grant:
    learner_epoch: int
    actor_epoch: int
    limit: int
    """The actor may step while its `steps` are below this."""
    leases: bytes
    """A packed table of `Lease`."""
    env_steps: int
    episodes: int = 0
    """The number of the actor's episodes that have been forwarded to the supervisor."""
    commit_at: int | None = None
    """The step count at which the actor should commit. By default that is halfway to its limit."""

    def __post_init__(self) -> None:
        unpack_table(self.leases, Lease)


@dataclass(frozen=True)
class Join:
    role: str
    slot: int | None
    """The reserved slot of an actor that the run started. None asks for any free slot."""
    is_remote: bool = False


@dataclass(frozen=True)
class Welcome:
    """Admits a process. It comes with descriptors, which `fd_names` maps to the fields of a
    Membership. The next message is the run's Adjustments."""

    run: RunSpec
    epoch: int
    slot: int
    """An actor's index. A restarted actor keeps it."""
    endpoint: str
    """The address at which the learner listens."""
    fd_names: list[str]
    episodes: EpisodeCounts


@dataclass(frozen=True)
class Refusal:
    reason: str


@dataclass(frozen=True)
class LiveActors:
    live_actors: list[int]
    next_epoch: int

    def confirms_death(self, epoch: int) -> bool:
        # An actor that is newer than this list may reach the learner before the next list does.
        return epoch < self.next_epoch and epoch not in self.live_actors


@dataclass(frozen=True)
class NewLearner:
    """Tells an actor that its last commit will get no answer."""


@dataclass(frozen=True)
class Stop:
    """Asks the learner to save a last checkpoint and end the run, or a robot to stop moving. A
    learner sends it as its last checkpoint begins, so that the robot does not outlast that."""


@dataclass(frozen=True)
class Pause:
    """Pauses the learner and the actors while the callbacks are behind, or resumes them."""

    is_paused: bool


@dataclass(frozen=True)
class SaveNow:
    """Asks the learner for a checkpoint that includes the replay."""


@dataclass(frozen=True)
class Saved:
    env_steps: int
    updates: int


@dataclass(frozen=True)
class Events:
    records: list[bytes]
    """Each record is the packed fields of one RunEvent."""


@dataclass(frozen=True)
class Handled:
    """The callbacks have seen the last Events."""


@dataclass(frozen=True)
class Notice:
    """Text to show to the user."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True, kw_only=True)
class Progress:
    is_serving: bool = False
    """It is False only in the placeholder that the supervisor holds until the first report."""
    env_steps: int = 0
    updates: int = 0
    idle_s: float = 0.0
    """This learner's time spent waiting for the actors."""
    serving_s: float = 0.0
    """This learner's time spent on the actors' messages."""
    transitions: int = 0
    bytes_used: int = 0
    out_of_blocks: bool = False
    """Whether the ring has evicted because it ran out of bytes, and not because of its capacity."""
    dropped_messages: int = 0
    actors: list[ActorReport] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    reached: str | None = None
    """The stop criterion that the learner has met."""
    checkpoints: int = 0
    """The number of checkpoints that this learner has saved."""
    checkpoint_failure: str | None = None
    is_last: bool = False


@dataclass(frozen=True)
class Evaluate:
    """Asks the evaluator to play the newest weights."""

    settings: dict[str, Any]
    """The settings that callbacks have changed."""


@dataclass(frozen=True)
class Evaluation:
    env_steps: int
    """The step at which the evaluated weights were published."""
    values: dict[str, float]
    """The episodes' mean `return` and `length`, and the mean of each value in their last `info`."""
    cut_episodes: int = 0
    warning: str | None = None


@dataclass(frozen=True)
class RemoteActor:
    slot: int
    host: str
    pid: int
    steps: int
    steps_per_s: float
    private_bytes: int


@dataclass(frozen=True)
class RemoteReport:
    actors: list[RemoteActor]
    rejected: int
    """The number of messages that failed this gateway's validation."""


@dataclass(frozen=True)
class RemoteLoss:
    actor: RemoteActor
    reason: str
