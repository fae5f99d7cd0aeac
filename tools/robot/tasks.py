"""Simulated tasks for interventions and for the privileged critic."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ringrl.core.spaces import Array

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Peg(gymnasium.Env[Array, Array]):
    """A peg must go into a hole in a table. Only that pays, and it ends the episode."""

    SPEED, RADIUS, DEPTH, LONGEST_STEPS = 0.1, 0.1, 0.1, 50

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-2, 2, (5,))
        self.action_space = spaces.Box(-self.SPEED, self.SPEED, (3,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        super().reset(seed=seed)
        self._hole = self.np_random.uniform(-0.5, 0.5, 2)
        self._peg, self._steps = np.array([*self.np_random.uniform(-0.8, 0.8, 2), 0.5]), 0
        return self._observe(), {}

    def step(self, action: Array) -> Step:
        self._peg, self._steps = (self._peg + action).clip(-1, 1), self._steps + 1
        if np.linalg.norm(self._peg[:2] - self._hole) > self.RADIUS:
            self._peg[2] = max(self._peg[2], 0)
        is_in = bool(self._peg[2] < -self.DEPTH)
        return self._observe(), float(is_in), is_in, self._steps >= self.LONGEST_STEPS, {}

    def _observe(self) -> Array:
        return np.array([*self._peg, *(self._hole - self._peg[:2])], np.float32)


def insert_peg(observation: Array) -> Array:
    return np.array([*observation[3:], -1]).clip(-Peg.SPEED, Peg.SPEED)


def rock_car(observation: Array) -> Array:
    return np.array([1.0 if observation[1] > 0 else -1.0])


class Person(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Takes over for `hold_steps` at a time, with a shaky hand. The probability that they do so
    starts at three quarters, and falls to 0 over `patience_steps`."""

    def __init__(
        self, env: Any, skill: Callable[[Any], Array], patience_steps: int, hold_steps: int
    ) -> None:
        super().__init__(env)
        self._skill, self._patience_steps, self._hold_steps = skill, patience_steps, hold_steps
        self._steps, self._is_helping = 0, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._seen, info = self.env.reset(seed=seed)
        return self._seen, info

    def step(self, action: Array) -> Step:
        space, rng = self.action_space, self.np_random
        assert isinstance(space, spaces.Box)
        if self._steps % self._hold_steps == 0:
            self._is_helping = rng.random() < 0.75 * (1 - self._steps / self._patience_steps)
        self._steps += 1
        if self._is_helping:
            shake = rng.normal(0, 0.2 * space.high)
            action = (self._skill(self._seen) + shake).clip(space.low, space.high)
        self._seen, reward, terminated, truncated, info = self.env.step(action)
        info = info | {"intervene_action": action} if self._is_helping else info
        return self._seen, float(reward), terminated, truncated, info


def helped_peg() -> Person:
    return Person(Peg(), insert_peg, patience_steps=4_000, hold_steps=5)


def sparse_car() -> gymnasium.Env[Any, Any]:
    """Gymnasium's continuous mountain car, which here pays only 1 at the flag, within 200 steps."""
    car = gymnasium.make("MountainCarContinuous-v0", max_episode_steps=200)
    return gymnasium.wrappers.TransformReward(car, lambda reward: float(float(reward) > 0))


def helped_car() -> Person:
    return Person(sparse_car(), rock_car, patience_steps=4_000, hold_steps=20)


class Drift(gymnasium.Env[Any, Array]):
    """A drone must hover at the origin. Its sensor is noisy, and gives nothing of the wind, which
    is new in each episode and costs power. `state` has the true position and the wind. No action
    changes that cost, so evaluation leaves it out."""

    SPEED, NOISE, LONGEST_STEPS = 0.15, 0.2, 50

    def __init__(self, gives_state: bool = True, power_cost: float = 10) -> None:
        self._power_cost = power_cost
        parts: dict[str, Any] = {"sensor": spaces.Box(-9, 9, (2,))}
        parts |= {"state": spaces.Box(-9, 9, (4,))} if gives_state else {}
        self.observation_space, self._keys = spaces.Dict(parts), list(parts)
        self.action_space = spaces.Box(-self.SPEED, self.SPEED, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        (self._place, self._wind), self._steps = self.np_random.uniform(-1, 1, (2, 2)), 0
        return self._observe(), {}

    def step(self, action: Array) -> Step:
        self._place = (self._place + action + 0.05 * self._wind).clip(-2, 2)
        self._steps += 1
        error = float(np.linalg.norm(self._place))
        reward = -error - self._power_cost * float(self._wind @ self._wind)
        return self._observe(), reward, False, self._steps >= self.LONGEST_STEPS, {"error": error}

    def _observe(self) -> dict[str, Array]:
        sensor = self._place + self.np_random.normal(0, self.NOISE, 2)
        parts = {"sensor": sensor, "state": np.concatenate([self._place, self._wind])}
        return {key: parts[key].astype(np.float32) for key in self._keys}
