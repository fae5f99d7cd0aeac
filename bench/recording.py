"""Real Atari frames to measure with."""

import contextlib
from dataclasses import dataclass

import numpy as np

from ringrl.actors.sources import find_env
from ringrl.shm.codec import FIRST, TERMINATED, TRUNCATED
from ringrl.shm.layout import record_dtype
from ringrl.specs import Array, EnvSpec, ReplaySpec


@dataclass(frozen=True)
class Recording:
    """One environment's rows in random play. The last ends an episode, so it can be looped."""

    env: EnvSpec
    records: Array
    flags: Array

    @property
    def transitions(self) -> int:
        return int(np.count_nonzero(self.flags & FIRST == 0))


def record_random_play(env_id: str, rows: int) -> Recording:
    rng = np.random.default_rng(0)
    with contextlib.closing(find_env(env_id, {}, {}, None).make(1)) as environments:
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
