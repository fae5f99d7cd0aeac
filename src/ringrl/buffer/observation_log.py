"""The observations of a replay buffer: a frame log for each part of the space."""

import statistics
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ringrl.buffer.block_log import BlockLog
from ringrl.buffer.frame_log import FrameLog, Stacking, find_stacking
from ringrl.buffer.vector_log import VectorLog, is_short_vector
from ringrl.core.errors import RefusedError, RingrlWarning, refuse_newer_format
from ringrl.core.quantities import format_size
from ringrl.core.spaces import Array, PartPath, Space, part_name, pick
from ringrl.core.system import machine

FORMAT_VERSION = 2
"""The version of a pickled buffer. Its module, class and attribute names are part of the format.

Version 2 added `VectorLog`. A buffer of version 1 goes on with the `FrameLog`s that it has.
"""

_VOTES = 9
"""The steps that vote on how a part is stacked. A single step may be a reset or a coincidence."""
_CHECK_MEMORY_AFTER = 5000


def checked_batch(name: str, values: Any, count: int, shape: tuple[int, ...], dtype: Any) -> Array:
    """Converts `values` to [count, *shape] of `dtype`. It may round floats, but refuses a value
    that an integer or boolean dtype cannot hold exactly."""
    array = np.asarray(values)
    if array.shape != (count, *shape):
        if array.squeeze().shape != tuple(n for n in (count, *shape) if n != 1):
            raise RefusedError(
                f"{name} has the shape {array.shape}, but this buffer needs {(count, *shape)}: "
                f"one for each of its n_envs={count} environments."
            )
        array = array.reshape(count, *shape)
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "biuf":
        converted: Array = array.astype(dtype)
        if converted.dtype.kind == "f" or (converted == array).all():
            return converted
    raise RefusedError(f"{name} has values of {array.dtype} that {np.dtype(dtype)} cannot hold.")


class ObservationLog:
    """Holds the last `steps` steps. Step number n is at position `n % steps`."""

    def __init__(self, space: Space, steps: int, n_envs: int) -> None:
        self._space, self.steps, self._n_envs = space, steps, n_envs
        self._format_version = FORMAT_VERSION
        self._leaves = dict(space.leaves())
        self._logs = {path: self._make_log(path, Stacking()) for path in self._leaves}
        self._votes: dict[PartPath, list[Stacking]] = {path: [] for path in self._leaves}
        """The votes so far, for each part whose stacking is not yet decided."""
        self.added = 0

    @property
    def nbytes(self) -> int:
        return sum(log.nbytes for log in self._logs.values())

    def add(self, observations: Any, next_observations: Any) -> None:
        """Adds one step. If it refuses the arguments, the log is unchanged."""
        whole = self._logs.get(())
        if whole and not self._votes and whole.takes(observations, next_observations):
            whole.add(self.added, observations, next_observations)
        else:
            self._add_parts(observations, next_observations)
        self.added += 1
        if self.added <= _CHECK_MEMORY_AFTER and self.added == self._step_of_memory_check():
            self._warn_if_too_large()

    def read(self, index: Any, *, is_next: bool) -> Any:
        """Returns the observations at `index` into [steps, n_envs], nested like the space."""
        return _nested(self._space, (), lambda path: self.read_part(path, index, is_next=is_next))

    def read_part(self, path: PartPath, index: Any, *, is_next: bool) -> Array:
        log = self._flushed()[path]
        slots = np.asarray(log.slots[:, int(is_next)][index])
        return log.read(slots).reshape(slots.shape + self._leaves[path].shape)

    def read_pairs(self, positions: Array, envs: Array) -> tuple[Any, Any]:
        """Returns these steps' observations and next observations. It is quicker than `read`."""
        firsts = positions * (2 * self._n_envs) + envs
        logs, pair = self._flushed(), []
        for places in (firsts, firsts + self._n_envs):
            parts = {path: log.read(log.slots.take(places)) for path, log in logs.items()}
            pair.append(_nested(self._space, (), parts.__getitem__))
        return pair[0], pair[1]

    def follows_on(self, position: int) -> Array:
        """Returns, for each environment, whether the observation at `position` equals the next
        observation of the position before."""
        logs = self._flushed().values()
        same = [log.slots[position, 0] == log.slots[position - 1, 1] for log in logs]
        return same[0] if len(same) == 1 else np.all(same, 0)  # type: ignore[no-any-return]

    def _flushed(self) -> dict[PartPath, BlockLog]:
        for log in self._logs.values():
            log.flush()
        return self._logs

    def _add_parts(self, observations: Any, next_observations: Any) -> None:
        given = {"observations": observations, "next_observations": next_observations}
        pairs = {path: self._checked_pair(given, path) for path in self._logs}
        for path, pair in pairs.items():
            if path in self._votes:
                self._vote(path, *pair)
            self._logs[path].add(self.added, *pair)

    def _checked_pair(self, given: dict[str, Any], path: PartPath) -> list[Array]:
        log, parts = self._logs[path], {}
        for name, values in given.items():
            try:
                parts[name] = pick(values, path)
            except (LookupError, TypeError, ValueError):
                text = f"The space declares {part_name(path, name)}, but it is missing."
                raise RefusedError(text) from None
        if log.takes(*parts.values()):
            return list(parts.values())
        return [
            checked_batch(part_name(path, name), part, self._n_envs, log.shape, log.dtype)
            for name, part in parts.items()
        ]

    def _make_log(self, path: PartPath, stacking: Stacking) -> BlockLog:
        leaf = self._leaves[path]
        shape = leaf.shape or (1,)
        if is_short_vector(shape, leaf.dtype, stacking.frames):
            return VectorLog(shape[0], leaf.dtype, stacking.frames, self.steps, self._n_envs)
        return FrameLog(shape, leaf.dtype, stacking, self.steps, self._n_envs)

    def _vote(self, path: PartPath, now: Array, after: Array) -> None:
        votes = self._votes[path]
        changed = np.flatnonzero((now != after).reshape(len(now), -1).any(1))
        votes += [find_stacking(now[env], after[env]) for env in changed[:3]]
        if len(votes) < _VOTES:
            return
        del self._votes[path]
        if (stacking := statistics.mode(votes)) != Stacking():
            old, new = self._flushed()[path], self._make_log(path, stacking)
            for step in range(max(self.added - self.steps, 0), self.added):
                new.add(step, *old.read(old.slots[step % self.steps]))
            self._logs[path] = new

    def _step_of_memory_check(self) -> int:
        return max(_CHECK_MEMORY_AFTER // self._n_envs, 500)

    def _warn_if_too_large(self) -> None:
        per_step = sum(log.closed_bytes for log in self._logs.values()) / self.added
        needed, free = per_step * (self.steps - self.added), machine.free_memory().size
        if needed > free:
            warnings.warn(
                f"These observations compress to {format_size(per_step / self._n_envs)} a "
                f"transition, so the replay buffer will need {format_size(needed)} more, but only "
                f"{format_size(free)} is free. Lower its capacity.",
                RingrlWarning,
                stacklevel=4,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        refuse_newer_format("This replay buffer", state["_format_version"], FORMAT_VERSION)
        vars(self).update(state, _format_version=FORMAT_VERSION)


def _nested(space: Space, path: PartPath, read: Callable[[PartPath], Array]) -> Any:
    if not space.parts:
        return read(path)
    return space.nest({key: _nested(part, (*path, key), read) for key, part in space.parts.items()})
