"""Environments and networks that take a lot of memory."""

import subprocess
import sys
import time

import gymnasium
import numpy as np
import torch
from gymnasium.envs.classic_control import CartPoleEnv

_GROWING = "import time\nx = [time.sleep(0.02) or b'x' * 10**7 for _ in range({} // 10)]"


class Greedy(CartPoleEnv):
    def __init__(self, mb=0, in_child=False, reserved_mb=0):
        super().__init__()
        if in_child:
            subprocess.run([sys.executable, "-S", "-c", _GROWING.format(mb)], check=True)
        else:
            self.held = [b"x" * 10**7 for _ in range(mb // 10)]
        # This memory is reserved but never touched, like a simulator's arena.
        self.reserved = [
            time.sleep(0.3) or np.empty(100 << 20, np.uint8) for _ in range(reserved_mb // 100)
        ]


class LargeNoise(gymnasium.Env):
    """Fills a replay buffer quickly: 256 KiB a step that do not compress."""

    observation_space = gymnasium.spaces.Box(0, 1, (1 << 16,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.random(1 << 16, np.float32), 0.0, False, False, {}


def huge_encoder():
    return torch.nn.Sequential(torch.nn.Linear(4, 10**5), torch.nn.Linear(10**5, 10**5))
