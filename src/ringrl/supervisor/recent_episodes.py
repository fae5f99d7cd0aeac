"""The training episodes whose mean return a run shows, and stops at.

With a few environments they are the last 20. With many, the last 20 would be whichever kind ends
first: the early failures, or everything between two waves of time limits. So each environment then
counts once, with its latest episode, as soon as all of its actor's environments have ended one.
"""

from collections import deque
from collections.abc import Sequence

from ringrl.core.config import RunConfig
from ringrl.protocol.episodes import RECENT_EPISODES, Episode
from ringrl.protocol.messages import LiveActors


class LastEpisodes:
    def __init__(self, earlier_returns: Sequence[float]) -> None:
        self._returns = deque(earlier_returns, RECENT_EPISODES)
        self._episodes: deque[Episode] = deque(maxlen=RECENT_EPISODES)

    def add(self, actor_epoch: int, episodes: list[Episode], goal: float | None) -> float | None:
        """Returns the mean return if it reached `goal` on the way, and otherwise None."""
        reached = None
        self._episodes += episodes
        for episode in episodes[-RECENT_EPISODES if goal is None else 0 :]:
            self._returns.append(episode.episode_return)
            if goal is not None and reached is None and len(self._returns) == RECENT_EPISODES:
                mean = sum(self._returns) / RECENT_EPISODES
                reached = mean if mean >= goal else None
        return reached

    def follow(self, live_actors: LiveActors) -> None:
        """Does nothing, since newer episodes soon replace a dead actor's."""

    def returns(self) -> Sequence[float]:
        return self._returns

    def episodes(self) -> Sequence[Episode]:
        return self._episodes


class LatestOfEach:
    def __init__(self, envs_per_actor: int) -> None:
        self._envs = envs_per_actor
        self._by_actor: dict[int, dict[int, Episode]] = {}
        self._shown: list[dict[int, Episode]] = []

    def add(self, actor_epoch: int, episodes: list[Episode], goal: float | None) -> float | None:
        latest = self._by_actor.setdefault(actor_epoch, {})
        latest |= {episode.env % self._envs: episode for episode in episodes}
        # A restarted actor's predecessor stays in view until there is something to replace it.
        complete = [each for each in self._by_actor.values() if len(each) == self._envs]
        self._shown = complete or self._shown
        if goal is None or len(returns := self.returns()) < RECENT_EPISODES:
            return None
        mean = sum(returns) / len(returns)
        return mean if mean >= goal else None

    def follow(self, live_actors: LiveActors) -> None:
        for epoch in list(filter(live_actors.confirms_death, self._by_actor)):
            del self._by_actor[epoch]

    def returns(self) -> Sequence[float]:
        return [episode.episode_return for episode in self.episodes()]

    def episodes(self) -> Sequence[Episode]:
        return [episode for latest in self._shown for episode in latest.values()]


def recent_episodes(
    config: RunConfig, earlier_returns: Sequence[float]
) -> LastEpisodes | LatestOfEach:
    if max(config.actors, 1) * config.envs_per_actor > RECENT_EPISODES:
        return LatestOfEach(config.envs_per_actor)
    return LastEpisodes(earlier_returns)
