"""The messages that cross a network. A relay is the command that runs a machine's actors.

    relay   -- Poll -->          gateway   <-- Answer, with code or weights in a second frame
    actor   -- Hello -->         gateway   <-- Admission
    actor   -- Delivery -->      gateway   <-- Credit         (a packet in a second frame)
    either                                 <-- Refusal, SessionEnded, RunEnded

An admitted actor has a session. Its deliveries are numbered, and a gap ends the session as if the
actor had died. No row is therefore sent twice, and no row follows a lost one. A robot's
session survives a gap: the gateway ignores what follows it, and asks for the rest with Resend.
"""

import json
import zlib
from dataclasses import asdict, dataclass

from ringrl.core.specs import RunSpec
from ringrl.protocol.actor_report import ActorReport
from ringrl.protocol.adjustments import Adjustments

SILENCE_S = 10.0
"""A session ends when its actor has been silent for this long."""
ROBOT_SILENCE_S = 300.0
"""A robot's session lasts this long instead, unless another robot asks for its slot."""
REFUSALS = 3
"""An actor gives up after this many refusals. A slot that was just vacated takes a moment to
free."""
_TASK_FLAGS = ("env", "env_kwargs", "wrapper", "max_episode_steps")


def task_checksum(run: RunSpec) -> str:
    """Returns a checksum of the run's environment. A relay's copy of it goes stale if the run is
    resumed on another environment."""
    flags = [getattr(run.config, key) for key in _TASK_FLAGS]
    return f"{zlib.crc32(json.dumps([flags, asdict(run.env)], sort_keys=True).encode()):08x}"


@dataclass(frozen=True)
class Poll:
    version: str
    machine: str
    """The relay's unique id. Once the relay has the run, a slash and `Answer.edition` follow."""
    number: int
    private_bytes: dict[str, int]
    """Each live actor's private memory, by the actor's name."""
    wants_run: bool = False
    wants_weights_after: int | None = None
    is_leaving: bool = False
    robot: bytes | None = None
    """The reply to `Answer.order`, which is empty while the robot is being made."""


@dataclass(frozen=True)
class Answer:
    number: int
    run: RunSpec | None = None
    """The run, if the poll asked for it. Any code that was passed from Python comes with it."""
    weights_version: int = 0
    """The version of the weights that come with this answer, or 0 if none do."""
    edition: str = ""
    """Identifies `run`: its `task_checksum`, a slash, and a checksum of the run and its code."""
    order: bytes = b""
    """A real-time run cannot be planned before its robot is made. Until then it sends this order
    for the robot, with any code, in place of `run`."""


@dataclass(frozen=True)
class Hello:
    version: str
    machine: str
    host: str
    name: str
    pid: int


@dataclass(frozen=True)
class Admission:
    epoch: int
    slot: int


@dataclass(frozen=True)
class Delivery:
    """An actor's rows. A delivery with no packet is a heartbeat, and repeats the last number."""

    number: int
    episodes: list[bytes]
    """The packed records of the episodes that end in the packet."""
    adjustments_version: int = 0
    """The newest version of the adjustments that the actor has applied."""
    steps: int = 0
    """The actor's steps so far. Only if actions repeat are they more than its rows show."""
    report: ActorReport | None = None

    def size_with(self, packet: bytes) -> int:
        return len(packet) + sum(map(len, self.episodes))


@dataclass(frozen=True)
class Credit:
    limit: int
    """The actor may step while its steps are below this."""
    taken_bytes: int
    """The total size of the actor's packets and episodes that have left the gateway's queue."""
    env_steps: int
    adjustments: Adjustments | None = None
    """Adjustments that the actor lacks. They are resent until a delivery acknowledges them."""
    must_stop: bool = False
    """Whether the run is ending, so that a robot must stop moving."""


@dataclass(frozen=True)
class Resend:
    after: int
    """The number of the last delivery before the gap."""


@dataclass(frozen=True)
class SessionEnded:
    """The session is over. The actor may begin another."""

    reason: str


@dataclass(frozen=True)
class RunEnded:
    """Announces the run's end. Only a live supervisor sends it, so a crash gives no message."""

    error: str | None = None
    """Why the run failed, if it did."""


@dataclass(frozen=True)
class Assignment:
    """A relay's first message to an actor that it started. It comes with the descriptors of the
    weights and of any code that was passed from Python."""

    run: RunSpec
    address: str
    key: str
    machine: str
    waits_for_room: bool
