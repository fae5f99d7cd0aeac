"""Measures the size of `ringrl.sb3.ReplayBuffer`, and compares its speed with SB3's buffer."""

import copy
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ringrl.bench.cases import PONG
from ringrl.bench.results import Bench, Cell

FULL_CAPACITY = 1_000_000
_TIMED_CAPACITY = 10_000  # SB3's own buffer takes 0.6 GB at this capacity
_RECORDED_STEPS = 2000
_TIME_FRACTION = 0.5
_TITLE = "Stable-Baselines3's buffer: thousand calls a CPU second, and bytes a transition"

Step = tuple[Any, ...]
"""The arguments of one `add`."""


def measure(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("stable_baselines3", "cv2"))):
        return
    from stable_baselines3.common import buffers

    from ringrl import sb3

    bench.say("Measuring the buffer for Stable-Baselines3")
    # The steps between updates, and the batch size, are the defaults of SB3's DQN and SAC.
    for env_id, adds, batch_size in [(PONG, 4, 32), ("Pendulum-v1", 1, 256)]:
        spaces, steps = record(env_id)
        rates: dict[Cell, Callable[[float], float]] = {}
        work = {"add": (1, 0), "sample": (0, batch_size), "update": (adds, batch_size)}
        rows = {f"{env_id}: ringrl": sb3.ReplayBuffer, f"{env_id}: SB3": buffers.ReplayBuffer}
        for row, kind in rows.items():
            buffer, endless = filled(kind, spaces, steps, _TIMED_CAPACITY), itertools.cycle(steps)
            for column, amounts in work.items():
                call = partial(_use, buffer, endless, *amounts)
                rates[Cell(_TITLE, row, column)] = partial(_calls_per_cpu_s, call)
        bench.take_short_turns(rates, 1 / 1000, _TIME_FRACTION)
        ours, theirs = (Cell(_TITLE, row, "update") for row in rows)
        name = f"SB3 buffer, {env_id}: one update's adds and sample"
        bench.compare(name, ours, theirs, 1 if env_id == PONG else None, "SB3's own")
        if env_id == PONG:
            # A tenth of the capacity gives nearly the same figure. A slow test fills all of it.
            size = filled(sb3.ReplayBuffer, spaces, steps, count := FULL_CAPACITY // 10).nbytes
            bench.values[Cell(_TITLE, f"{env_id}: ringrl", "bytes")] = [size / count]


def record(env_id: str) -> tuple[tuple[Any, Any], list[Step]]:
    """Returns the spaces, and random steps in the form that SB3 passes to its buffer."""
    from stable_baselines3.common import env_util, vec_env

    if env_id == PONG:
        atari = env_util.make_atari_env(f"ale_py:{env_id}", seed=0)
        env = vec_env.VecTransposeImage(vec_env.VecFrameStack(atari, 4))
    else:
        env = env_util.make_vec_env(env_id, seed=0)
    env.action_space.seed(0)
    steps, observations = [], env.reset()
    for _ in range(_RECORDED_STEPS):
        actions = np.array([env.action_space.sample()])
        following, rewards, dones, infos = env.step(actions)
        after = copy.deepcopy(following)
        after[0] = infos[0].get("terminal_observation", after[0])
        steps.append((observations, after, actions, rewards, dones, infos))
        observations = following
    env.close()
    return (env.observation_space, env.action_space), steps


def filled(kind: Any, spaces: tuple[Any, Any], steps: list[Step], capacity: int) -> Any:
    buffer = kind(capacity, *spaces, device="cpu")
    for step in itertools.islice(itertools.cycle(steps), capacity):
        buffer.add(*step)
    return buffer


def _use(buffer: Any, steps: Iterator[Step], adds: int, batch_size: int) -> None:
    for _ in range(adds):
        buffer.add(*next(steps))
    if batch_size:
        buffer.sample(batch_size)


def _calls_per_cpu_s(call: Callable[[], object], duration_s: float) -> float:
    calls, began_s = 0, time.process_time()
    while (elapsed_s := time.process_time() - began_s) < duration_s or not calls:
        call()
        calls += 1
    return calls / elapsed_s
