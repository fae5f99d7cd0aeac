"""Measuring how much of the ring a row takes, by encoding some rows as the writer would."""

import statistics
import time

import numpy as np

from ringrl.core.specs import STATE, EnvSpec, ReplaySpec
from ringrl.core.system import heartbeat
from ringrl.envs.batched import Environments
from ringrl.shm.codec import append_row, words_used
from ringrl.shm.layout import WORD_BYTES, as_words, record_dtype
from ringrl.supervisor.jobs import RowCosts

_SMALL_RECORD_BYTES = 256
_STEPS_FOR_SMALL, _STEPS_FOR_LARGE = 64, 512
_MOST_PROBED_BYTES = 64 << 20


def measure_rows(
    environments: Environments, stream: int, env: EnvSpec, replay: ReplaySpec, patience_s: float
) -> tuple[RowCosts, float, list[float]]:
    """Plays at random, and measures the rows of `stream`, whose episode has just begun. Also
    returns the median time of one action's steps, and the rewards."""
    record = np.zeros(1, record_dtype(env, replay))
    words, rng = as_words(record)[0], np.random.default_rng(0)
    most_steps = _STEPS_FOR_SMALL if record.itemsize < _SMALL_RECORD_BYTES else _STEPS_FOR_LARGE
    most_steps = max(min(most_steps, _MOST_PROBED_BYTES // record.itemsize), 2)
    table_rows, previous = 2 * most_steps + 1, np.zeros_like(words)
    block = np.zeros(table_rows * (1 + len(words)), np.int64)
    rows, times_s, rewards = 0, list[float](), list[float]()

    def append() -> None:
        nonlocal rows
        record["observation"] = environments.observations[stream]
        append_row(block, table_rows, rows, words, previous, 0)
        previous[:], rows = words, rows + 1

    append()
    deadline_s = time.monotonic() + patience_s
    while len(times_s) < most_steps and (len(times_s) < 2 or time.monotonic() < deadline_s):
        heartbeat.beat()
        actions = environments.random_actions(rng)
        began_s = time.monotonic()
        ended = environments.step(actions)
        times_s.append(time.monotonic() - began_s)
        is_last = (len(times_s) - 1) % env.action_repeat == 0 or ended.any()
        if environments.acted[stream] and is_last:
            record["action"], record["reward"] = actions[stream], environments.rewards[stream]
            for name in replay.extras:  # plan for the worst case, in which extras never compress
                record[name] = len(rewards) // (replay.stride if name == STATE else 1) % 2 == 0
            rewards.append(record["reward"].item())
            append()
        if (ended.any() or environments.has_stream_episodes) and environments.reset(ended)[stream]:
            append()
    first, used = (words_used(block, table_rows, count) for count in (1, rows))
    costs = RowCosts(
        raw_bytes=record.itemsize,
        typical_bytes=(used - first) * WORD_BYTES / (rows - 1),
        rows_per_step=(rows - 1) / len(rewards),
    )
    return costs, statistics.median(times_s) * env.action_repeat, rewards
