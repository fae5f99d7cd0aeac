"""The environment of trading.py, and made-up prices for it."""

import gymnasium as gym
import numpy as np
import pandas as pd

HISTORY_DAYS, EPISODE_DAYS, FEE = 8, 50, 0.02


class Market(gym.Env):
    """Each day, hold -1, 0 or 1 share. An episode is a random stretch of the `close` column."""

    action_space = gym.spaces.Discrete(3, start=-1)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (HISTORY_DAYS + 1,), np.float64)

    def __init__(self, prices):
        self.changes = prices["close"].diff().dropna().to_numpy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = self.np_random.integers(HISTORY_DAYS, len(self.changes) - EPISODE_DAYS)
        self.last_day, self.position, self.trades = self.day + EPISODE_DAYS, 0, 0
        return self.observe(), {}

    def step(self, position):
        traded = abs(position - self.position)
        profit = position * self.changes[self.day] - FEE * traded
        self.day, self.position, self.trades = self.day + 1, position, self.trades + traded
        return self.observe(), profit, False, self.day == self.last_day, {"trades": self.trades}

    def observe(self):
        return np.append(self.changes[self.day - HISTORY_DAYS : self.day], self.position)


def write_sample_prices(folder, years=range(2021, 2025)):
    folder.mkdir()
    for year in years:  # Unlike real prices, these have trends that last several days.
        changes = pd.Series(np.random.default_rng(year).normal(size=365)).ewm(alpha=0.3).mean()
        pd.DataFrame({"close": 100 + changes.cumsum()}).to_csv(folder / f"{year}.csv", index=False)
