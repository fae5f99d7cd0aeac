"""Gymnasium's Pendulum as a NumPy vector of any width."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ringrl.core.spaces import Array

_STEPS, _STEP_S, _MOST_SPEED = 200, 0.05, 8


class Pendulums(VectorEnv[Array, Array, Array]):
    def __init__(self, num_envs: int = 1024) -> None:
        single = gymnasium.make("Pendulum-v1")
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = single.observation_space
        self.single_action_space = single.action_space
        self.observation_space = batch_space(single.observation_space, num_envs)
        self.action_space = batch_space(single.action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self.angles = self.np_random.uniform(-np.pi, np.pi, self.num_envs)
        self.speeds, self._steps = self.np_random.uniform(-1, 1, self.num_envs), 0
        return self._observe(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        never = np.zeros(self.num_envs, bool)
        if self._steps == _STEPS:
            return self.reset()[0], np.zeros(self.num_envs), never, never, {}
        torques, from_top = actions[:, 0], (self.angles + np.pi) % (2 * np.pi) - np.pi
        costs = from_top**2 + 0.1 * self.speeds**2 + 0.001 * torques**2
        self.speeds += (15 * np.sin(self.angles) + 3 * torques) * _STEP_S
        self.speeds = self.speeds.clip(-_MOST_SPEED, _MOST_SPEED)
        self.angles += self.speeds * _STEP_S
        self._steps += 1
        return self._observe(), -costs, never, never | (self._steps == _STEPS), {}

    def _observe(self) -> Array:
        return np.stack(
            [np.cos(self.angles), np.sin(self.angles), self.speeds], 1, dtype=np.float32
        )
