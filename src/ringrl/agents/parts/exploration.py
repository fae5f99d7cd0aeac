"""The randomness with which actors explore.

Noise that is new in every step mostly cancels itself out. Noise that persists for several steps
reaches distant states, so each class here can keep it.
"""

import random
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ringrl.agents.parts.action_parts import ActionParts
from ringrl.core.spaces import Array


class RandomActions:
    """Epsilon-greedy exploration, in which each part of an action explores separately.

    A random action is held for a heavy-tailed number of steps (Dabney et al. 2021,
    "Temporally-Extended Epsilon-Greedy Exploration"). The decision whether to explore is held too,
    so epsilon remains the probability that a step's action is random.
    """

    def __init__(self, parts: ActionParts, seed: int, longest_hold: int = 1) -> None:
        self._rng, self._parts = np.random.default_rng(seed), parts
        weights = np.arange(1.0, longest_hold + 1) ** -2
        self._quantiles = weights.cumsum()[:-1] / weights.sum()
        self._noise, self._steps_left = np.empty((0, 0)), np.empty(0, np.int64)

    def mix_into(self, actions: Tensor, masks: Tensor | None, epsilon: float) -> None:
        """Replaces actions by random allowed ones, in place."""
        choices = len(self._parts.coding.choices)
        noise = self._uniform(len(actions), choices + self._parts.coding.options)
        exploring = noise[:, :choices].reshape(actions.shape) < epsilon
        if exploring.any():
            at_random = self._parts.best(torch.from_numpy(noise[:, choices:]), masks)
            actions.numpy()[exploring] = at_random.numpy()[exploring]

    def _uniform(self, envs: int, width: int) -> Array:
        fresh = self._rng.random((envs, 1 + width))
        if not len(self._quantiles):
            return fresh[:, 1:]
        if self._noise.shape != fresh.shape:
            self._noise, self._steps_left = fresh, np.zeros(envs, np.int64)
        is_due = self._steps_left == 0
        np.copyto(self._noise, fresh, where=is_due[:, None])
        holds = self._quantiles.searchsorted(fresh[:, 0])
        self._steps_left = np.where(is_due, holds, self._steps_left - 1)
        return self._noise[:, 1:]


class RepeatedNoise:
    """Lets each environment keep its last step's noise with some probability."""

    def __init__(self) -> None:
        self._last = np.empty(0)

    def __call__(
        self, fresh: Array, probability: float, uniform: Callable[[tuple[int, int]], Array]
    ) -> Array:
        if probability and self._last.shape == fresh.shape:
            fresh = np.where(uniform((len(fresh), 1)) < probability, self._last, fresh)
        self._last = fresh
        return fresh


class GaussianNoise:
    """Standard normal noise for continuous actions. Each environment keeps its last step's noise
    with the probability `repeat`."""

    def __init__(self, seed: int, repeat: float = 0.0) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self._repeat, self._repeated = repeat, RepeatedNoise()
        self.is_urgent = False
        """Whether one robot waits for this noise, so that `as_list` should be used."""
        self._random, self._last = random.Random(seed), list[float]()

    def __call__(self, shape: torch.Size) -> Tensor:
        fresh = torch.randn(shape, generator=self.generator).numpy()
        return torch.from_numpy(self._repeated(fresh, self._repeat, self._uniform))

    def as_list(self, size: int) -> list[float]:
        """Returns one environment's noise, from a generator of its own."""
        if len(self._last) != size or self._random.random() >= self._repeat:
            self._last = [self._random.gauss() for _ in range(size)]
        return self._last

    def _uniform(self, shape: tuple[int, int]) -> Array:
        return torch.rand(shape, generator=self.generator).numpy()
