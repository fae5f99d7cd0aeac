"""Environments for the learning targets that no package has."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ringrl.core.spaces import Array

Step = tuple[Any, float, bool, bool, dict[str, Any]]


def without_velocities(id: str) -> gymnasium.Env[Any, Any]:
    kept = {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1]}[id]
    space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gymnasium.wrappers.TransformObservation(gymnasium.make(id), lambda x: x[kept], space)


def parking() -> gymnasium.Env[Any, Any]:
    """highway-env's parking task, patched to give the same observations without pandas, which
    takes most of its time. It also gains a `compute_terminated` that is true at the goal."""
    from highway_env.envs.common.observation import KinematicsGoalObservation

    def observe(self: Any) -> dict[str, Array]:
        both = self.observer_vehicle.to_dict(), self.observer_vehicle.goal.to_dict()
        now, aim = np.array([[each[name] for name in self.features] for each in both]) / self.scales
        return {"observation": now, "achieved_goal": now.copy(), "desired_goal": aim}

    KinematicsGoalObservation.observe = observe
    env: Any = gymnasium.make("parking-v0")
    car, near = env.unwrapped, -env.unwrapped.config["success_goal_reward"]
    car.compute_terminated = lambda *goals: car.compute_reward(*goals) > near
    return env  # type: ignore[no-any-return]


class BitFlipping(gymnasium.Env[Any, Any]):
    """Andrychowicz et al. 2017, section 3.1. Each step that misses the goal pays -1."""

    def __init__(self, bits: int = 15) -> None:
        keys = ("achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})
        self.action_space = spaces.Discrete(bits)
        self._bits = bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._goal = self.np_random.integers(2, size=(2, self._bits), dtype=np.int8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> Step:
        self._state[action] ^= 1
        self._steps += 1
        is_there, is_late = bool((self._state == self._goal).all()), self._steps >= self._bits
        return self._observe(), is_there - 1.0, is_there, is_late, {"is_success": is_there}

    def compute_terminated(self, achieved: Array, desired: Array, info: Any) -> Any:
        return (achieved == desired).all(-1)

    def compute_reward(self, achieved: Array, desired: Array, info: Any) -> Any:
        return self.compute_terminated(achieved, desired, info) - 1.0

    def _observe(self) -> dict[str, Array]:
        return {"achieved_goal": self._state.copy(), "desired_goal": self._goal.copy()}


class Dials(gymnasium.Env[Array, Any]):
    """Each of ten steps pays up to 1 for an action that copies the observed dials. There are ten
    three-way dials, or with `is_hybrid` one dial and one continuous value. Time is observed too."""

    def __init__(self, is_hybrid: bool = False) -> None:
        self.observation_space = spaces.Box(-1, 1, (3 if is_hybrid else 11,))
        hybrid = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))])
        self.action_space = hybrid if is_hybrid else spaces.MultiDiscrete([3] * 10)
        self._is_hybrid = is_hybrid

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._show(), {}

    def step(self, action: Any) -> Step:
        if self._is_hybrid:
            reward = (action[0] == self._shown[0] + 1) * (
                1 - abs(action[1][0] - self._shown[1]) / 2
            )
        else:
            reward = np.mean(action == self._shown[:-1] + 1)
        self._steps += 1
        return self._show(), float(reward), self._steps == 10, False, {}

    def _show(self) -> Array:
        self._shown = self.np_random.integers(-1, 2, self.observation_space.shape).astype("f4")
        if self._is_hybrid:
            self._shown[1] = self.np_random.uniform(-0.8, 0.8)
        self._shown[-1] = self._steps / 10
        return self._shown
