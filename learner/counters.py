"""A run's counts of updates and episodes.

Both outlive a learner. The update count is in the ring's memory, and the supervisor gives each new
learner the episode counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ringrl.core.spaces import Array
from ringrl.protocol.episodes import EpisodeCounts


class Label(NamedTuple):
    """The step and the update up to which a trainer's state has been trained."""

    env_steps: int
    updates: int


class Counters:
    def __init__(self, shared: Array) -> None:
        self._shared = shared
        self.updates = int(shared["updates"])
        """The updates in the trainer's state. Updates that died with a learner do not count."""
        self.episode_counts = EpisodeCounts()
        self._restored: Label | None = None
        shared["earlier_updates"] = max(shared["earlier_updates"], self.updates)

    @property
    def episodes(self) -> int:
        return self.episode_counts.total

    @property
    def recent_returns(self) -> list[float]:
        """The returns of the latest episodes, oldest first."""
        return [*self.episode_counts.recent_returns]

    @property
    def is_further_than_ever(self) -> bool:
        """Whether this learner has passed the update at which every earlier learner ended."""
        return bool(self.updates > self._shared["earlier_updates"])

    def label(self, env_steps: int) -> Label:
        """Labels the present state. A restored state keeps its old step until it is trained."""
        if self._restored and self._restored.updates == self.updates > 0:
            return self._restored
        return Label(env_steps, self.updates)

    def count_update(self) -> None:
        self._shared["updates"] = self.updates = self.updates + 1

    def go_back_to(self, restored: Label) -> None:
        self._restored = restored
        self._shared["updates"] = self.updates = restored.updates

    def note_new_trainer(self) -> None:
        """Notes that only the weights were restored, and the rest of the trainer is new. That
        trainer must repeat as many updates before it counts as further than its predecessors."""
        self._shared["earlier_updates"] += self.updates

    def set(self, updates: int, episodes: int, recent_returns: Sequence[float]) -> None:
        self._shared["updates"] = self._shared["earlier_updates"] = self.updates = updates
        self.episode_counts = EpisodeCounts(episodes, [*recent_returns])
