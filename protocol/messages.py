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

An epoch names one incarnation of one process. The supervisor hands them out in rising order.

Commit, Grant and LiveActors each state all that their sender knows rather than a change, so losing
or repeating one does no harm, and a newcomer needs no replay of earlier ones.
"""

from dataclasses import dataclass, field
from typing import Any

from ringrl.core.specs import BlockRows, Lease, RunSpec
from ringrl.protocol.episodes import EpisodeCounts

ACTOR, LEARNER, EVALUATOR = "actor", "learner", "evaluator"
GATEWAY, RAY_DRIVER = "gateway", "ray"
SAVER = "saver"
"""It joins in the place of a learner that gets no successor, only to save that one's snapshot."""
REMOTE_ACTOR = "remote actor"
"""It joins its relay, and the gateway joins the run in its place."""


@dataclass(frozen=True)
class Commit:
    actor_epoch: int
    steps: int
    """This incarnation's steps so far."""
    blocks: list[BlockRows]
    episodes: list[bytes]
    """The records of all that no grant has acknowledged."""
    earlier_episodes: int = 0
    """How many ended before those."""


@dataclass(frozen=True)
class Grant:
    learner_epoch: int
    actor_epoch: int
    limit: int
    """The actor may step while its `steps` are below this."""
    leases: list[Lease]
    env_steps: int
    episodes: int = 0
    """How many of the actor's have gone to the supervisor."""


@dataclass(frozen=True)
class Join:
    role: str
    slot: int | None
    """The run's own actors have theirs reserved. Any other gets one that is free."""
    is_remote: bool = False


@dataclass(frozen=True)
class Welcome:
    """Comes with descriptors, whose names in a Membership are `fd_names`. The run's
    Adjustments follow it."""

    run: RunSpec
    epoch: int
    slot: int
    """An actor's index, which its successor takes over."""
    endpoint: str
    """Where the learner listens."""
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
        # An actor newer than this list may reach the learner before the next one does.
        return epoch < self.next_epoch and epoch not in self.live_actors


@dataclass(frozen=True)
class NewLearner:
    """Tells an actor that its last commit will get no answer."""


@dataclass(frozen=True)
class Stop:
    """Asks the learner to save a last checkpoint and end the run."""


@dataclass(frozen=True)
class Pause:
    """While a callback is behind, the learner neither updates nor lets the actors go on."""

    is_paused: bool


@dataclass(frozen=True)
class SaveNow:
    """Asks the learner for a whole checkpoint."""


@dataclass(frozen=True)
class Saved:
    env_steps: int
    updates: int


@dataclass(frozen=True)
class Events:
    records: list[bytes]
    """Each a RunEvent's fields."""


@dataclass(frozen=True)
class Handled:
    """The callbacks have seen the last Events."""


@dataclass(frozen=True)
class Notice:
    """Something that the user should read."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True, kw_only=True)
class Progress:
    is_serving: bool = False
    """False in the supervisor's stand-in for a first report."""
    env_steps: int = 0
    updates: int = 0
    idle_s: float = 0.0
    """This learner's time spent waiting for the actors."""
    serving_s: float = 0.0
    """And on their messages."""
    transitions: int = 0
    bytes_used: int = 0
    out_of_blocks: bool = False
    """Whether the ring has evicted for want of bytes, rather than to keep to its capacity."""
    dropped_messages: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    reached: str | None = None
    """The stop criterion that the learner has met."""
    checkpoints: int = 0
    """Saved by this learner."""
    checkpoint_failure: str | None = None
    is_last: bool = False


@dataclass(frozen=True)
class Evaluate:
    """Asks the evaluator to play the newest weights."""

    settings: dict[str, Any]
    """Those that callbacks have changed."""


@dataclass(frozen=True)
class Evaluation:
    env_steps: int
    """When those weights were published."""
    values: dict[str, float]
    """The means of its episodes' `return`, `length` and the numbers in their last `info`."""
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
    """Messages that failed this gateway's checks."""


@dataclass(frozen=True)
class RemoteLoss:
    actor: RemoteActor
    reason: str
