"""A simulated robot that keeps a clock, and measures from the inside how long it is kept
waiting."""

import os
import resource
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

COLUMNS = ("time_s", "added_s", "cpu_s", "queued_s", "sleeps", "faults", "late_s")
"""What is recorded of the gap before each call of `step` or `reset`.

`added_s` is its length, and `cpu_s` the part in which the actor computed. For `queued_s` the actor
was ready, but the kernel ran something else. `sleeps` counts the times that it blocked, and
`faults` its page faults. `late_s` is how late the robot's own sleep had ended before, which shows
the machine's noise without ringrl.
"""
_JOINTS, _SIDE, _EPISODE_S, _FRAMES = 7, 128, 5, 37


class PacedArm(gymnasium.Env[Any, Any]):
    """Seven joints must reach a pose. Cameras show noise, which no codec can compress. A person
    takes over for a fifth of each episode."""

    def __init__(self, hertz: int, cameras: int, most_steps: int, out: str) -> None:
        picture = spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)
        self._cameras = [f"camera_{i}" for i in range(cameras)]
        parts: dict[str, Any] = {"joints": spaces.Box(-9, 9, (3 * _JOINTS,))} | dict.fromkeys(
            self._cameras, picture
        )
        self.observation_space = spaces.Dict(parts) if cameras else parts["joints"]
        self.action_space = spaces.Box(-1, 1, (_JOINTS,))
        self._frames = self.np_random.integers(256, size=(_FRAMES, *picture.shape), dtype=np.uint8)
        self._hertz, self._out = hertz, out
        self._gaps, self._calls = np.ones((2 * most_steps, len(COLUMNS))), 0
        self._schedule_fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self._left: tuple[float, ...] | None = None
        self._due_s = self._late_s = 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._enter()
        super().reset(seed=seed)
        self._angles, self._speeds, self._goal = self.np_random.uniform(-1, 1, (3, _JOINTS))
        self._steps, self._due_s = 0, time.monotonic()
        observation = self._observe()
        self._leave()
        return observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._enter()
        info = {}
        if self._steps // self._hertz == 2:
            action = info["intervene_action"] = (self._goal - self._angles).clip(-1, 1)
        self._due_s = max(self._due_s + 1 / self._hertz, time.monotonic())
        time.sleep(max(self._due_s - time.monotonic(), 0))
        self._late_s = time.monotonic() - self._due_s
        self._speeds, self._steps = action, self._steps + 1
        self._angles = (self._angles + action / self._hertz).clip(-2, 2)
        observation, reward = self._observe(), -float(np.abs(self._angles - self._goal).mean())
        self._leave()
        return observation, reward, False, self._steps == _EPISODE_S * self._hertz, info

    def close(self) -> None:
        np.save(self._out, self._gaps[: self._calls])

    def _observe(self) -> Any:
        joints = np.concatenate([self._angles, self._speeds, self._goal], dtype=np.float32)
        frames = {
            key: self._frames[(self._steps + i) % _FRAMES] for i, key in enumerate(self._cameras)
        }
        return {"joints": joints} | frames if frames else joints

    def _kernels_counts(self) -> tuple[float, int, int]:
        queued_ns = int(os.pread(self._schedule_fd, 100, 0).split()[1])
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        return queued_ns / 1e9, usage.ru_nvcsw, usage.ru_minflt + usage.ru_majflt

    def _leave(self) -> None:
        counts, cpu_s = self._kernels_counts(), time.thread_time()
        self._left = time.monotonic(), cpu_s, *counts

    def _enter(self) -> None:
        now = time.monotonic(), time.thread_time(), *self._kernels_counts()
        if self._left and self._calls < len(self._gaps):
            self._gaps[self._calls] = now[0], *np.subtract(now, self._left), self._late_s
            self._calls += 1
