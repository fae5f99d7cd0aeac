"""`ringrl.ReplayBuffer`: compressed replay for a user's own training loop."""

import numbers
import warnings
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import ArrayLike

from ringrl.buffer.observation_log import ObservationLog, checked_batch
from ringrl.core.batch import Transitions
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.gym_spaces import read_observation_space
from ringrl.core.spaces import Array, map_parts

_SUSPECT_RESETS = 5


class ReplayBuffer:
    """The last `capacity` transitions of `n_envs` environments, compressed without loss.

    The spaces are those of one environment. Frame stacks are recognised, and each frame is stored
    once. The buffer starts no process or thread, and can be pickled.
    """

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        capacity: int = 1_000_000,
        n_envs: int = 1,
        n_step: int = 1,
        *,
        device: torch.device | str = "cpu",
        seed: int | None = None,
    ) -> None:
        self.n_envs, self.n_step = _count("n_envs", n_envs), _count("n_step", n_step)
        self._steps = _count("capacity", capacity) // self.n_envs
        if self._steps < self.n_step:
            raise RefusedError(
                f"capacity must be at least n_envs * n_step, {n_envs * n_step:,}, got {capacity}."
            )
        if action_space.shape is None:
            raise RefusedError(
                f"The action space is {action_space}, but actions must be one array. Flatten "
                "them, as gymnasium.spaces.flatten does."
            )
        self.capacity, self.device = self._steps * self.n_envs, torch.device(device)
        space, shape = read_observation_space(observation_space), (self._steps, self.n_envs)
        self._observations = ObservationLog(space, *shape)
        self._actions = np.zeros(shape + action_space.shape, action_space.dtype)
        self._rewards = np.zeros(shape, np.float32)
        self._terminated, self._valid = np.zeros(shape, bool), np.zeros(shape, bool)
        self._continues = np.zeros(shape, bool)
        """Whether the following position holds the next step of the same episode."""
        self._ended = np.zeros(self.n_envs, bool)
        self._suspect_resets: int | None = 0
        self._rng, self._size = np.random.default_rng(seed), 0

    def __len__(self) -> int:
        """Returns the number of transitions that can be sampled."""
        return self._size

    @property
    def nbytes(self) -> int:
        """The buffer's memory in bytes. It grows until the buffer is full."""
        tables = self._actions, self._rewards, self._terminated, self._valid, self._continues
        return self._observations.nbytes + sum(table.nbytes for table in tables)

    def add(
        self,
        observations: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        next_observations: Any,
        terminated: ArrayLike,
        truncated: ArrayLike,
        *,
        valid: ArrayLike | None = None,
    ) -> None:
        """Adds one step of every environment.

        Each argument has a leading axis of `n_envs`, which may be left out if `n_envs` is 1. At an
        episode's end, `next_observations` must be the final observation. A step for which `valid`
        is False is never sampled. Use that for steps in which a vector environment only resets.
        """
        count, position = self.n_envs, self._observations.added % self._steps
        table = self._actions
        actions = checked_batch("actions", actions, count, table.shape[2:], table.dtype)
        rewards = checked_batch("rewards", rewards, count, (), np.float32)
        terminated = checked_batch("terminated", terminated, count, (), bool)
        truncated = checked_batch("truncated", truncated, count, (), bool)
        is_valid = True if valid is None else checked_batch("valid", valid, count, (), bool)
        self._observations.add(observations, next_observations)

        self._size -= int(np.count_nonzero(self._valid[position]))
        self._actions[position], self._rewards[position] = actions, rewards
        self._terminated[position], self._valid[position] = terminated, is_valid
        self._size += int(np.count_nonzero(self._valid[position]))
        follows_on = self._observations.follows_on(position)
        self._continues[position - 1] = follows_on & ~self._ended & is_valid
        self._continues[position] = False
        if valid is None and self._suspect_resets is not None and self._ended.any():
            self._check_for_reset_steps((follows_on & (rewards == 0))[self._ended])
        self._ended = terminated | truncated

    def sample(self, batch_size: int, gamma: float = 0.99) -> Transitions:
        """Draws transitions uniformly, with replacement, into new tensors.

        Each transition spans `n_step` steps, or fewer where its episode or the data ends. Its
        `discounts` entry accounts for the steps that it spans.
        """
        if not 0 <= gamma <= 1:
            raise RefusedError(f"gamma must be from 0 to 1, got {gamma}.")
        starts, envs = self._draw(_count("batch_size", batch_size))
        last, going = starts, np.ones(len(starts), bool)
        rewards, discounts = self._rewards[starts, envs].astype(float), np.full(len(starts), gamma)
        for _ in range(self.n_step - 1):
            going &= self._continues[last, envs]
            last = (last + going) % self._steps
            rewards += np.where(going, discounts * self._rewards[last, envs], 0)
            discounts = np.where(going, discounts * gamma, discounts)
        terminated = self._terminated[last, envs]

        def tensors(values: Any) -> Any:
            return map_parts(lambda part: torch.from_numpy(part).to(self.device), values)

        return Transitions(
            observations=tensors(self._observations.read((starts, envs), is_next=False)),
            actions=tensors(self._actions[starts, envs]),
            rewards=tensors(rewards.astype(np.float32)),
            discounts=tensors((discounts * ~terminated).astype(np.float32)),
            next_observations=tensors(self._observations.read((last, envs), is_next=True)),
            terminated=tensors(terminated),
            weights=tensors(np.ones(len(starts), np.float32)),
            action_masks=None,
            next_action_masks=None,
            extras={},
        )

    def _draw(self, count: int) -> tuple[Array, Array]:
        if not self._size:
            raise RefusedError("The replay buffer is empty. Add a transition before sampling.")
        filled = min(self._observations.added, self._steps) * self.n_envs
        places = self._rng.integers(filled, size=count)
        while self._size < filled and (invalid := ~self._valid.take(places)).any():
            places[invalid] = self._rng.integers(filled, size=np.count_nonzero(invalid))
        return np.divmod(places, self.n_envs)

    def _check_for_reset_steps(self, is_suspect: Array) -> None:
        """Warns if the caller seems to add the extra step in which a Gymnasium vector environment
        resets. That step is not a transition."""
        assert self._suspect_resets is not None
        suspects = self._suspect_resets + len(is_suspect) if is_suspect.all() else None
        if suspects is not None and suspects >= _SUSPECT_RESETS:
            suspects = None
            warnings.warn(
                "Each episode begins from the final observation of the previous episode. Either "
                "the steps that only reset are being added, or the final observations are not. "
                "With a Gymnasium vector environment, pass valid=~(terminated | truncated) of the "
                "previous step. With an environment that resets at once, pass its final "
                "observation as next_observations.",
                RingrlWarning,
                stacklevel=3,
            )
        self._suspect_resets = suspects


def _count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Real) or value % 1 != 0 or value < 1:
        raise RefusedError(f"{name} must be a whole number, 1 or more, got {value!r}.")
    return int(float(value))
