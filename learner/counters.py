"""A run's counts of updates and episodes. Both outlive a learner: the updates lie in the ring's
memory, and the supervisor hands each new learner the episodes."""

from collections.abc import Sequence
from typing import NamedTuple

from ringrl.core.spaces import Array
from ringrl.protocol.episodes import EpisodeCounts


class Label(NamedTuple):
    """How far a trainer's state has been trained."""

    env_steps: int
    updates: int


class Counters:
    def __init__(self, shared: Array) -> None:
        self._shared = shared
        self.updates = int(shared["updates"])
        """Those that the trainer's state holds, and so not those that died with a learner."""
        self.episode_counts = EpisodeCounts()
        self._restored: Label | None = None
        shared["earlier_updates"] = max(shared["earlier_updates"], self.updates)

    @property
    def episodes(self) -> int:
        return self.episode_counts.total

    @property
    def recent_returns(self) -> list[float]:
        """Oldest first."""
        return [*self.episode_counts.recent_returns]

    @property
    def is_further_than_ever(self) -> bool:
        """Whether this learner has passed the update at which every earlier one ended."""
        return bool(self.updates > self._shared["earlier_updates"])

    def label(self, env_steps: int) -> Label:
        """A restored state keeps its own step until it is trained further."""
        if self._restored and self._restored.updates == self.updates > 0:
            return self._restored
        return Label(env_steps, self.updates)

    def count_update(self) -> None:
        self._shared["updates"] = self.updates = self.updates + 1

    def go_back_to(self, restored: Label) -> None:
        self._restored = restored
        self._shared["updates"] = self.updates = restored.updates

    def note_new_trainer(self) -> None:
        """Only the weights have had the updates so far. The rest of the trainer must have as many
        again before it has come further than its predecessors."""
        self._shared["earlier_updates"] += self.updates

    def set(self, updates: int, episodes: int, recent_returns: Sequence[float]) -> None:
        self._shared["updates"] = self._shared["earlier_updates"] = self.updates = updates
        self.episode_counts = EpisodeCounts(episodes, [*recent_returns])
