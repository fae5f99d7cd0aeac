"""Several environments stepped together: what the actor needs of them, whatever their kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array
from ringrl.core.specs import EnvSpec
from ringrl.core.system import heartbeat


class Environments(ABC):
    """Nothing resets by itself, so after an episode's last step `observations` holds its true
    final observation. Results land in the arrays below, which every call reuses.

    A stream is one agent of one environment. Episodes are an environment's, and all else is a
    stream's. With one agent in each, the two are the same.
    """

    has_stream_episodes = False
    """Whether a stream's episode can differ from its environment's: an agent that has left, a lost
    life, or a reset that comes a step late. Then call `reset` after every step, to learn which
    have begun."""
    is_vector = False
    """Whether the user's environment decided how many there are."""
    shared_simulator: str | None = None
    """The class of an object that can be stepped, and that another environment holds too."""

    def __init__(
        self, spec: EnvSpec, envs: int, max_episode_steps: int | None, agents: int = 1
    ) -> None:
        self.spec = spec
        self.envs, self.agents = envs, agents
        self.count = count = envs * agents
        """Of the streams."""
        self.observations = np.zeros(count, spec.observation.stored)
        self.action_masks = np.ones((count, spec.action_coding.options), bool)
        self.gives_action_masks = False
        """Known after the first reset."""
        self._reads_only_info_masks = False
        self.outcomes = np.zeros((3, count), bool)
        self.acted, self.terminated, self.truncated = self.outcomes
        """`acted` has the streams that took part in the last step. Only their results count."""
        self.acted[:] = True
        self.rewards = np.zeros(count)
        self.infos: list[Mapping[str, float]] = [{}] * envs
        """The numbers in the last `info` of an episode that has just ended."""
        self.episode_returns = np.zeros(envs)
        self.episode_steps = np.zeros(envs, np.int64)
        self.frames_per_s = 30.0
        """At which a video of it should play."""
        self.epsilon = 0.0
        """The probability that an action is replaced by a random one. Only for evaluation."""
        self._max_episode_steps = max_episode_steps
        self._rng = np.random.default_rng(0)

    def reset(self, which: Array, seeds: Sequence[int] | None = None) -> Array:
        """Starts a new episode where the mask is true. `seeds` has one for each of those. Gives a
        mask of the streams that now have a first observation."""
        heartbeat.reach(heartbeat.Stage.STEPPING)
        if self.epsilon and seeds is not None:
            self._rng = np.random.default_rng([*seeds, 1])
        self.episode_returns[which] = 0
        self.episode_steps[which] = 0
        return self._reset(which, seeds)

    def reset_all(self, seeds: Sequence[int] | None) -> Array:
        """A vector environment needs only the first seed."""
        return self.reset(np.ones(self.envs, bool), seeds)

    def step(self, actions: Array) -> Array:
        """Gives a mask of the episodes that ended."""
        # ALE hangs on an action that is out of range.
        count = self.action_masks.shape[1]
        if actions.ndim == 1 and (actions.min() < 0 or actions.max() >= count):
            raise ValueError(f"actions must be 0 to {count - 1}, got {actions}")
        if self.epsilon:
            is_random = self._rng.random(self.count) < self.epsilon
            actions = np.where(is_random, self.random_actions(self._rng).T, actions.T).T
        self._step(actions)
        return self._count_step()

    def match_masks_of(self, trained: EnvSpec) -> None:
        """Call it before the first reset. Stored runs exist that read masks only from
        `info["action_mask"]`. Their replay has no masks, and their policies play without them."""
        self._reads_only_info_masks = not trained.has_action_masks

    def random_actions(self, rng: np.random.Generator) -> Array:
        return self.spec.action_coding.random(rng, self.action_masks)

    def layers(self) -> list[Any]:
        """The first environment's wrappers from the outside in, and last the environment itself,
        as far as they are objects in this process."""
        return []

    def method(self, name: str) -> Callable[..., Any] | None:
        """Of the first environment, if it has one of that name."""
        return None

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method of every environment, in the outermost wrapper that has it."""
        raise RefusedError(
            f"event.run.call cannot call {method!r}: an Atari id runs in ALE's vector environment, "
            "which has no such method. Define it in a --wrapper."
        )

    @abstractmethod
    def render(self) -> Array | None:
        """A picture of the first environment, if it was made for rendering and can give one."""

    @abstractmethod
    def close(self) -> None: ...

    def _count_step(self) -> Array:
        self.episode_returns += self.rewards
        self.episode_steps += self.acted
        if self._max_episode_steps is not None:
            self.truncated |= self.episode_steps >= self._max_episode_steps
        return self.terminated | self.truncated

    @abstractmethod
    def _reset(self, which: Array, seeds: Sequence[int] | None) -> Array: ...

    @abstractmethod
    def _step(self, actions: Array) -> None: ...
