"""Converts between an environment's actions and the form that policies and the ring use.

Boxes are rescaled to [-1, 1] and concatenated. Each discrete element is a choice, counted from 0.

    only Boxes                      float32 [dimensions]
    up to 4,096 combinations        int64, one index over all combinations
    more combinations               int64 [choices]
    Boxes and discrete elements     float32 [dimensions + choices]

A mask has one entry per option of each choice, concatenated.
"""

import math
from typing import NamedTuple

import numpy as np

from ringrl.core.spaces import Array, PartPath, Space, pick

MOST_COMBINATIONS = 4096


class ActionLeaf(NamedTuple):
    path: PartPath
    space: Space
    low: Array
    high: Array
    widths: Array
    """These three are [1, *shape], in float64 for a Box. A width of 0 is replaced by 1."""

    @classmethod
    def of(cls, path: PartPath, space: Space) -> "ActionLeaf":
        low, high = (
            x[None].astype(float) if space.kind == "Box" else x[None] for x in space.bounds()
        )
        return cls(path, space, low, high, np.where(high > low, high.astype(float) - low, 1))


class ActionCoding:
    def __init__(self, space: Space) -> None:
        self.boxes = {path: leaf for path, leaf in space.leaves() if leaf.kind == "Box"}
        self.discrete = {path: leaf for path, leaf in space.leaves() if leaf.kind != "Box"}
        self.leaves = [ActionLeaf.of(*each) for each in (self.boxes | self.discrete).items()]
        """The parts in the order of a policy's action."""
        self._stored = space.stored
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
        actions, first = np.empty(len(chosen), self._stored), 0
        for path, leaf, low, high, _ in self.leaves:
            values = chosen[:, first : (first := first + low.size)].reshape(-1, *leaf.shape)
            if leaf.kind == "Box":
                fractions = (values.astype(float) + 1.0) / 2.0
                values = (low * (1.0 - fractions) + high * fractions).clip(low, high)
                pick(actions, path)[...] = values if "float" in leaf.dtype else values.round()
            else:
                pick(actions, path)[...] = values.astype(np.int64) + low
        return actions

    def for_policy(self, taken: Array) -> Array:
        """Converts the environment's actions to the policy's form. It inverts `for_env`."""
        columns = []
        for path, leaf, low, _, widths in self.leaves:
            if leaf.kind == "Box":
                values = (pick(taken, path).astype(float) - low) / widths * 2.0 - 1.0
            else:
                values = pick(taken, path).astype(np.int64) - low
            columns.append(values.reshape(len(taken), -1))
        chosen = np.concatenate(columns, 1) if len(columns) > 1 else columns[0]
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
