"""A run's events, as one stream that files, trackers and users' callbacks all read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

EventKind = Literal["episode", "evaluation", "metrics", "checkpoint", "restart"]


@dataclass(frozen=True)
class RunEvent:
    kind: EventKind
    env_steps: int
    """The step at which the event happened. An evaluation has the step of the weights it played."""
    elapsed_s: float
    values: dict[str, Any]
    """episode: `return`, `length`, and the numbers in its last `info`
    evaluation: the means of the same values over the evaluation's episodes
    metrics: a line of `metrics.jsonl`
    checkpoint: `updates`
    restart: the process's `name` and `role`, and the `reason`
    """


def mean_values(episodes: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Returns the mean of each named value, over the episodes that have that value."""
    columns = defaultdict(list)
    for values in episodes:
        for name, value in values.items():
            columns[name].append(value)
    return {name: sum(column) / len(column) for name, column in columns.items()}


RESULTS = "wins", "draws", "losses"
"""The names under which an evaluation against an opponent gives each result's share of the games.
"""


def count_results(shares: Mapping[str, float], games: int) -> dict[str, int]:
    return {name: round(shares.get(name, 0) * games) for name in RESULTS}


def describe_results(shares: Mapping[str, float], games: int) -> str:
    wins, draws, losses = count_results(shares, games).values()
    return f"won {wins}, drew {draws} and lost {losses} of {games}"
