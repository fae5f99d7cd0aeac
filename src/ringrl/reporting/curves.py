"""A run's history as named scalars. TensorBoard and the trackers all show these same curves."""

import math

from ringrl.storage.csv_table import COLUMNS, Row

_METRICS = {
    "mean_return": "return/training",
    "steps_per_s": "speed/steps_per_s",
    "updates_per_s": "speed/updates_per_s",
    "learner_idle": "speed/learner_idle",
    "memory_bytes": "memory/total_bytes",
    "overridden_share": "interventions/share",
}
_METRIC_GROUPS = {"episode_info": "episode"} | {
    name: name for name in ("trainer", "replay", "real_time")
}
_SINGLE_EPISODES = 500


def metrics_scalars(row: Row) -> dict[str, float]:
    scalars = {tag: row[name] for name, tag in _METRICS.items() if name in row}
    for name, value in row.items():
        group, _, inner = name.partition(".")
        if inner and group in _METRIC_GROUPS:
            scalars[f"{_METRIC_GROUPS[group]}/{inner}"] = value
    return scalars


def evaluation_scalars(row: Row) -> dict[str, float]:
    scalars = {f"{name}/greedy": row[name] for name in ("return", "length") if name in row}
    return scalars | {f"evaluation/{name}": row[name] for name in row if name not in COLUMNS}


class EpisodeMeans:
    """Thins episodes for plotting: early episodes get a point each, and later ones are averaged in
    growing groups. A million episodes make under 5,000 points."""

    def __init__(self) -> None:
        self._returns = self._lengths = 0.0
        self._count = 0

    def add(self, number: float, values: Row) -> dict[str, float] | None:
        """Returns the group's means if this episode completes a group, and otherwise None."""
        self._count += 1
        self._returns += values.get("return", math.nan)
        self._lengths += values.get("length", math.nan)
        if self._count < number // _SINGLE_EPISODES:
            return None
        sums = {"return/episodes": self._returns, "length/episodes": self._lengths}
        means = {tag: total / self._count for tag, total in sums.items()}
        self._returns = self._lengths = self._count = 0
        return means
