"""Gymnasium environments, with what they return checked against what they declare."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ringrl import pulse
from ringrl.actors.vector import Environments
from ringrl.errors import RefusedError, RingrlError
from ringrl.specs import Array, ArraySpec, EnvSpec

GymEnv = gymnasium.Env[Any, Any]

_LARGEST_REWARD = float(np.finfo(np.float32).max)


class GymEnvironments(Environments):
    def __init__(
        self, make: Callable[[], GymEnv], count: int, max_episode_steps: int | None
    ) -> None:
        self._envs = [make()]
        spec = _spec_of(self._envs[0])
        for _ in range(count - 1):
            pulse.beat()
            self._envs.append(make())
        self._first_action = int(self._envs[0].action_space.start)  # type: ignore[attr-defined]
        super().__init__(spec, count, max_episode_steps)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _reset(self, which: Array, seeds: Sequence[int] | None) -> None:
        for n, i in enumerate(np.flatnonzero(which).tolist()):
            pulse.beat()
            result = self._envs[i].reset(seed=None if seeds is None else seeds[n])
            self._store_observation(i, _unpack(result, "reset", "observation", "info")[0])
        self._check_finite()

    def _step(self, actions: Array) -> None:
        for i, action in enumerate(actions.tolist()):
            pulse.beat()
            result = self._envs[i].step(action + self._first_action)
            observation, reward, self.terminated[i], self.truncated[i], _ = _unpack(
                result, "step", "observation", "reward", "terminated", "truncated", "info"
            )
            self._store_observation(i, observation)
            self.rewards[i] = _as_reward(reward)
        self._check_finite()

    def _store_observation(self, index: int, observation: object) -> None:
        declared = self.spec.observation
        try:
            came = np.asarray(observation)
        except ValueError:
            raise RingrlError(
                f"The environment's observation space declares the shape {declared.shape}, but it "
                f"returned a {type(observation).__name__} whose items differ in shape."
            ) from None
        fits = came.shape == declared.shape or came.size == self.observations[index].size == 1
        if fits and came.dtype.kind in "biuf":
            self.observations[index] = came.reshape(declared.shape)
            # Rounding to a narrower float is expected. Losing a fraction or wrapping is not.
            if (
                came.dtype == self.observations.dtype
                or self.observations.dtype.kind == "f"
                or (self.observations[index] == came).all()
            ):
                return
        values = f" from {came.min()} to {came.max()}" if fits and came.dtype.kind in "iuf" else ""
        raise RingrlError(
            f"The environment's observation space declares {declared.dtype} of shape "
            f"{declared.shape}, but it returned {came.dtype} of shape {came.shape}{values}. "
            "Correct the space or the observation."
        )

    def _check_finite(self) -> None:
        if self.observations.dtype.kind == "f" and not np.isfinite(self.observations).all():
            raise RingrlError("The environment returned an observation with NaN or infinity in it.")


def _unpack(result: Any, method: str, *names: str) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise RingrlError(
            f"The environment's {method}() must return ({', '.join(names)}), as in Gymnasium."
        )
    return result


def _as_reward(reward: Any) -> float:
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        if abs(number) <= _LARGEST_REWARD:
            return number
    except (TypeError, ValueError):
        pass
    raise RingrlError(f"The environment returned the reward {reward!r}, not one finite number.")


def _spec_of(env: GymEnv) -> EnvSpec:
    observations = getattr(env, "observation_space", None)
    actions = getattr(env, "action_space", None)
    if not isinstance(observations, spaces.Box):
        raise RefusedError(
            f"The observation space is {observations}, but ringrl needs a gymnasium.spaces.Box. "
            "Give --env a factory that wraps it in gymnasium.wrappers.FlattenObservation."
        )
    if not isinstance(actions, spaces.Discrete):
        wrapper = "gymnasium.wrappers.DiscretizeAction"
        raise RefusedError(
            f"The action space is {actions}, but ringrl's only agent, dqn, needs a Discrete one. "
            f"Continuous actions call for sac, which is not built yet, or for {wrapper}."
        )
    registered = getattr(env, "spec", None)
    solved = getattr(registered, "reward_threshold", None)
    return EnvSpec(
        observation=ArraySpec(
            tuple(map(int, observations.shape)), np.dtype(observations.dtype).name
        ),
        action_count=int(actions.n),
        solved_return=None if solved is None else float(solved),
    )
