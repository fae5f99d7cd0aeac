"""Records real Atari frames for the benchmark."""

import contextlib
import functools
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np

from ringrl.bench.rings import Recording
from ringrl.core.specs import ReplaySpec
from ringrl.envs.batched import Environments
from ringrl.envs.sources import EnvSource
from ringrl.shm.codec import FIRST, TERMINATED, TRUNCATED
from ringrl.shm.layout import record_dtype

_ROWS = {"Pong": 2000}
_USUAL_ROWS = 600


def make_environments(
    env_id: str, count: int = 1, settings: Mapping[str, object] = {}
) -> Environments:
    flags = SimpleNamespace(
        env=env_id, env_kwargs={}, set=settings, max_episode_steps=None, frame_stack=None
    )
    return EnvSource(flags).make(count)


@functools.cache
def random_play(game: str) -> Recording:
    rng, rows = np.random.default_rng(0), _ROWS.get(game, _USUAL_ROWS)
    made = make_environments(f"{game}NoFrameskip-v4", 1, {"atari.terminal_on_life_loss": False})
    with contextlib.closing(made) as environments:
        records = np.zeros(rows, record_dtype(environments.spec, ReplaySpec()))
        flags = np.zeros(rows, np.int64)
        ended = np.ones(1, bool)
        for row, record in enumerate(records):
            if ended[0]:
                environments.reset(ended, [row])
                flags[row], ended = FIRST, ~ended
            else:
                ended = environments.step(actions := environments.random_actions(rng))
                record["action"], record["reward"] = actions[0], environments.rewards[0]
                flags[row] = TERMINATED if environments.terminated[0] else TRUNCATED * ended[0]
            record["observation"] = environments.observations[0]
    kept = rows - (flags[-1] == FIRST)
    flags[kept - 1] |= TRUNCATED
    return Recording(environments.spec, records[:kept], flags[:kept])


def noise() -> Recording:
    pong = random_play("Pong")
    records = pong.records.copy()
    shape = records["observation"].shape
    records["observation"] = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return Recording(pong.env, records, pong.flags)
