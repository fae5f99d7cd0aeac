"""Real Atari frames to measure with."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from ringrl.actors.sources import EnvSource
from ringrl.actors.vector import Environments
from ringrl.shm.codec import FIRST, TERMINATED, TRUNCATED
from ringrl.shm.layout import record_dtype
from ringrl.spaces import Array
from ringrl.specs import EnvSpec, ReplaySpec


@dataclass(frozen=True)
class Recording:
    """One environment's rows in random play. The last ends an episode, so it can be looped."""

    env: EnvSpec
    records: Array
    flags: Array

    @property
    def transitions(self) -> int:
        return int(np.count_nonzero(self.flags & FIRST == 0))


def make_one(env_id: str) -> Environments:
    flags = SimpleNamespace(
        env=env_id, env_kwargs={}, set={}, max_episode_steps=None, frame_stack=None
    )
    return EnvSource(flags).make(1)


def record_random_play(env_id: str, rows: int) -> Recording:
    rng = np.random.default_rng(0)
    with contextlib.closing(make_one(env_id)) as environments:
        records = np.zeros(rows, record_dtype(environments.spec, ReplaySpec()))
        flags = np.zeros(rows, np.int64)
        ended = np.ones(1, bool)
        for row, record in enumerate(records):
            if ended[0] and row < rows - 1:
                environments.reset(ended, [row])
                flags[row], ended = FIRST, ~ended
            elif not ended[0]:
                record["action"] = action = rng.integers(environments.spec.action_count, size=1)[0]
                ended = environments.step(np.array([action]))
                record["reward"] = environments.rewards[0]
                flags[row] = TERMINATED if environments.terminated[0] else TRUNCATED * ended[0]
            else:
                return Recording(environments.spec, records[:row], flags[:row])
            record["observation"] = environments.observations[0]
        flags[-1] |= TRUNCATED
        return Recording(environments.spec, records, flags)
