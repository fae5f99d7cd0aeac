"""Simulated robots that write down all that is done to them."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

from ringrl import Algorithm, RunDefaults, Update

from counting import UpdateCount


class Robot(gymnasium.Env):
    """Its observation is its count of steps, and the action that last ran. A person overrides each
    `helps_every`-th step. It fails once a file named `break` exists, and dawdles in reset while
    one named `dawdle` does."""

    LIMIT = 4

    def __init__(self, period_s=0.005, helps_every=0, length=25):
        self.observation_space = Box(-1e6, 1e6, (2,))
        self.action_space = Box(-self.LIMIT, self.LIMIT, (1,))
        self._period_s, self._helps_every, self._length, self._steps = (
            period_s,
            helps_every,
            length,
            0,
        )
        self._diary = Path("diary").open("a", buffering=1)  # noqa: SIM115
        self._note("make")

    def reset(self, *, seed=None, options=None):
        self._note("reset")
        while Path("dawdle").exists():
            time.sleep(0.02)
        return np.float32([self._steps, 0]), {}

    def step(self, action):
        if Path("break").exists():
            raise OSError("the gripper fell off")
        self._note("step", action.item())
        time.sleep(self._period_s)
        self._steps, info = self._steps + 1, {}
        if self._helps_every and self._steps % self._helps_every == 0:
            action = info["intervene_action"] = np.float32([3])
        is_over = self._steps % self._length == 0
        return np.float32([self._steps, action.item()]), 0.0, False, is_over, info

    def close(self):
        self._note("close")

    def _note(self, what, value=None):
        print(json.dumps([what, os.getpid(), value]), file=self._diary)


class Twin(Robot):
    """A simulator with the robot's spaces."""

    def __init__(self):
        self.observation_space, self.action_space = Box(-1e6, 1e6, (2,)), Box(-4, 4, (1,))
        self._period_s, self._helps_every, self._length, self._steps = 0, 0, 5, 0

    def _note(self, what, value=None):
        pass


def diary(folder):
    path = folder / "diary"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def events(folder):
    return [what for what, _, _ in diary(folder)]


@dataclass(frozen=True)
class Steady(Algorithm):
    """Its policy always gives a quarter of the largest action, so any other action shows."""

    update_s: float = 0.0

    def run_defaults(self, env):
        return RunDefaults(batch_size=32, samples_per_insert=4, learning_starts=20)

    def make_policy(self, env, seed):
        return SteadyPolicy()

    def make_trainer(self, env, device, dtype):
        return NotingTrainer(self.update_s)


class SteadyPolicy:
    def __init__(self):
        self.network = UpdateCount()

    def act(self, inputs):
        return np.full((len(inputs.observations), 1), 0.25, np.float32)


class NotingTrainer(torch.nn.Module):
    """Checks that each stored action is the one that ran, and logs the share of the person's."""

    def __init__(self, update_s):
        super().__init__()
        self.acting_network, self._update_s, self._shares = UpdateCount(), update_s, []

    def update(self, batch):
        time.sleep(self._update_s)
        step = batch.transitions(1.0)
        assert (Robot.LIMIT * step.actions[:, 0] == step.next_observations[:, 1]).all()
        self._shares.append((step.actions == 0.75).float().mean())
        return Update(None, {"persons_share": torch.stack(self._shares[-40:]).mean()})
