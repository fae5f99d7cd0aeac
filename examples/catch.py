"""Catch a falling ball, from pixels. Random play averages about -0.6, and perfect play 1.

ringrl train --config examples/muzero_catch.toml
"""

import gymnasium
import numpy as np

CELLS, CELL_PIXELS = 5, 8


class Catch(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (CELLS * CELL_PIXELS,) * 2, np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball_column, self.paddle = self.np_random.integers(CELLS, size=2)
        self.ball_row = 0
        return self.picture(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + action, 0), CELLS - 1)
        self.ball_row += 1
        has_landed = self.ball_row == CELLS - 1
        reward = (1.0 if self.paddle == self.ball_column else -1.0) if has_landed else 0.0
        return self.picture(), reward, has_landed, False, {}

    def picture(self):
        cells = np.zeros((CELLS, CELLS), np.uint8)
        cells[-1, self.paddle] = 128
        cells[self.ball_row, self.ball_column] = 255
        return cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)
