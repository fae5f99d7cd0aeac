"""Measures the size of `ringrl.sb3.ReplayBuffer`, and compares its speed with SB3's buffer."""

import copy
import importlib.util
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ringrl.bench.cases import CARTPOLE, PONG
from ringrl.bench.results import Bench, Cell

FULL_CAPACITY = 1_000_000
_TIMED_CAPACITY = 10_000  # SB3's own buffer takes 0.6 GB at this capacity
_RECORDED_STEPS = 2000
_HUMANOID = "Humanoid-v5"
_CASES = [(PONG, 1, 32), ("Pendulum-v1", 1, 256), (CARTPOLE, 16, 32), (_HUMANOID, 1, 256)]
"""Each case is an environment, its number of copies, and a batch size that is usual for it."""
_TITLE = "Stable-Baselines3's buffer: µs of CPU a call, and bytes a transition"

Step = tuple[Any, ...]
"""The arguments of one `add`."""


def measure(bench: Bench) -> None:
    if not all(map(importlib.util.find_spec, ("stable_baselines3", "cv2"))):
        return
    from stable_baselines3.common import buffers

    from ringrl import sb3

    bench.say("Measuring the buffer for Stable-Baselines3")
    for env_id, width, batch_size in _CASES:
        if env_id == _HUMANOID and not importlib.util.find_spec("mujoco"):
            continue
        spaces, steps = record(env_id, width)
        name = env_id if width == 1 else f"{env_id} x {width}"
        kinds = {"ringrl": sb3.ReplayBuffer, "SB3": buffers.ReplayBuffer}
        full = {
            column: filled(kind, spaces, steps, _TIMED_CAPACITY) for column, kind in kinds.items()
        }
        for row, call in {"add": _add, f"sample({batch_size})": _sample}.items():
            ours, theirs = cells = [Cell(_TITLE, f"{name}: {row}", column) for column in kinds]
            work = itertools.cycle(steps if call is _add else [batch_size])
            bench.time_calls({cell: partial(call, full[cell.unit], work) for cell in cells})
            least = None if env_id == PONG else 1
            bench.compare(f"SB3's buffer's time over ours, {ours.name}", theirs, ours, least)
        if env_id == PONG:
            # A tenth of the capacity gives nearly the same figure. A slow test fills all of it.
            size = filled(sb3.ReplayBuffer, spaces, steps, count := FULL_CAPACITY // 10).nbytes
            bench.values[Cell(_TITLE, f"{name}: bytes", "ringrl")] = [size / count]


def record(env_id: str, width: int = 1) -> tuple[tuple[Any, Any], list[Step]]:
    """Returns the spaces, and random steps in the form that SB3 passes to its buffer."""
    from stable_baselines3.common import env_util, vec_env

    if env_id == PONG:
        atari = env_util.make_atari_env(f"ale_py:{env_id}", seed=0)
        env = vec_env.VecTransposeImage(vec_env.VecFrameStack(atari, 4))
    else:
        env = env_util.make_vec_env(env_id, width, seed=0)
    env.action_space.seed(0)
    steps, observations = [], env.reset()
    for _ in range(_RECORDED_STEPS // width):
        actions = np.array([env.action_space.sample() for _ in range(width)])
        following, rewards, dones, infos = env.step(actions)
        after = copy.deepcopy(following)
        for i in np.flatnonzero(dones):
            after[i] = infos[i]["terminal_observation"]
        steps.append((observations, after, actions, rewards, dones, infos))
        observations = following
    env.close()
    return (env.observation_space, env.action_space), steps


def filled(kind: Any, spaces: tuple[Any, Any], steps: list[Step], capacity: int) -> Any:
    buffer = kind(capacity, *spaces, device="cpu", n_envs=len(steps[0][0]))
    for step in itertools.islice(itertools.cycle(steps), buffer.buffer_size):
        buffer.add(*step)
    return buffer


def _add(buffer: Any, steps: Iterator[Any]) -> None:
    buffer.add(*next(steps))


def _sample(buffer: Any, batch_sizes: Iterator[Any]) -> None:
    buffer.sample(next(batch_sizes))
