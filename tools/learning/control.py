"""Small tasks with continuous actions, whose optimum has a closed form."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ringrl.core.spaces import Array
from tools.learning.tasks import Step

Policy = Callable[[Array], Array]


class Bandit(gymnasium.Env[Array, Array]):
    """A one-step task that shows one of its `contexts`. `kind` selects the reward:

    - "peak": 1 at one action, and less in proportion to the distance from it.
    - "edge": more for a larger action, up to an edge past which it pays nothing.
    - "gamble": a gain that grows with the action, and a rare large loss that grows faster.
    """

    def __init__(self, kind: str = "peak", contexts: int = 1) -> None:
        self.observation_space = spaces.Box(-1, 1, (1,))
        self.action_space = spaces.Box(0, 4, (2 if kind == "peak" else 1,))
        self._kind, self._contexts = kind, np.linspace(0, 1, contexts, dtype=np.float32)[:, None]

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._context = self.np_random.choice(self._contexts)
        return self._context, {}

    def step(self, action: Array) -> Step:
        is_unlucky = self.np_random.random() < 0.02
        return self._context, self._reward(self._context, action, is_unlucky), True, False, {}

    def optimum(self) -> float:
        return 1.0

    def value(self, policy: Policy) -> float:
        pairs = [(context, policy(context)) for context in self._contexts]
        each = [
            0.98 * self._reward(*pair, False) + 0.02 * self._reward(*pair, True) for pair in pairs
        ]
        return float(np.mean(each))

    def _reward(self, context: Array, action: Array, is_unlucky: bool) -> float:
        best = 1 + 2 * float(context[0])
        if self._kind == "peak":
            return float(1 - np.abs(action - [best, 3.5]).sum() / 4)
        fraction = float(action[0]) / best
        if self._kind == "edge":
            return fraction if fraction <= 1 else 0.0
        return 2 * fraction - 50 * fraction**2 * is_unlucky


class Regulator(gymnasium.Env[Array, Array]):
    """A linear-quadratic regulator: a force brings a mass to rest at 0, from a random start.

    With `pays`, a step's reward is 1 less a tenth of its cost, and never negative. The best policy
    is the same, since its costs stay under 10. `value` and `optimum` are always in costs.
    A `push` drives the mass away from 0, in proportion to its distance."""

    STEPS, GAMMA = 50, 0.99
    MOVES, PUSHES = np.array([[1, 0.2], [0, 1]]), np.array([[0.02], [0.2]])
    STATE_COST, FORCE_COST = np.diag([1, 0.2]), np.array([[0.3]])
    _STARTS = np.stack(np.meshgrid(*[np.linspace(-0.8, 0.8, 5)] * 2), -1).reshape(-1, 2)

    def __init__(self, pays: bool = False, push: float = 0.0) -> None:
        self._pays, self._moves = pays, self.MOVES + np.array([[0, 0], [push, 0]])
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Box(-4, 4, (1,))

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._steps = self.np_random.uniform(-1, 1, 2), 0
        return self._state, {}

    def step(self, action: Array) -> Step:
        self._state, reward = self._advance(self._state, action)
        self._steps += 1
        reward = max(1 + reward / 10, 0) if self._pays else reward
        return self._state, reward, False, self._steps == self.STEPS, {}

    def optimum(self) -> float:
        """Solves the discounted Riccati equation. The optimal forces stay within the bounds."""
        a, b = self._moves * self.GAMMA**0.5, self.PUSHES * self.GAMMA**0.5
        cost = np.zeros((2, 2))
        for _ in range(self.STEPS):
            gain = np.linalg.solve(self.FORCE_COST + b.T @ cost @ b, b.T @ cost @ a)
            cost = self.STATE_COST + a.T @ cost @ (a - b @ gain)
        return -float(np.mean([start @ cost @ start for start in self._STARTS]))

    def value(self, policy: Policy) -> float:
        total = 0.0
        for state in self._STARTS:
            for step in range(self.STEPS):
                state, reward = self._advance(state, policy(state))
                total += self.GAMMA**step * reward
        return total / len(self._STARTS)

    def _advance(self, state: Array, force: Array) -> tuple[Array, float]:
        cost = state @ self.STATE_COST @ state + force @ self.FORCE_COST @ force
        return self._moves @ state + self.PUSHES @ force, -float(cost)
