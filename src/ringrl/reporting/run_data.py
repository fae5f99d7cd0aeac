"""Loads the data of one run for a report."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringrl.reporting.sharing import shared_status, without_checksum
from ringrl.reporting.status import read_status
from ringrl.storage.config_file import read_run_config
from ringrl.storage.csv_table import Warn
from ringrl.storage.history import read_columns
from ringrl.storage.run_folder import CONFIG, RunFolder

STEPS, TIME = "env_steps", "elapsed_s"

Numbers = NDArray[np.float64]
Points = tuple[Numbers, Numbers]


class GreedyScore(NamedTuple):
    env_steps: int
    mean_return: float


class Table:
    def __init__(self, folder: Path, kind: str, warn: Warn) -> None:
        columns = read_columns(folder, kind, warn)
        self.columns = {name: np.array(values, float) for name, values in columns.items()}
        self._kind = kind

    def names(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self.columns if name.startswith(prefix)]

    def points(self, x_name: str, y_name: str) -> Points:
        """Returns the finite points, sorted by x."""
        x = self.columns[x_name]
        y = self.columns.get(y_name, x * np.nan)
        keep = np.isfinite(x) & np.isfinite(y)
        if self._kind == "metrics":  # a resume from an older checkpoint repeats some steps
            keep &= x <= np.minimum.accumulate(x[::-1])[::-1]
        order = np.argsort(x[keep], kind="stable")
        return x[keep][order], y[keep][order]


class RunData:
    def __init__(self, path: Path, warn: Warn, show_kwargs: Collection[str] = ()) -> None:
        """`flags` and `chosen_flags` are as stored. Show them only through `shared_flags`."""
        folder = RunFolder(path)
        self.path = folder.path
        status = read_status(folder)
        self.flags, defaulted = read_run_config(self.path / CONFIG)
        self.flags["show_kwarg"] += show_kwargs
        self.status = shared_status(status, self.flags)
        self.chosen_flags = {k: v for k, v in self.flags.items() if k not in defaulted}
        self.flags["changed"] = self.status.get("changed_settings", {})
        self.episodes = Table(self.path, "episodes", warn)
        self.evaluations = Table(self.path, "evaluations", warn)
        self.metrics = Table(self.path, "metrics", warn)
        self.window = mean_window(len(self.episodes.columns[STEPS]))
        steps, returns = self.evaluations.points(STEPS, "return")
        self.greedy = GreedyScore(int(steps[-1]), float(returns[-1])) if len(steps) else None
        """The final greedy score, which is the run's last evaluation."""

    @property
    def title(self) -> str:
        references = (without_checksum(self.flags[key]) for key in ("algo", "env"))
        return " on ".join(reference.rpartition(":")[2] for reference in references)

    def training(self, x_name: str, name: str) -> Points:
        """Returns the moving mean of an episode column. Before the first stored episode, the means
        come from metrics.jsonl. A run from a release without episodes.csv has only those."""
        x, y = self.episodes.points(x_name, name)
        key = f"mean_{name}" if name in ("return", "length") else f"episode_info.{name}"
        early_x, early_y = self.metrics.points(x_name, key)
        is_early = early_x < (x[0] if len(x) else np.inf)
        is_last = np.diff(x, append=np.inf) > 0  # keeps one point where episodes end together
        x, y = x[is_last], moving_mean(y, self.window)[is_last]
        return np.r_[early_x[is_early], x], np.r_[early_y[is_early], y]


@dataclass(frozen=True)
class Axis:
    column: str
    name: str
    unit: float = 1

    def scaled(self, points: Points) -> Points:
        return points[0] / self.unit, points[1]


BY_STEPS = Axis(STEPS, "steps")


def time_axis(longest_s: float) -> Axis:
    if longest_s > 3 * 3600:
        return Axis(TIME, "hours", 3600)
    return Axis(TIME, "minutes", 60) if longest_s > 180 else Axis(TIME, "seconds")


def mean_window(episodes: int) -> int:
    return max(episodes // 100, min(episodes // 5, 20), 1)


def moving_mean(values: Numbers, window: int) -> Numbers:
    sums, ends = np.r_[0, values.cumsum()], np.arange(1, len(values) + 1)
    begins = np.maximum(ends - window, 0)
    means: Numbers = (sums[ends] - sums[begins]) / (ends - begins)
    return means
