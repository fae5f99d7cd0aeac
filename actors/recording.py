"""Turning what environments do into rows. A row is an observation with what led to it."""

import numpy as np

from ringrl.actors.vector import Environments
from ringrl.algorithm import Decision
from ringrl.shm.codec import FIRST, TERMINATED, TRUNCATED
from ringrl.shm.writer import RingWriter
from ringrl.specs import Array


def record_reset(writer: RingWriter, environments: Environments, which: Array) -> None:
    writer.records[which] = 0
    writer.records["observation"][which] = environments.observations[which]
    writer.append(np.full(environments.count, FIRST), which)


def record_step(writer: RingWriter, environments: Environments, decision: Decision) -> None:
    records = writer.records
    records["observation"] = environments.observations
    records["action"] = decision.actions
    records["reward"] = environments.rewards
    for name, values in decision.extras.items():
        records[name] = values
    writer.append(environments.terminated * TERMINATED + environments.truncated * TRUNCATED)
