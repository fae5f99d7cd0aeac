"""Remembers the reward functions that applied before a callback changed the environment.

Replay stores each reward, but not the function that produced it. Suppose that a curriculum narrows
the goal tolerance. An old success would then look like a failure plus a bonus, and hindsight would
add that bonus to the reward for every relabelled goal.
"""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from ringrl.core.spaces import Array

_MOST_RULES = 8
_LARGEST_SETTING_BYTES = 64 << 10


class EarlierRule:
    """A snapshot of an environment's and its wrappers' attributes, to swap in temporarily."""

    def __init__(self, layers: list[Any], answers: Array) -> None:
        self.answers = answers
        """The rule's rewards for a fixed set of goal pairs."""
        self._attributes = [
            (layer, {name: _snapshot(value) for name, value in vars(layer).items()})
            for layer in layers
            if hasattr(layer, "__dict__")
        ]

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, (layer, attributes) in enumerate(self._attributes):
            self._attributes[index] = layer, vars(layer)
            object.__setattr__(layer, "__dict__", attributes)


def worth_keeping(rules: list[EarlierRule], present_answers: Array) -> list[EarlierRule]:
    """Keeps the first rule, and the newest rules that give some goal pair a unique reward.

    Among any number of tolerances, this keeps the widest and the narrowest.
    """
    kept = rules[:1]
    for rule in reversed(rules[1:]):
        known = np.array([present_answers, *(other.answers for other in kept)])
        if len(kept) < _MOST_RULES and (known != rule.answers).all(0).any():
            kept.insert(1, rule)
    return kept


def _snapshot(value: Any, depth: int = 3) -> Any:
    """Copies small containers of settings, which a callback's call may change in place."""
    if not depth or sys.getsizeof(value) > _LARGEST_SETTING_BYTES:
        return value
    if type(value) is dict:
        return {key: _snapshot(part, depth - 1) for key, part in value.items()}
    is_plain = isinstance(value, dict | list | np.ndarray | SimpleNamespace)
    return copy.copy(value) if is_plain or dataclasses.is_dataclass(value) else value
