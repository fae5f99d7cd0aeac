"""A slow environment: it replays a CSV file at 8 steps a second, as a live feed would.

It spends its time waiting, so there can be many more actors than cores:

    ringrl train --env examples/csv_sensor.py:Greenhouse --actors 16 --time 10m
"""

import time
from pathlib import Path

import gymnasium
import numpy as np

import ringrl


class Greenhouse(gymnasium.Env):
    """Open the vent when it is over 24 degrees. The readings are made up."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, path=None, steps_per_s=8):
        path = path or Path(__file__).with_name("greenhouse.csv")
        self.readings = np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")
        self.step_s = 1 / steps_per_s
        self.row = 7 * ringrl.env_index()  # Each copy starts at a different row.

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        time.sleep(self.step_s)
        is_right = action == (self.reading()["celsius"] > 24)
        self.row, self.steps = self.row + 1, self.steps + 1
        return self.observe(), float(is_right), False, self.steps == 24, {}

    def reading(self):
        return self.readings[self.row % len(self.readings)]

    def observe(self):
        return [(self.reading()["celsius"] - 22) / 5, self.reading()["humidity"] / 100]
