"""How a finished episode gets from its actor to the supervisor, exactly once.

1. An actor numbers its episodes, and repeats each in every commit until a grant acknowledges it.
2. The learner passes on those that it has not counted, and only then acknowledges them.
3. The supervisor counts the same ones. It admits a new learner only after the last message of the
   one before, and hands it these counts.

So a lost or repeated commit changes nothing, and a learner may be killed at any point. On the way
an episode is a packed record, which the learner need not open.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgpack

RECENT_EPISODES = 20
"""The episodes that a mean training return is of."""


class Episode(NamedTuple):
    actor_steps: int
    """Its actor's steps when it ended."""
    episode_return: float
    length: int
    info: dict[str, float]


def episode_values(
    episode_return: float, length: int, info: Mapping[str, float]
) -> dict[str, float]:
    """An episode's numbers by name. One of `info` whose name is taken gets "info." in front."""
    values = {"return": episode_return, "length": length}
    for name, value in info.items():
        while name in values:
            name = f"info.{name}"
        values[name] = value
    return values


@dataclass(frozen=True)
class Episodes:
    """New episodes of one actor, from the learner to the supervisor."""

    actor_epoch: int
    step_offset: int
    """Turns their actor's steps into the run's."""
    records: list[bytes]


@dataclass
class EpisodeCounts:
    total: int = 0
    recent_returns: list[float] = field(default_factory=list)
    """Oldest first."""
    by_actor: dict[int, int] = field(default_factory=dict)
    """Under its epoch."""

    def add(self, actor_epoch: int, records: Sequence[bytes]) -> None:
        self.total += len(records)
        self.by_actor[actor_epoch] = self.by_actor.get(actor_epoch, 0) + len(records)
        self.recent_returns += [msgpack.unpackb(each)[1] for each in records[-RECENT_EPISODES:]]
        del self.recent_returns[:-RECENT_EPISODES]
