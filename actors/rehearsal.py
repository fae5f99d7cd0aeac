"""Runs a robot's code before its first step, since a first call compiles or faults pages in."""

import os

import numpy as np

from ringrl.actors.playing import ActionSelector
from ringrl.core.algorithm import Policy
from ringrl.core.specs import EnvSpec, RingShape, RunSpec
from ringrl.core.system import heartbeat
from ringrl.envs.executed_actions import overriding_action
from ringrl.envs.observations import ObservationStore
from ringrl.shm.codec import FIRST
from ringrl.shm.layout import WORD_BYTES, RingLayout, as_words, record_dtype
from ringrl.shm.memory import PAGE_BYTES, reserve, round_up
from ringrl.shm.writer import ROWS_PER_STEP, RingWriter

_CALLS = 8


def rehearse_policy(policy: Policy, env: EnvSpec, history: int) -> None:
    """Chooses actions for a blank observation. They go nowhere."""
    ObservationStore(env.observation, blank := np.zeros(1, env.observation.stored)).check_values()
    selector = ActionSelector(policy, env, history, range(1))
    selector.is_real_time = True
    selector.begin_episodes(np.ones(1, bool), blank)
    masks = np.ones((1, env.action_coding.options), bool) if env.has_action_masks else None
    # A policy need not use its network in a run's first steps.
    for env_steps in [0, 2**40] * _CALLS:
        heartbeat.beat()
        decision = selector.choose(masks, env_steps, evaluation=False)
    info = {"intervene_action": env.action.unpack(env.env_actions(decision.actions)[0])}
    if (action := overriding_action(info, decision.actions[0], env)) is not None:
        selector.override(decision, {0: action})


def rehearse_writing(run: RunSpec) -> None:
    """Fills a block of a scratch ring, and opens the next."""
    record, rows = record_dtype(run.env, run.replay), run.replay.window - 1 + ROWS_PER_STEP
    size = round_up(rows * (WORD_BYTES + record.itemsize), PAGE_BYTES)
    shape = RingShape(blocks=2, block_bytes=size, rows_per_block=rows)
    fd = reserve("ringrl-rehearsal", RingLayout(shape).total_bytes)
    writer, words = RingWriter(fd, shape, run.env, run.replay, 1), as_words(np.zeros(1, record))
    leases = np.array([[0, 1], [1, 1]])
    writer.hold(leases)
    for row in range(rows + 1):
        writer.extend(words, np.array([0 if row else FIRST]))
        writer.steps_that_fit()
    writer.progress()
    writer.hold(leases[1:])
    os.close(fd)
