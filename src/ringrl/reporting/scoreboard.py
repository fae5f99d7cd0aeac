"""Each run's final score, and each agent's aggregates over tasks: the numbers of a comparison."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ringrl.core.errors import RefusedError, unknown_name
from ringrl.reporting.aggregates import Estimate, estimate, interquartile_mean, weighted_mean
from ringrl.reporting.grouping import Group, by_task, group_runs
from ringrl.reporting.run_data import RunData
from ringrl.reporting.sharing import HIDDEN

ScoreRanges = Mapping[str, tuple[float, float]]
"""The returns that count as 0 and as 1 in each task, by the task's label."""

_FEW_RUNS = 3


@dataclass(frozen=True)
class Aggregate:
    agent: str
    tasks: list[str]
    runs: int
    iqm: Estimate
    mean: Estimate
    normalized_iqm: Estimate | None


class Scoreboard:
    def __init__(self, runs: Sequence[RunData], ranges: ScoreRanges) -> None:
        self.runs, self.groups = runs, group_runs(runs)
        self.tasks = by_task(self.groups)
        self.agents = list(dict.fromkeys(group.agent for group in self.groups))
        self.is_greedy = any(run.greedy for run in runs)
        """Whether the scores are greedy returns. If no run has one, they are training returns."""
        self.has_given_ranges = bool(ranges)
        self.ranges = self._checked(ranges) if ranges else self._observed_ranges()
        self.aggregates = [each for agent in self.agents if (each := self._aggregate(agent))]

    def scores(self, group: Group) -> list[float]:
        return [score for run in group.runs if (score := self._score(run)) is not None]

    def caveats(self) -> Iterator[str]:
        """Yields what a reader must know before trusting the scores."""
        advice = "`ringrl report --episodes 20` plays every run's final policy."
        if not self.is_greedy:
            yield f"No run was evaluated, so the scores are last training returns. {advice}"
        if lacking := sum(self._score(run) is None for run in self.runs):
            yield f"Runs that have no score, and are left out of the scores: {lacking}. {advice}"
        if unfinished := sum(run.status["status"] != "finished" for run in self.runs):
            yield f"Runs that have not finished, and count with their latest score: {unfinished}."
        if len({frozenset(each.tasks) for each in self.aggregates}) > 1:
            yield "The agents' aggregates cover different tasks, so they cannot be compared."
        if any(f"={HIDDEN} " in task for task in self.tasks):
            yield "Some tasks differ in a hidden argument, which --show-kwarg NAME would show."
        is_few = any(0 < len(self.scores(group)) < _FEW_RUNS for group in self.groups)
        if is_few and len(self.tasks) > 1:
            yield f"With under {_FEW_RUNS} seeds on a task, an interval is too narrow, or missing."

    def to_json(self) -> dict[str, Any]:
        return {
            "score": "final_greedy_return" if self.is_greedy else "last_training_return",
            "runs": [_run_json(group, run) for group in self.groups for run in group.runs],
            "tasks": [
                {"task": group.task, "agent": group.agent, "runs": len(scores)}
                | {"mean": statistics.fmean(scores), "median": statistics.median(scores)}
                for group in self.groups
                if (scores := self.scores(group))
            ],
            "aggregates": list(map(_aggregate_json, self.aggregates)),
            "score_ranges": dict(self.ranges),
        }

    def _score(self, run: RunData) -> float | None:
        if self.is_greedy:
            return run.greedy.mean_return if run.greedy else None
        return run.status["mean_return"]  # type: ignore[no-any-return]

    def _checked(self, ranges: ScoreRanges) -> ScoreRanges:
        for task in ranges.keys() - self.tasks.keys():
            raise unknown_name("task in --score-range:", task, self.tasks)
        for task in (task for task in self.tasks if task not in ranges):
            raise RefusedError(f"--score-range must be given for every task. Add one for {task!r}.")
        return ranges

    def _observed_ranges(self) -> ScoreRanges:
        """Returns each task's lowest and highest score. They can only rank agents against each
        other, so there are none if any task has only one agent."""
        if any(sum(bool(self.scores(g)) for g in groups) < 2 for groups in self.tasks.values()):
            return {}
        pooled = {
            task: [score for group in groups for score in self.scores(group)]
            for task, groups in self.tasks.items()
        }
        return {task: (min(scores), max(scores)) for task, scores in pooled.items()}

    def _aggregate(self, agent: str) -> Aggregate | None:
        own = {group.task: self.scores(group) for group in self.groups if group.agent == agent}
        if not (own := {task: scores for task, scores in own.items() if scores}):
            return None
        raw, normalized = list(own.values()), None
        if self.ranges:
            scaled = [[_scaled(score, *self.ranges[task]) for score in own[task]] for task in own]
            normalized = estimate(interquartile_mean, scaled)
        iqm, mean = estimate(interquartile_mean, raw), estimate(weighted_mean, raw)
        return Aggregate(agent, list(own), sum(map(len, raw)), iqm, mean, normalized)


def _scaled(score: float, low: float, high: float) -> float:
    return (score - low) / (high - low) if high != low else 1.0


def _run_json(group: Group, run: RunData) -> dict[str, Any]:
    return {
        "run_dir": str(run.path),
        "task": group.task,
        "agent": group.agent,
        "seed": run.flags["seed"],
        "status": run.status["status"],
        "steps": run.status["env_steps"],
        "time_s": run.status["elapsed_s"],
        "final_greedy_return": run.greedy.mean_return if run.greedy else None,
        "final_greedy_steps": run.greedy.env_steps if run.greedy else None,
        "best_greedy_return": run.status["best_eval_return"],
        "last_training_return": run.status["mean_return"],
    }


def _aggregate_json(aggregate: Aggregate) -> dict[str, Any]:
    values = {"agent": aggregate.agent, "tasks": aggregate.tasks, "runs": aggregate.runs}
    for name in ("iqm", "mean", "normalized_iqm"):
        values[name], values[f"{name}_interval"] = getattr(aggregate, name) or (None, None)
    return values
