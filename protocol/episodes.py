"""Delivers each finished episode from its actor to the supervisor exactly once.

1. An actor numbers its episodes, and repeats each in every commit until a grant acknowledges it.
2. The learner forwards the episodes that it has not yet counted, and only then acknowledges them.
3. The supervisor keeps the same counts. It admits a new learner only after the previous learner's
   last message, and hands the counts to the new one.

A lost or repeated commit therefore changes nothing, and a learner may be killed at any point. An
episode travels as a packed record, which the learner need not decode.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgpack

RECENT_EPISODES = 20
"""The number of episodes over which the mean training return is taken."""


class Episode(NamedTuple):
    actor_steps: int
    """The actor's step count when the episode ended."""
    episode_return: float
    length: int
    info: dict[str, float]
    env: int
    """The environment's index within its actor."""


def episode_values(
    episode_return: float, length: int, info: Mapping[str, float]
) -> dict[str, float]:
    """Returns an episode's values by name. A clashing name from `info` gets the prefix `info.`."""
    values = {"return": episode_return, "length": length}
    for name, value in info.items():
        while name in values:
            name = f"info.{name}"
        values[name] = value
    return values


@dataclass(frozen=True)
class Episodes:
    """One actor's new episodes, which the learner sends to the supervisor."""

    actor_epoch: int
    step_offset: int
    """The offset that converts the actor's step count to the run's."""
    records: list[bytes]


@dataclass
class EpisodeCounts:
    total: int = 0
    recent_returns: list[float] = field(default_factory=list)
    """The latest returns, oldest first."""
    by_actor: dict[int, int] = field(default_factory=dict)
    """Each actor's number of episodes, by the actor's epoch."""

    def add(self, actor_epoch: int, records: Sequence[bytes]) -> None:
        self.total += len(records)
        self.by_actor[actor_epoch] = self.by_actor.get(actor_epoch, 0) + len(records)
        self.recent_returns += [msgpack.unpackb(each)[1] for each in records[-RECENT_EPISODES:]]
        del self.recent_returns[:-RECENT_EPISODES]
