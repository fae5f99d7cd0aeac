"""An environment whose simulator is a separate program, with one log file per copy.

    ringrl train --env examples/child_simulator.py:Docking --steps 10k

ringrl counts the child's memory as part of its actor's, and ends the child when the actor ends.
"""

import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np

import ringrl

SIMULATOR = """
import random, sys
for line in sys.stdin:
    command, value = line.split()
    if command == "reset":
        print("reset with the seed", value, file=sys.stderr, flush=True)
        position = random.Random(value).uniform(-1, 1)
    else:
        position += 0.1 * int(value)
    print(position, flush=True)
"""


class Docking(gymnasium.Env):
    """Push left, stay or push right, to keep near 0."""

    observation_space = gymnasium.spaces.Box(-4, 4, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def __init__(self):
        # A simulator that needs a port could use `5000 + ringrl.env_index()`.
        with Path(f"simulator-{ringrl.env_index()}.log").open("w") as log:
            self.simulator = subprocess.Popen(
                [sys.executable, "-c", SIMULATOR],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.ask("reset", self.np_random.integers(1 << 30)), {}

    def step(self, action):
        position = self.ask("push", action)
        self.steps += 1
        return position, -abs(position), False, self.steps == 25, {}

    def close(self):
        self.simulator.communicate()

    def ask(self, command, value):
        print(command, value, file=self.simulator.stdin, flush=True)
        return float(self.simulator.stdout.readline())
