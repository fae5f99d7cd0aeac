"""Environments and an agent for callbacks to change. A run's processes import only this."""

from dataclasses import dataclass
from typing import ClassVar

import gymnasium
import numpy as np

import ringrl

from counting import Checker, CheckingTrainer, Counting, RandomPolicy

UNLUCKY = 13_000_000


class Telling(Counting):
    """Its info identifies the episode, and shows what a callback has changed."""

    level = tuned = 0

    def add_levels(self, levels, *, times=1):
        self.level += levels * times

    def step(self, action):
        *results, _ = super().step(action)
        info = {"identity": self.identity, "episode": self.episode, "level": self.level}
        return *results, info | {"tuned": TunedPolicy.dial, "return": -1}


class TunedPolicy(RandomPolicy):
    dial = 0

    def tune(self, dial):
        TunedPolicy.dial = dial


class TunedTrainer(CheckingTrainer):
    def __init__(self, checker):
        super().__init__(checker)
        self.dial = checker.dial

    def tune(self, dial):
        if dial == UNLUCKY:
            raise ringrl.RefusedError("Unlucky.")
        self.dial = dial

    def update(self, batch):
        priorities, _ = super().update(batch)
        return ringrl.Update(priorities, {"dial": self.dial})


@dataclass(frozen=True)
class Tunable(Checker):
    tunable: ClassVar = ("dial",)
    dial: int = 0
    cuts: bool = True

    def make_policy(self, env, seed):
        TunedPolicy.dial = self.dial
        return TunedPolicy(seed)

    def make_trainer(self, env, device, dtype):
        return TunedTrainer(self)


class OneStep(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    info: ClassVar = {f"{index:02}" + "é" * 62: index for index in range(16)}

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, True, False, self.info
