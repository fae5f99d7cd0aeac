"""Nim, whose best moves are known. No default was tuned on it."""

from functools import reduce
from operator import xor
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

HEAPS = (3, 4, 5)
MOVES = [(heap, count) for heap, size in enumerate(HEAPS) for count in range(1, size + 1)]


def observation_of(heaps: Any) -> dict[str, Any]:
    mask = np.array([count <= heaps[heap] for heap, count in MOVES], np.int8)
    return {"observation": np.array(heaps), "action_mask": mask}


class Nim(AECEnv):  # type: ignore[misc]
    """A move takes any number of stones from one heap, and the last stone wins."""

    def __init__(self) -> None:
        self.metadata, self.possible_agents = {"name": "nim"}, ["first", "second"]
        heaps, mask = spaces.MultiDiscrete(np.add(HEAPS, 1)), spaces.MultiBinary(len(MOVES))
        self._observations = spaces.Dict(observation=heaps, action_mask=mask)
        self._actions: spaces.Space[Any] = spaces.Discrete(len(MOVES))

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self._observations

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._actions

    def observe(self, agent: str) -> dict[str, Any]:
        return observation_of(self._heaps)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.agents, self.agent_selection = self.possible_agents[:], "first"
        self._heaps = list(HEAPS)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos: dict[str, Any] = {name: {} for name in self.agents}

    def step(self, action: int) -> None:
        if self.terminations[mover := self.agent_selection]:
            self._was_dead_step(action)
            return
        heap, count = MOVES[action]
        self._heaps[heap] -= count
        self.agent_selection = other = "second" if mover == "first" else "first"
        if not any(self._heaps):
            self.rewards = {mover: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def count_mistakes(policy: Any) -> int:
    """Tries every line of play against the policy, from both seats, and counts the positions in
    which it throws a win away. The player to move loses if the exclusive or of the heaps is 0."""

    def replies(heaps: tuple[int, ...]) -> set[tuple[int, ...]]:
        return {after(heaps, move) for move in observation_of(heaps)["action_mask"].nonzero()[0]}

    mistakes, unseen, seen = 0, {HEAPS, *replies(HEAPS)}, set[tuple[int, ...]]()
    while unseen:
        seen.add(heaps := unseen.pop())
        if any(heaps):
            left = after(heaps, policy(observation_of(heaps)))
            mistakes += bool(reduce(xor, heaps) and reduce(xor, left))
            unseen |= replies(left) - seen
    return mistakes


def after(heaps: tuple[int, ...], move: int) -> tuple[int, ...]:
    heap, count = MOVES[move]
    return tuple(size - count * (n == heap) for n, size in enumerate(heaps))
