"""A task whose only reward lies where random actions never get."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ringrl.core.spaces import Array
from tools.learning.tasks import Step


class DeepSea(gymnasium.Env[Array, int]):
    """The task of Osband et al. 2020, "Behaviour Suite for Reinforcement Learning".

    A diver sinks one row of a square in each step, and moves left or right. Moving right has a
    small cost, and only a diver who always does so finds the treasure, for a return of 0.99. Which
    action moves right differs from cell to cell. The observation marks the diver's cell.
    """

    def __init__(self, size: int = 14, mapping_seed: int = 0) -> None:
        self.observation_space = spaces.Box(0, 1, (size, size))
        self.action_space = spaces.Discrete(2)  # type: ignore[assignment]
        self._size = size
        self._rightward = np.random.default_rng(mapping_seed).integers(2, size=(size, size))

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return self._observe(), {}

    def step(self, action: int) -> Step:
        goes_right = action == self._rightward[self._row, self._column]
        self._row, self._column = self._row + 1, max(self._column + (1 if goes_right else -1), 0)
        reward = (self._column == self._size) - goes_right * 0.01 / self._size
        return self._observe(), float(reward), self._row == self._size, False, {}

    def _observe(self) -> Array:
        cells = np.zeros((self._size, self._size), np.float32)
        if self._row < self._size:
            cells[self._row, self._column] = 1
        return cells
