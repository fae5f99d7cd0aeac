"""The interface through which an actor steps a batch of environments of any kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array
from ringrl.core.specs import EnvSpec
from ringrl.core.system import heartbeat


class Environments(ABC):
    """A batch of environments that never resets automatically.

    After an episode's last step, `observations` therefore holds the true final observation. Every
    call writes its results into the same arrays.

    A stream is one agent in one environment. Episode statistics are indexed by environment, and all
    other arrays by stream. The two are the same when each environment has one agent.
    """

    has_stream_episodes = False
    """Whether a stream's episodes can differ from its environment's, as when an agent leaves, a
    life is lost or an autoreset comes a step late. If true, call `reset` after every step to learn
    which streams have begun an episode."""
    is_vector = False
    """Whether the user's environment is a vector, which sets the batch size itself."""
    shared_simulator: str | None = None
    """The class name of a simulator object that two environments share, if there is one."""

    def __init__(
        self, spec: EnvSpec, envs: int, max_episode_steps: int | None, agents: int = 1
    ) -> None:
        self.spec = spec
        self.envs, self.agents = envs, agents
        self.count = count = envs * agents
        """The number of streams."""
        self.observations = np.zeros(count, spec.observation.stored)
        self.action_masks = np.ones((count, spec.action_coding.options), bool)
        self.gives_action_masks = False
        """Whether the environment provides masks. This is known after the first reset."""
        self._reads_only_info_masks = False
        self.outcomes = np.zeros((3, count), bool)
        self.acted, self.terminated, self.truncated = self.outcomes
        """`acted` marks the streams that took part in the last step.

        Only their results are valid.
        """
        self.acted[:] = True
        self.lost_finals: Array | None = None
        """Marks the streams whose last step was truncated, and has no true final observation.

        It is None unless the simulator may drop those.
        """
        self.rewards = np.zeros(count)
        self.overrides: dict[int, Array] = {}
        """The action that ran, for each stream whose action the last step's `info` replaced."""
        self.was_ever_overridden = False
        self.infos: list[Mapping[str, float]] = [{}] * envs
        """The numeric entries of the last `info`, for each episode that has just ended."""
        self.episode_returns = np.zeros(envs)
        self.seats = np.zeros(count, np.int64)
        """The index in `possible_agents` of the agent that acts next in each stream."""
        self.seat_returns = self.episode_returns[:, None]
        """[envs, seats]: each agent's own return."""
        self.episode_steps = np.zeros(envs, np.int64)
        self.frames_per_s = 30.0
        """The frame rate for videos."""
        self.epsilon = 0.0
        """The probability that an action is replaced by a random one. Only evaluation sets it."""
        self._max_episode_steps = max_episode_steps
        self._rng = np.random.default_rng(0)

    def reset(self, which: Array, seeds: Sequence[int] | None = None) -> Array:
        """Resets the environments that `which` marks. `seeds` has one seed per marked environment.

        Returns a mask of the streams that now hold a first observation.
        """
        heartbeat.reach(heartbeat.Stage.STEPPING)
        if self.epsilon and seeds is not None:
            self._rng = np.random.default_rng([*seeds, 1])
        self.episode_returns[which] = 0
        self.episode_steps[which] = 0
        return self._reset(which, seeds)

    def reset_all(self, seeds: Sequence[int] | None) -> Array:
        """Resets every environment. A vector environment uses only the first seed."""
        return self.reset(np.ones(self.envs, bool), seeds)

    def step(self, actions: Array) -> Array:
        """Steps every stream, and returns a mask of the environments whose episodes ended."""
        # ALE hangs on an action that is out of range.
        count = self.action_masks.shape[1]
        if actions.ndim == 1 and np.count_nonzero((actions < 0) | (actions >= count)):
            raise ValueError(f"actions must be 0 to {count - 1}, got {actions}")
        if self.epsilon:
            is_random = self._rng.random(self.count) < self.epsilon
            actions = np.where(is_random, self.random_actions(self._rng).T, actions.T).T
        self.overrides = {}
        self._step(actions)
        return self._count_step()

    def match_masks_of(self, trained: EnvSpec) -> None:
        """Reads masks the way a stored run did. Call this before the first reset.

        Older runs read masks only from `info["action_mask"]`. If their environment puts masks
        elsewhere, their replay has none, and their policies must keep playing without them.
        """
        self._reads_only_info_masks = not trained.has_action_masks

    def random_actions(self, rng: np.random.Generator) -> Array:
        return self.spec.action_coding.random(rng, self.action_masks)

    def layers(self) -> list[Any]:
        """Returns the first environment's wrappers, outermost first, and then the environment.

        Layers that live in another process are left out.
        """
        return []

    def method(self, name: str) -> Callable[..., Any] | None:
        """Returns the first environment's method of that name, or None."""
        return None

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method of every environment, in the outermost wrapper that has it."""
        raise RefusedError(
            f"event.run.call cannot call {method!r}: an Atari id runs in ALE's vector environment, "
            "which has no such method. Define it in a --wrapper."
        )

    @abstractmethod
    def render(self) -> Array | None:
        """Returns an RGB image of the first environment, or None if it cannot render."""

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
