"""The messages that cross a network. A relay is the command that runs a machine's actors.

    relay   -- Poll -->          gateway   <-- Answer, with code or weights in a second frame
    actor   -- Hello -->         gateway   <-- Admission
    actor   -- Delivery -->      gateway   <-- Credit         (a packet in a second frame)
    either                                 <-- Refusal, SessionEnded, RunEnded

An admitted actor has a session. Its deliveries are numbered, and a gap ends the session as a death
would: so no row is ever sent twice, and none follows a lost one.
"""

import json
import zlib
from dataclasses import asdict, dataclass

from ringrl.core.specs import RunSpec
from ringrl.protocol.adjustments import Adjustments

SILENCE_S = 10.0
"""After this long with no word of an actor, its session ends."""
_TASK_FLAGS = ("env", "env_kwargs", "wrapper", "max_episode_steps")


def task_checksum(run: RunSpec) -> str:
    """Covers the environment that a relay was started for. A resumed run may have another."""
    flags = [getattr(run.config, key) for key in _TASK_FLAGS]
    return f"{zlib.crc32(json.dumps([flags, asdict(run.env)], sort_keys=True).encode()):08x}"


@dataclass(frozen=True)
class Poll:
    version: str
    machine: str
    """Unique to one relay. Once that has the run, the `Answer.edition` follows after a slash."""
    number: int
    private_bytes: dict[str, int]
    """Of each live actor, by its name."""
    wants_run: bool = False
    wants_weights_after: int | None = None
    is_leaving: bool = False


@dataclass(frozen=True)
class Answer:
    number: int
    run: RunSpec | None = None
    """Comes with the code that was given from Python, if any was."""
    weights_version: int = 0
    """Above 0, it comes with those weights."""
    edition: str = ""
    """Comes with the run: its `task_checksum`, a slash, and a checksum of the run and its code."""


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
    """One with no packet is a sign of life, and has the number of the one before."""

    number: int
    episodes: list[bytes]
    """The records of those that end in the packet."""
    adjustments_version: int = 0
    """The newest that the actor has applied."""

    def size_with(self, packet: bytes) -> int:
        return len(packet) + sum(map(len, self.episodes))


@dataclass(frozen=True)
class Credit:
    limit: int
    """The actor may step while its steps are below this."""
    taken_bytes: int
    """Of its packets and episodes, all that the gateway no longer holds."""
    env_steps: int
    adjustments: Adjustments | None = None
    """Repeated until a delivery shows that the actor has them."""


@dataclass(frozen=True)
class SessionEnded:
    """The session is over. The actor may begin another."""

    reason: str


@dataclass(frozen=True)
class RunEnded:
    """Only a supervisor that is alive says so. After a crash there is silence."""

    error: str | None = None
    """Why the run failed, if it did."""


@dataclass(frozen=True)
class Assignment:
    """From a relay to an actor that it started. Comes with descriptors: the weights', and that
    of any code given from Python."""

    run: RunSpec
    address: str
    key: str
    machine: str
    waits_for_room: bool
