"""A replay buffer for Stable-Baselines3: `DQN(..., replay_buffer_class=ReplayBuffer)`."""

import copyreg
import warnings
from abc import ABCMeta
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from ringrl.buffer.observation_log import ObservationLog
from ringrl.core.errors import RefusedError, RingrlWarning, needing_extra
from ringrl.core.spaces import Array, PartPath, Space, map_parts

with needing_extra("sb3", "ringrl.sb3"):
    from stable_baselines3.common import buffers, preprocessing, type_aliases

__all__ = ["ReplayBuffer"]


_FIND_CLASS = """
try:
    from ringrl.sb3 import ReplayBuffer
except ImportError:
    from gymnasium import spaces
    from stable_baselines3.common import buffers

    class ReplayBuffer:
        def __new__(cls, size, space, *args, n_steps=1, gamma=None, **options):
            options["optimize_memory_usage"] = False
            if isinstance(space, spaces.Dict):
                return buffers.DictReplayBuffer(size, space, *args, **options)
            if n_steps == 1:
                return buffers.ReplayBuffer(size, space, *args, **options)
            options.update(n_steps=n_steps, gamma=0.99 if gamma is None else gamma)
            return buffers.NStepReplayBuffer(size, space, *args, **options)
"""
"""The code that runs when a saved model is loaded. It is source, as bytecode suits one Python only.
"""


class _LoadsWithoutRingrl(ABCMeta):
    """Lets a saved model load where ringrl is not installed.

    `model.save` pickles the buffer's class, and a class that is pickled by name needs its module.
    This metaclass pickles it as code that imports it, and falls back on SB3's own buffer.
    """

    def _reduce(cls) -> Any:
        if cls is not ReplayBuffer:
            return cls.__qualname__
        names = {"source": _FIND_CLASS, "scope": {"__name__": "__main__"}}
        return eval, ("exec(source, scope) or scope['ReplayBuffer']", names)


copyreg.pickle(_LoadsWithoutRingrl, _LoadsWithoutRingrl._reduce)


class ReplayBuffer(buffers.ReplayBuffer, metaclass=_LoadsWithoutRingrl):  # type: ignore[misc]
    """Stands in for SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`.

    Only the observations are stored differently, and a seed gives the same batches as with SB3's
    own buffer. For n-step returns, pass `replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99}`.
    """

    pos: int
    full: bool

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        """`optimize_memory_usage` has no effect, since no observation is stored twice."""
        if n_steps < 1:
            raise RefusedError(f"n_steps must be 1 or more, got {n_steps}.")
        if n_steps > 1 and gamma is None:
            text = "n-step returns use gamma=0.99. Pass the model's gamma in replay_buffer_kwargs."
            warnings.warn(text, RingrlWarning, stacklevel=2)
        # With the real space, SB3 would allocate its own arrays of observations.
        super().__init__(
            buffer_size,
            spaces.MultiBinary(1),
            action_space,
            device,
            n_envs,
            handle_timeout_termination=handle_timeout_termination,
        )
        self.observation_space = observation_space
        self.obs_shape = preprocessing.get_obs_shape(observation_space)
        self.n_steps, self.gamma = n_steps, 0.99 if gamma is None else gamma
        self.reset()

    @property
    def nbytes(self) -> int:
        """The buffer's memory in bytes. It grows until the buffer is full."""
        tables: list[Array] = [self.actions, self.rewards, self.dones, self.timeouts]
        return self._log.nbytes + sum(table.nbytes for table in tables)

    def reset(self) -> None:
        super().reset()
        self._begin_log()

    def add(
        self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: list[Any]
    ) -> None:
        position, size, log = self.pos, self.buffer_size, self._log
        is_as_left = (position, self.full, size) == (log.added % size, log.added >= size, log.steps)
        if not (is_as_left and type(self.observations) is type(self.next_observations) is _Part):
            self._require_held_rows()
            if not is_as_left:
                log = self._follow_position()
        action = action.reshape(self.n_envs, self.action_dim)
        log.add(obs, next_obs)
        self.actions[position], self.rewards[position], self.dones[position] = action, reward, done
        if self.handle_timeout_termination:
            cuts = [info.get("TimeLimit.truncated", False) for info in infos]
            self.timeouts[position] = cuts if any(cuts) else 0  # Converting a list is slow.
        self.pos, self.full = log.added % size, log.added >= size

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        self._require_held_rows()
        if self.n_steps > 1:
            samples = buffers.NStepReplayBuffer._get_samples(self, batch_inds, env)
        else:
            samples = map(self.to_torch, self._single_steps(batch_inds, env))
        is_dict = isinstance(self.obs_shape, dict)
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(*samples)

    def _single_steps(self, positions: Array, env: Any) -> tuple[Any, ...]:
        """Draws the same environments as SB3 does, and gathers by `take`, which is quicker."""
        envs = np.random.randint(0, self.n_envs, len(positions))
        places = positions * self.n_envs + envs
        now, after = self._log.read_pairs(positions, envs)
        return (
            self._normalize_obs(now, env),
            self.actions.reshape(-1, self.action_dim).take(places, 0),
            self._normalize_obs(after, env),
            (self.dones.take(places) * (1 - self.timeouts.take(places)))[:, None],
            self._normalize_reward(self.rewards.take(places)[:, None], env),
        )

    def to_torch(self, array: Any, copy: bool = False) -> Any:
        """Converts to tensors. Samples are already new arrays, so by default it makes no copy."""
        if type(array) is np.ndarray and not copy and array.flags.writeable:
            return torch.from_numpy(array).to(self.device)
        convert = torch.tensor if copy else torch.as_tensor
        return map_parts(lambda part: convert(part, device=self.device), array)

    def _begin_log(self) -> None:
        space = _stored_space(self.observation_space)
        self._log = ObservationLog(space, self.buffer_size, self.n_envs)
        self.observations, self.next_observations = (
            _Parts({key: _Part(self._log, (key,), is_next) for key in space.parts})
            or _Part(self._log, (), is_next)
            for is_next in (False, True)
        )

    def _follow_position(self) -> ObservationLog:
        """Rebuilds the log after a script has set `pos` or `full` to clear or rewind the buffer.

        The log can only append, so a new log is filled with the remaining rows, in their new order.
        """
        old = self._log
        self._begin_log()
        for step in range(self.pos + self.buffer_size * self.full):
            position = step % self.buffer_size
            self._log.add(old.read(position, is_next=False), old.read(position, is_next=True))
        return self._log

    def _require_held_rows(self) -> None:
        arrays = self.observations, self.next_observations
        if self.buffer_size != self._log.steps or not all(map(_is_compressed, arrays)):
            raise RefusedError(
                "ringrl's buffer keeps its observations compressed, so observations, "
                "next_observations and buffer_size cannot be replaced. Fill a new one with add()."
            )
        if self.size() > self._log.added or not 0 <= self.pos < self.buffer_size:
            raise RefusedError(
                f"The buffer's pos is {self.pos} and full is {self.full}, but it holds "
                f"{min(self._log.added, self.buffer_size)} of {self.buffer_size} steps. You can "
                "set pos and full back, but only add() can advance them."
            )


def _is_compressed(array: Any) -> bool:
    parts = array.values() if isinstance(array, _Parts) else [array]
    return all(isinstance(part, _Part) for part in parts)


def _stored_space(space: spaces.Space[Any]) -> Space:
    """Converts a space to the shapes that SB3 stores, in which a Discrete has one axis."""
    if isinstance(space, spaces.Dict):
        parts = {key: _stored_space(part) for key, part in space.spaces.items()}
        return Space((), "", "Dict", parts=parts)
    return Space(tuple(map(int, preprocessing.get_obs_shape(space))), np.dtype(space.dtype).name)


class _Part:
    """A read-only stand-in for SB3's array of [buffer_size, n_envs, ...]."""

    def __init__(self, log: ObservationLog, path: PartPath, is_next: bool) -> None:
        self._read = partial(log.read_part, path, is_next=is_next)
        sample = self._read((slice(0), slice(None)))
        self.shape, self.dtype = (log.steps, *sample.shape[1:]), sample.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Array:
        index = index if isinstance(index, tuple) else (index,)
        if any(axis is None or axis is ... for axis in index) or not all(
            isinstance(axis, slice) and axis == slice(None) for axis in index[2:]
        ):
            raise IndexError("Index compressed observations by position and environment only.")
        values = self._read(index[:2])
        # Where numpy would give a view, the copy is read-only, since a write to it would be lost.
        values.flags.writeable = not all(isinstance(axis, slice | Integral) for axis in index)
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._read((slice(None),)), dtype)


class _Parts(dict[str, _Part]):
    """A stand-in for SB3's dict of arrays. An index that is not a key is applied to every part, so
    SB3's code for sampling one array also samples a Dict."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return super().__getitem__(index)
        return {key: part[index] for key, part in self.items()}
