"""Turning what environments do into rows. A row is an observation with what led to it."""

import numpy as np

from ringrl.actors.playing import Decision
from ringrl.actors.vector import Environments
from ringrl.errors import RingrlError
from ringrl.shm.codec import FIRST, TERMINATED, TRUNCATED
from ringrl.shm.kernel import Bools, kernel
from ringrl.shm.parcels import ParcelWriter
from ringrl.shm.writer import RingWriter
from ringrl.spaces import Array


def record_reset(
    writer: RingWriter | ParcelWriter, environments: Environments, which: Array
) -> None:
    writer.records[which] = 0
    writer.records["observation"][which] = environments.observations[which]
    _record_masks(writer.records, environments)
    writer.append(np.full(environments.count, FIRST), which)


def record_step(
    writer: RingWriter | ParcelWriter, environments: Environments, decision: Decision
) -> None:
    records = writer.records
    records["observation"] = environments.observations
    records["action"] = decision.actions
    records["reward"] = environments.rewards
    for name, values in decision.extras.items():
        if not np.isfinite(values).all():
            raise RingrlError(
                f"The policy gave an extra column {name!r} with NaN or infinity in it."
            )
        records[name] = values
    _record_masks(records, environments)
    writer.append(_end_flags(environments.terminated, environments.truncated))


@kernel(Bools, Bools)
def _end_flags(terminated: Array, truncated: Array) -> Array:
    flags = np.empty(len(terminated), np.int64)
    for i in range(len(flags)):
        flags[i] = TERMINATED * terminated[i] + TRUNCATED * truncated[i]
    return flags


def _record_masks(records: Array, environments: Environments) -> None:
    if "action_mask" in (records.dtype.names or ()):
        records["action_mask"] = environments.action_masks
    elif environments.gives_action_masks:
        raise RingrlError(
            "The environment gave info['action_mask'] only after the run had begun. Give it from "
            "the first reset on."
        )
