"""Other libraries' replay buffers, filled with Pong. They do not compress, so any game would do."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ringrl.bench.rings import Recording
from ringrl.core.system import libc
from ringrl.core.system.machine import read_numbers

CAPACITY = 20_000
"""The peers' buffers are smaller than ringrl's, to save time and memory. That favours them."""
_PIECE = 500


class Buffer(NamedTuple):
    name: str
    is_prioritized: bool
    bytes_per_transition: float
    sample: Callable[[int], object]


def installed(recording: Recording) -> Iterator[Buffer]:
    if find_spec("stable_baselines3"):
        yield from (_stable_baselines(recording, is_lean) for is_lean in (False, True))
    if find_spec("cpprb"):
        for is_prioritized in (False, True):
            yield from (_cpprb(recording, is_prioritized, is_lean) for is_lean in (False, True))


def _resident_bytes() -> int:
    libc.return_freed_memory()
    return read_numbers("/proc/self/status")["RssAnon"]


def _stable_baselines(recording: Recording, is_lean: bool) -> Buffer:
    from stable_baselines3.common.buffers import ReplayBuffer

    env, before = recording.env, _resident_bytes()
    buffer = ReplayBuffer(
        CAPACITY,
        env.observation_space,
        env.action_space,
        "cpu",
        optimize_memory_usage=is_lean,
        handle_timeout_termination=not is_lean,  # SB3 does not support both options
    )
    zero = np.zeros(1)
    for row in range(CAPACITY):
        stacks = recording.stacks(row, 2)
        buffer.add(stacks[:1], stacks[1:], zero, zero, zero, [{}])
    name = "Stable-Baselines3" + (", optimize_memory_usage" if is_lean else "")
    return Buffer(name, False, (_resident_bytes() - before) / CAPACITY, buffer.sample)


def cpprb_columns(shape: tuple[int, ...], *observations: str) -> dict[str, Any]:
    columns: dict[str, Any] = {name: {"shape": shape, "dtype": np.uint8} for name in observations}
    return columns | {"act": {"dtype": np.int64}, "rew": {}, "done": {}}


def _cpprb(recording: Recording, is_prioritized: bool, is_lean: bool) -> Buffer:
    import cpprb

    kind = cpprb.PrioritizedReplayBuffer if is_prioritized else cpprb.ReplayBuffer
    shape = (*recording.env.observation.shape, recording.env.frame_stack)  # cpprb stacks last
    before = _resident_bytes()
    if is_lean:
        buffer = kind(CAPACITY, cpprb_columns(shape, "obs"), next_of="obs", stack_compress="obs")
    else:
        buffer = kind(CAPACITY, cpprb_columns(shape, "obs", "next_obs"))
    zeros, stacks = np.zeros(_PIECE), np.moveaxis(recording.stacks(0, _PIECE + 1), 1, -1).copy()
    for _ in range(CAPACITY // _PIECE):
        buffer.add(obs=stacks[:-1], next_obs=stacks[1:], act=zeros, rew=zeros, done=zeros)
    del stacks
    priorities = np.random.default_rng(0).random(CAPACITY)

    def sample(size: int) -> None:
        batch = buffer.sample(size)
        if is_prioritized:
            buffer.update_priorities(batch["indexes"], priorities[:size])

    name = "cpprb" + (", stack_compress" if is_lean else "")
    return Buffer(name, is_prioritized, (_resident_bytes() - before) / CAPACITY, sample)
