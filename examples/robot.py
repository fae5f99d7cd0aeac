"""A simulated arm with the three things that a real one needs: a clock, a person and a close.

ringrl train --real-time --env examples/robot.py:Arm --max-episode-steps 40 --time 10m
"""

import time

import gymnasium
import numpy as np

PERIOD_S, LARGEST_MOVE_M = 0.05, 0.02


class Arm(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Box(-LARGEST_MOVE_M, LARGEST_MOVE_M, (3,))

    def __init__(self):
        self._steps = 0  # Connect to the hardware here, but do not move it.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._position = self.np_random.uniform(-0.2, 0.2, 3)  # Move to a starting pose.
        self._due_s = time.monotonic()
        return self._position.astype(np.float32), {}

    def step(self, action):
        info = {}
        if (own := self._read_joystick()) is not None:
            action = info["intervene_action"] = own
        self._position = (self._position + action).clip(-0.3, 0.3)  # Send the command.

        # Sleeping until a deadline hides the time between two steps from the period.
        self._due_s = max(self._due_s + PERIOD_S, time.monotonic())
        time.sleep(max(self._due_s - time.monotonic(), 0))

        is_there = bool(np.linalg.norm(self._position) < 0.03)  # Read the sensors.
        return self._position.astype(np.float32), float(is_there), is_there, False, info

    def close(self):
        print("The arm has stopped.")

    def _read_joystick(self):
        """Stands in for a person who helps less and less."""
        self._steps += 1
        if self.np_random.random() < 0.5 - self._steps / 6000:
            return (-self._position).clip(-LARGEST_MOVE_M, LARGEST_MOVE_M)
        return None
