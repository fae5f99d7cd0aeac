"""Scores over several tasks, as Agarwal et al. 2021 recommend: the interquartile mean, with an
interval from a bootstrap that resamples each task's runs separately."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ringrl.reporting.run_data import Numbers

_RESAMPLES = 5000
_PERCENTILES = (2.5, 97.5)

Statistic = Callable[[Numbers, Numbers], Numbers]
"""A function from scores [..., N], and their weights [N] that sum to 1, to estimates [...]."""


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    """The 95% interval. It is None if no task has two runs, since resampling then varies nothing.
    """


def weighted_mean(scores: Numbers, weights: Numbers) -> Numbers:
    return np.asarray(scores @ weights)


def interquartile_mean(scores: Numbers, weights: Numbers) -> Numbers:
    """Drops the lowest N // 4 scores and as many of the highest, if the weights are equal."""
    cut = len(weights) // 4 / len(weights)
    order = scores.argsort(-1)
    ends = weights[order].cumsum(-1)
    kept = ends.clip(cut, 1 - cut) - (ends - weights[order]).clip(cut, 1 - cut)
    return np.asarray((np.take_along_axis(scores, order, -1) * kept).sum(-1) / kept.sum(-1))


def estimate(statistic: Statistic, tasks: Sequence[Sequence[float]]) -> Estimate:
    """Takes each task's scores. Every task has the same weight, however many runs it has."""
    weights = np.concatenate([np.full(len(runs), 1 / len(runs) / len(tasks)) for runs in tasks])
    value = float(statistic(np.concatenate(tasks).astype(float), weights))
    if len(weights) == len(tasks):
        return Estimate(value, None)
    rng = np.random.default_rng(0)
    drawn = [rng.choice(np.sort(runs).astype(float), (_RESAMPLES, len(runs))) for runs in tasks]
    low, high = np.percentile(statistic(np.concatenate(drawn, 1), weights), _PERCENTILES).tolist()
    return Estimate(value, (low, high))
