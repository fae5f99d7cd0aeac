"""Random numbers for epsilon-greedy exploration that stay the same for several steps.

Random actions that change in every step mostly undo each other. One that is held for a
heavy-tailed number of steps reaches distant states (Dabney et al. 2021, "Temporally-Extended
Epsilon-Greedy Exploration"). The decision whether to explore is held too, so epsilon remains the
probability that a step's action is random.
"""

import numpy as np

from ringrl.core.spaces import Array


class HeldNoise:
    def __init__(self, seed: int, options: int, longest_hold: int) -> None:
        self._rng, self._options = np.random.default_rng(seed), options
        weights = np.arange(1.0, longest_hold + 1) ** -2
        self._quantiles = weights.cumsum()[:-1] / weights.sum()
        self._noise, self._steps_left = np.empty((0, 0)), np.empty(0, np.int64)

    def next(self, envs: int, parts: int) -> tuple[Array, Array]:
        """Uniform numbers for each environment: [envs, parts] to decide whether each part of its
        action is random, and [envs, options] of which the largest allowed one is then taken."""
        fresh = self._rng.random((envs, 1 + parts + self._options))
        if len(self._quantiles):
            if self._noise.shape != fresh.shape:
                self._noise, self._steps_left = fresh, np.zeros(envs, np.int64)
            is_due = self._steps_left == 0
            np.copyto(self._noise, fresh, where=is_due[:, None])
            holds = self._quantiles.searchsorted(fresh[:, 0])
            self._steps_left = np.where(is_due, holds, self._steps_left - 1)
            fresh = self._noise
        return fresh[:, 1 : 1 + parts], fresh[:, 1 + parts :]
