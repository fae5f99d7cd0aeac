"""An environment that mostly waits, like one that talks to a network or a device."""

import time
from typing import Any

import gymnasium
import numpy as np

STEPS_PER_S = 8


class Waiting(gymnasium.Env[Any, Any]):
    observation_space = gymnasium.spaces.Box(0, 1, (4,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(1 / STEPS_PER_S)
        return np.zeros(4, np.float32), 0.0, False, False, {}
