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
