"""An environment of four steps that keeps its episode's actions."""

import gymnasium
import numpy as np


class Tallied(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 4, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.append(action)
        assert len(set(self.actions[:3])) == 1, "the first action was not held for three steps"
        self.last_actions, steps = self.actions, len(self.actions)
        return np.float32([steps]), 1.0, steps == 4, False, {}
