"""Small tasks with finitely many states, whose values dynamic programming gives exactly."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ringrl.core.spaces import Array

Outcome = tuple[float, int, float, bool]
"""An outcome is its probability, the next state, the reward, and whether the episode ends."""


class Tabular(gymnasium.Env[Any, Any]):
    """An MDP that exposes its model as Gymnasium's toy text environments do."""

    def __init__(self, outcomes: Sequence[Sequence[Sequence[Outcome]]], starts: Array) -> None:
        self.P, self.initial_state_distrib = outcomes, starts
        self.observation_space = spaces.Discrete(len(outcomes))
        self.action_space = spaces.Discrete(len(outcomes[0]))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._draw(self.initial_state_distrib)
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        outcomes = self.P[self._state][action]
        _, self._state, reward, terminated = outcomes[self._draw([o[0] for o in outcomes])]
        return self._state, reward, terminated, False, {}

    def _draw(self, probabilities: Any) -> int:
        return int(np.searchsorted(np.cumsum(probabilities)[:-1], self.np_random.random(), "right"))


def random_task(number: int = 0, states: int = 10, actions: int = 3) -> Tabular:
    """Each action leads to one of three states, and pays an ordinary reward. Some also pay a large
    gain or loss one time in 30, which decides whether they are worth taking."""
    rng = np.random.default_rng(number)

    def outcomes() -> list[Outcome]:
        reward, rare = rng.uniform(0, 1), rng.choice([-30, 0, 30])
        following = zip(rng.dirichlet([2] * 3), rng.choice(states, 3, replace=False), strict=True)
        return [
            (probability * of_prize * of_end, int(state), float(reward + prize), terminated)
            for probability, state in following
            for of_prize, prize in ((29 / 30, 0), (1 / 30, rare))
            for of_end, terminated in ((0.9, False), (0.1, True))
        ]

    table = [[outcomes() for _ in range(actions)] for _ in range(states)]
    return Tabular(table, np.full(states, 1 / states))


def ledge() -> Tabular:
    """Five right steps in a row pay 1. Any other action ends the episode: at the start with 0.6,
    and later with -20. Returns that count exploring actions make the ledge look deadly."""

    def outcomes(state: int, action: int) -> list[Outcome]:
        if action:
            return [(1, state, -20.0 if state else 0.6, True)]
        return [(1, min(state + 1, 4), float(state == 4), state == 4)]

    return Tabular([[outcomes(s, a) for a in range(3)] for s in range(5)], np.eye(5)[0])


def bets() -> Tabular:
    """A one-step choice between a sure 2 and a bet. In state 0 the bet usually wins but is bad on
    average. In state 1 it usually loses but is good. A median or a few quantiles get both wrong."""

    def choices(state: int, usual: float, rare: float) -> list[list[Outcome]]:
        return [[(1, state, 2.0, True)], [(0.99, state, usual, True), (0.01, state, rare, True)]]

    return Tabular([choices(0, 3, -400), choices(1, 1, 200)], np.full(2, 0.5))


def jackpot(prize: float = 1e6) -> Tabular:
    """A one-step task whose right action pays 1. In one rare state it pays `prize`, and the other
    actions pay half of that. No single reward scale suits both cases."""

    def outcomes(state: int, action: int) -> list[Outcome]:
        is_right = action == state % 3
        return [(1, state, prize * (1 + is_right) / 2 if state == 9 else float(is_right), True)]

    starts = np.array([0.111] * 9 + [0.001])
    return Tabular([[outcomes(s, a) for a in range(3)] for s in range(10)], starts)


class Model:
    """A tabular environment's model, with its values under a discount factor."""

    def __init__(self, env: gymnasium.Env[Any, Any], gamma: float) -> None:
        task: Any = env.unwrapped
        self.starts: Array = task.initial_state_distrib
        states, actions = task.observation_space.n, task.action_space.n
        self._rewards, self._moves = (
            np.zeros((states, actions)),
            np.zeros((states, actions, states)),
        )
        for state, action in np.ndindex(states, actions):
            for probability, following, reward, terminated in task.P[state][action]:
                self._rewards[state, action] += probability * reward
                self._moves[state, action, following] += gamma * probability * (not terminated)

    def action_values(self, policy: Sequence[int] | Array) -> Array:
        """Returns the Q-values, [states, actions], of the policy that takes `policy[state]`."""
        states = np.arange(len(self.starts))
        system = np.eye(len(states)) - self._moves[states, policy]
        values = np.linalg.solve(system, self._rewards[states, policy])
        return self._rewards + self._moves @ values  # type: ignore[no-any-return]

    def value(self, policy: Sequence[int] | Array) -> float:
        """The policy's expected discounted return from an episode's start."""
        return float(self.starts @ self.action_values(policy)[np.arange(len(policy)), policy])

    def best_policy(self) -> Array:
        """Finds an optimal policy by policy iteration."""
        policy, states = np.zeros(len(self.starts), int), np.arange(len(self.starts))
        while True:
            q = self.action_values(policy)
            is_better = q.max(1) > q[states, policy] + 1e-9
            if not is_better.any():
                return policy
            policy = np.where(is_better, q.argmax(1), policy)
