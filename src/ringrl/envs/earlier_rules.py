"""The reward rules that were in force before a callback's calls changed the environment.

Replay keeps the rewards that were paid, and does not say under which rule. Without the earlier
rules, a hit under yesterday's wide tolerance would look like a miss with a bonus, and hindsight
would add that bonus to every other goal.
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
    """The attributes that an environment and its wrappers had, which can be put back a while."""

    def __init__(self, layers: list[Any], answers: Array) -> None:
        self.answers = answers
        """Its rewards for some fixed pairs of goals."""
        self._attributes = [
            (layer, {name: _kept(value) for name, value in vars(layer).items()})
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
    """The first, and the newest of those that pay some pair of goals what no other does. Of any
    number of tolerances, that leaves the widest and the narrowest."""
    kept = rules[:1]
    for rule in reversed(rules[1:]):
        known = np.array([present_answers, *(other.answers for other in kept)])
        if len(kept) < _MOST_RULES and (known != rule.answers).all(0).any():
            kept.insert(1, rule)
    return kept


def _kept(value: Any, depth: int = 3) -> Any:
    """A call may change small containers of settings in place, so those are copied."""
    if not depth or sys.getsizeof(value) > _LARGEST_SETTING_BYTES:
        return value
    if type(value) is dict:
        return {key: _kept(part, depth - 1) for key, part in value.items()}
    is_plain = isinstance(value, dict | list | np.ndarray | SimpleNamespace)
    return copy.copy(value) if is_plain or dataclasses.is_dataclass(value) else value
