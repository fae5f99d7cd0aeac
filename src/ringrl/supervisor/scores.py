"""A run's scores: its recent training episodes, and its evaluations."""

import contextlib
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack

from ringrl.core.config import RunConfig
from ringrl.core.errors import RefusedError
from ringrl.core.events import describe_results, mean_values
from ringrl.protocol.episodes import Episode, EpisodeCounts, Episodes, episode_values
from ringrl.protocol.messages import Evaluation
from ringrl.storage.policy_file import read_policy
from ringrl.supervisor.recent_episodes import recent_episodes


class TrainingScores:
    def __init__(self, config: RunConfig, counts: EpisodeCounts) -> None:
        self.counts = counts
        self.env_steps = 0
        """The step at which the latest episode ended."""
        self.recent = recent_episodes(config, counts.recent_returns)
        self._goal = None if config.eval_every else config.stop_return
        self._mean_at_goal: float | None = None

    @property
    def has_reached_goal(self) -> bool:
        return self._mean_at_goal is not None

    def add(self, episodes: Episodes) -> Iterator[tuple[int, dict[str, Any]]]:
        """Counts the episodes, and yields each one's step in the run with its values."""
        self.counts.add(episodes.actor_epoch, episodes.records)
        decoded = list(map(Episode._make, map(msgpack.unpackb, episodes.records)))
        goal = None if self.has_reached_goal else self._goal
        if (reached := self.recent.add(episodes.actor_epoch, decoded, goal)) is not None:
            self._mean_at_goal = reached
        for actor_steps, episode_return, length, info, _ in decoded:
            # An episode that was resent to a new learner may seem older than another actor's.
            self.env_steps = max(self.env_steps, actor_steps + episodes.step_offset)
            yield self.env_steps, episode_values(episode_return, length, info)

    def summary(self) -> dict[str, Any]:
        returns, recent = self.recent.returns(), self.recent.episodes()
        mean_return = self._mean_at_goal
        if mean_return is None and returns:  # a mean that met the goal is reported unchanged
            mean_return = statistics.fmean(returns)
        lengths = [episode.length for episode in recent]
        return {
            "episodes": self.counts.total,
            "mean_return": mean_return,
            "mean_length": statistics.fmean(lengths) if lengths else None,
            "episode_info": mean_values(episode.info for episode in recent),
        }


class EvaluationScores:
    """Keeps the evaluation scores, says when an evaluation is due, and counts the skipped ones."""

    def __init__(self, config: RunConfig, env_steps: int, best_policy: Path) -> None:
        self._config = config
        self.last: Evaluation | None = None
        self._best_policy = best_policy
        self.best_return: float | None = None
        self.best_steps: int | None = None
        self.read_best()
        self.has_reached_goal = False
        self.is_under_way = False
        self._begun_period = self._first_period = self._period(env_steps)
        self._played = self._skipped = self._cut_episodes = 0

    def read_best(self) -> None:
        """Reads the best score from the best policy's file. A separate record could miss an
        evaluation, if the evaluator or the supervisor were killed just after it."""
        self.best_return = self.best_steps = None
        with contextlib.suppress(RefusedError):
            best = read_policy(self._best_policy)
            self.best_return, self.best_steps = best.mean_return, best.env_steps

    def begin(self, env_steps: int, updates: int) -> bool:
        """Begins an evaluation and returns True, if one is due. None is due before an update."""
        period = self._period(env_steps)
        if not updates:
            self._first_period = period
        if not updates or period <= self._begun_period:
            return False
        self._skipped += max(period - max(self._begun_period + 1, self._first_period), 0)
        # The last evaluation never finished, as its evaluator died.
        self._skipped += self.is_under_way
        self._begun_period, self.is_under_way = period, True
        return True

    def begin_last(self, env_steps: int, updates: int) -> bool:
        """Like `begin`, but at the run's end, where an evaluation is also due if none was made."""
        has_none = self._config.eval_every > 0 and self._has_none
        self.is_under_way = self.begin(env_steps, updates) or has_none or self.is_under_way
        return self.is_under_way

    def add(self, evaluation: Evaluation) -> None:
        self.last, self.is_under_way = evaluation, False
        self._played += 1
        self._cut_episodes += evaluation.cut_episodes
        mean_return, goal = evaluation.values["return"], self._config.stop_return
        self.read_best()
        self.has_reached_goal |= goal is not None and mean_return >= goal

    def describe_last_match(self) -> Iterator[str]:
        """Yields a line on the last evaluation, if that was against an opponent."""
        if self.last and (opponent := self._config.eval_opponent):
            results = describe_results(self.last.values, self._config.eval_episodes)
            yield f"Last evaluation against {opponent}: {results}"

    def caveats(self, env_steps: int) -> Iterator[str]:
        config = self._config
        if config.eval_every and env_steps and self._has_none:
            yield (
                f"No evaluation was finished in these {env_steps:,} steps, so there is no best "
                "policy. `ringrl eval` plays the last one."
            )
        skipped = self._skipped
        if self.is_under_way:
            skipped += self._period(env_steps) - max(self._begun_period, self._first_period)
            yield "The run ended during an evaluation, which was abandoned."
        if skipped:
            yield (
                f"The evaluator could not keep up: {self._played:,} evaluations were played, and "
                f"{skipped:,} were skipped. Raise --eval-every, or lower --eval-episodes."
            )
        if self._cut_episodes:
            yield (
                f"{self._cut_episodes:,} of {self._played * config.eval_episodes:,} evaluation "
                f"episodes were cut at --eval-max-steps {config.eval_max_steps:,}, and count with "
                "the return that they had by then."
            )

    @property
    def _has_none(self) -> bool:
        return self.best_return is None and not self._played

    def _period(self, env_steps: int) -> int:
        return env_steps // self._config.eval_every if self._config.eval_every else 0
