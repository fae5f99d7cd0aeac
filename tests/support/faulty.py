"""Environments and an agent that go wrong on purpose."""

import ctypes
import os
import signal
import subprocess
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import torch

from ringrl.core.errors import RingrlWarning
from ringrl.core.system.process_tree import stat_fields

from counting import Checker, CheckingTrainer, Counting


class Faulty(Counting):
    """Fails at step `at`: in every process, or with `once` only in the first actor."""

    def __init__(self, fault, at=50, once=False, step_s=0.0):
        super().__init__(step_s)
        self.fault, self.at, self.once, self.steps = fault, at, once, 0
        if fault == "constructor":
            raise ValueError("no licence server")

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = super().step(action)
        is_probe = os.environ.get("RINGRL_WORKER") == "probe"
        if self.steps != self.at or (self.once and (is_probe or Path("fired").exists())):
            return observation, reward, *rest
        Path("fired").touch()
        if self.fault == "raise":
            raise ValueError("the simulator lost its socket")
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "hang":
            ctypes.PyDLL(None).sleep(1000)  # holds the interpreter's lock
        if self.fault == "exit":
            os._exit(0)
        return observation, np.nan, *rest

    def close(self):
        if self.once and self.steps == self.at:
            time.sleep(1000)  # as if waiting for a dead simulator


class Unseeded(Counting):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None if seed is None else np.random.randint(1 << 30))


class BrokenInActors(Counting):
    def step(self, action):
        if os.environ["RINGRL_WORKER"] != "probe":
            raise ValueError("the simulator lost its socket")
        return super().step(action)


class InterruptedCartPole(gymnasium.Wrapper):
    """Interrupts its own process, once, so that a serial run stops at a known step."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 1500 and not Path("fired").exists():
            Path("fired").touch()
            signal.raise_signal(signal.SIGINT)
        return super().step(action)


class Leak:
    def __init__(self, mb_per_s):
        self.mb_per_s, self.began_s, self.kept = mb_per_s, None, []

    def __call__(self):
        self.began_s = self.began_s or time.monotonic()
        while len(self.kept) < (time.monotonic() - self.began_s) * self.mb_per_s:
            self.kept.append(np.ones(10**6, np.uint8))


LEAKING_PROGRAM = "import time\nkept = []\nwhile 1: kept.append(b'x' * 10**6); time.sleep(1 / {})"


class Leaky(Counting):
    def __init__(self, mb_per_s, where="actor", python=None):
        super().__init__(step_s=0.001)
        is_here = os.environ["RINGRL_WORKER"].startswith(where)
        self.leak = Leak(mb_per_s if is_here and not python else 0)
        if is_here and python:
            subprocess.Popen([python, "-c", LEAKING_PROGRAM.format(mb_per_s)])

    def step(self, action):
        self.leak()
        return super().step(action)


class WithSimulators(Counting):
    """Starts two simulator processes: a child and a daemon."""

    def __init__(self):
        super().__init__(step_s=0.002)
        subprocess.Popen(["sleep", "1000"])
        subprocess.run("setsid sleep 1000 &", shell=True, check=True)


class SlowToMake(Counting):
    def __init__(self):
        Path("making").touch()
        time.sleep(1000)


class StopsItsRun(Counting):
    """Sends the supervisor SIGTERM as soon as an actor is there, which is before the learner is."""

    def __init__(self):
        super().__init__()
        if os.environ["RINGRL_WORKER"] != "probe":
            os.kill(int(stat_fields(os.getppid())[1]), signal.SIGTERM)


class Warns(Counting):
    def __init__(self):
        super().__init__()
        warnings.warn("Said by every process.", RingrlWarning, stacklevel=1)

    def step(self, action):
        if os.environ.get("RINGRL_WORKER") != "probe":
            warnings.warn("Said by every actor.", RingrlWarning, stacklevel=1)
        return super().step(action)


class Chatty(Counting):
    def step(self, action):
        print("\x1b[2J" + "step " * 400)
        return super().step(action)


class Noise(gymnasium.Env):
    """Frames that stand still for `still_steps`, and are noise from then on."""

    observation_space = gymnasium.spaces.Box(0, 255, (64, 64), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, still_steps=0):
        self.still_steps = still_steps

    def reset(self, *, seed=None, options=None):
        return np.zeros((64, 64), np.uint8), {}

    def step(self, action):
        self.still_steps -= 1
        frame = np.random.randint(1 if self.still_steps > 0 else 256, size=(64, 64), dtype=np.uint8)
        return frame, 0.0, False, False, {}


@dataclass(frozen=True)
class FaultyAgent(Checker):
    leak_mb_per_s: float = 0.0
    poisoned: str = ""
    poisoned_from: int = 200

    def make_trainer(self, env, device, dtype):
        return FaultyTrainer(self)


class FaultyTrainer(CheckingTrainer):
    def __init__(self, agent):
        super().__init__(agent)
        self.leak = Leak(agent.leak_mb_per_s)
        self.register_buffer("moment", torch.tensor([-torch.inf, 0]))  # as in a mask

    def update(self, batch):
        self.leak()
        priorities, metrics = super().update(batch)
        if self.acting_network.updates >= self.checker.poisoned_from:
            match self.checker.poisoned:
                case "loss":
                    metrics["loss"] = torch.tensor(torch.nan)
                case "priorities":
                    priorities = priorities * torch.inf
                case "moment":
                    self.moment[1] = torch.nan
        return priorities, metrics
