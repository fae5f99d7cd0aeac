"""Converts between an environment's actions and the form that policies and the ring use.

Boxes are rescaled to [-1, 1] and concatenated. Each discrete element is a choice, counted from 0.

    only Boxes                      float32 [dimensions]
    up to 4,096 combinations        int64, one index over all combinations
    more combinations               int64 [choices]
    Boxes and discrete elements     float32 [dimensions + choices]

A mask has one entry per option of each choice, concatenated.
"""

import math

import numpy as np

from ringrl.core.spaces import Array, Space, pick

MOST_COMBINATIONS = 4096


class ActionCoding:
    def __init__(self, space: Space) -> None:
        self._space = space
        self.boxes = {path: leaf for path, leaf in space.leaves() if leaf.kind == "Box"}
        self.discrete = {path: leaf for path, leaf in space.leaves() if leaf.kind != "Box"}
        self.dimensions = sum(math.prod(leaf.shape) for leaf in self.boxes.values())
        """The number of continuous action dimensions."""
        self.sizes = [size for leaf in self.discrete.values() for size in leaf.sizes()]
        """The number of values that each discrete element can take."""
        self.is_one_choice = not self.boxes and (
            len(self.sizes) == 1 or math.prod(self.sizes) <= MOST_COMBINATIONS
        )
        self.choices = [math.prod(self.sizes)] if self.is_one_choice else self.sizes
        """The number of options in each choice that the policy makes."""
        self.options = sum(self.choices)
        self.width = self.dimensions + self.options
        """The length of an action when each choice is one-hot encoded."""

    @property
    def policy_space(self) -> Space:
        if self.is_one_choice:
            return Space.discrete(self.options)
        if not self.choices:
            return Space((self.dimensions,), "float32", "Box", (-1,), (1,))
        low = (-1,) * self.dimensions + (0,) * len(self.choices)
        high = (1,) * self.dimensions + tuple(size - 1 for size in self.choices)
        dtype, kind = ("float32", "Box") if self.dimensions else ("int64", "MultiDiscrete")
        return Space((len(low),), dtype, kind, low, high)

    def for_env(self, chosen: Array) -> Array:
        """Converts N policy actions to the environment's, structured if the space has parts."""
        if self.is_one_choice:
            chosen = np.stack(np.unravel_index(chosen, self.sizes), -1)
        chosen = chosen.reshape(len(chosen), -1)
        actions, first = np.empty(len(chosen), self._space.stored), 0
        for path, leaf in (self.boxes | self.discrete).items():
            low, high = leaf.bounds()
            values = chosen[:, first : (first := first + low.size)].reshape(-1, *low.shape)
            if leaf.kind == "Box":
                fractions = (values.astype(float) + 1) / 2
                values = (low * (1 - fractions) + high * fractions).clip(low, high)
                pick(actions, path)[...] = values if low.dtype.kind == "f" else values.round()
            else:
                pick(actions, path)[...] = values.astype(np.int64) + low
        return actions

    def for_policy(self, taken: Array) -> Array:
        """Converts the environment's actions to the policy's form. It inverts `for_env`."""
        columns = []
        for path, leaf in (self.boxes | self.discrete).items():
            values, (low, high) = pick(taken, path), leaf.bounds()
            if leaf.kind == "Box":
                widths = np.where(high > low, high.astype(float) - low, 1)
                values = (values.astype(float) - low) / widths * 2 - 1
            else:
                values = values.astype(np.int64) - low
            columns.append(values.reshape(len(taken), -1))
        chosen = np.concatenate(columns, 1)
        if self.is_one_choice:
            return np.asarray(np.ravel_multi_index(tuple(chosen.T), self.sizes))
        return chosen

    def random(self, rng: np.random.Generator, masks: Array) -> Array:
        """Draws a uniformly random allowed action for each row of `masks`, [N, options]."""
        columns = [rng.uniform(-1, 1, (len(masks), self.dimensions))]
        draws = np.where(masks, rng.random(masks.shape), -1)
        for part in np.split(draws, np.cumsum(self.choices, dtype=int), 1)[:-1]:
            columns.append(part.argmax(1)[:, None])
        space = self.policy_space
        return np.concatenate(columns, 1).astype(space.dtype).reshape(-1, *space.shape)
