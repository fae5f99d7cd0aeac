"""Adapts batched simulators that are not Gymnasium's vectors: Isaac Lab, ManiSkill and PufferLib.

Each is recognised by its attributes, so a simulator that copies its conventions works too.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.spaces import Array, map_parts
from ringrl.envs.autoreset import declared_mode
from ringrl.envs.results import final_observation
from ringrl.envs.tensors import on_device
from ringrl.envs.vector import VectorEnvironments
from ringrl.envs.wrappers import attribute, layers

_MOST_LOST_REWARDS = 10
"""A sparse task may pay in an episode's last step by chance, but not this often and never else."""


def simulator_kind(env: Any) -> type[VectorEnvironments] | None:
    """Returns the adapter for one of these simulators, or None for any other environment."""
    inner = layers(env)[-1]
    if hasattr(env, "single_observation_space") and hasattr(env, "num_agents"):
        return PufferEnvironments if not _declares_mode(env) else None
    if not (hasattr(inner, "single_observation_space") and hasattr(inner, "num_envs")):
        return None
    if hasattr(inner, "auto_reset") and hasattr(inner, "base_env"):
        return ManiSkillEnvironments
    if not isinstance(inner, gymnasium.Env) or not _is_still_batched(env, inner):
        return None
    if getattr(inner, "is_vector_env", False):
        return IsaacEnvironments
    if hasattr(inner, "elapsed_steps"):
        return ManiSkillEnvironments
    is_isaac = hasattr(inner, "device") and not _declares_mode(env)
    return IsaacEnvironments if is_isaac else VectorEnvironments


def _declares_mode(env: Any) -> bool:
    return "autoreset_mode" in (getattr(env, "metadata", None) or ())


def _is_still_batched(env: Any, inner: Any) -> bool:
    """A wrapper may present a batch of one as a single environment, without the leading axis."""
    if env is inner or inner.num_envs > 1:
        return True
    space = env.observation_space
    while isinstance(space, gymnasium.spaces.Dict):
        space = next(iter(space.values()))
    shape: tuple[int, ...] = space.shape or ()
    return len(shape) > 1 and shape[0] == 1


class _Simulator(VectorEnvironments):
    """One object that simulates every environment, and has no members to look into."""

    _has_members = False


class ResettingSimulator(_Simulator):
    """A simulator that resets in the step that ends an episode, and may drop the final observation.

    No target reads that observation after a termination, so the one before it is a placeholder.
    After a truncation a target would, so the step is marked in `lost_finals` and is not stored.
    """

    _how_to_keep_finals = "Give it in info['final_obs']."

    def _begin(self) -> None:
        super()._begin()
        self.lost_finals = None if self._firsts is None else np.zeros(self.count, bool)
        self._lost_rewards = self._kept_rewards = 0

    def _call_step(self, actions: Any) -> tuple[Any, ...]:
        *results, info = super()._call_step(actions)
        _, rewards, terminated, truncated = results
        info = info if isinstance(info, Mapping) else {}  # PufferLib's lists are aggregates.
        if (lost := self.lost_finals) is None:
            return *results, info
        lost[:] = False
        if (terminated.any() or truncated.any()) and final_observation(info) is None:
            info = {**info, "final_obs": self.observations.copy()}
            lost[:] = truncated > terminated
        is_paid = rewards != 0
        self._require_stored_rewards(int(is_paid[lost].sum()), int(is_paid.sum()))
        return *results, info

    def _require_stored_rewards(self, lost: int, paid: int) -> None:
        self._lost_rewards += lost
        self._kept_rewards += paid - lost
        if self._lost_rewards > max(self._kept_rewards, _MOST_LOST_REWARDS):
            raise RingrlError(
                "The simulator pays most of its rewards at the time limit, but gives no final "
                f"observation there, so those steps cannot be stored. {self._how_to_keep_finals} "
                "If nothing follows such a step, report it as terminated."
            )


class IsaacEnvironments(ResettingSimulator):
    """Isaac Lab's environments, which are each a `gymnasium.Env` with `num_envs` copies."""

    _how_to_keep_finals = "From Isaac Lab 3.0 on, set cfg.compute_final_obs = True."

    def _spaces_of(self, env: Any) -> tuple[Any, Any]:
        observations, actions = super()._spaces_of(env)
        batched = getattr(env, "action_space", None)
        is_box = isinstance(actions, Box) and not hasattr(env, "single_action_space")
        if is_box and isinstance(batched, Box) and batched.shape[1:] == actions.shape:
            actions = Box(batched.low[0], batched.high[0])  # A wrapper may have changed the bounds.
        if isinstance(actions, Box) and not actions.is_bounded():
            # Isaac Lab declares no bounds, and its tasks scale actions of about this size.
            is_open = ~(actions.bounded_below | actions.bounded_above)
            low, high = np.where(is_open, -1, actions.low), np.where(is_open, 1, actions.high)
            actions = Box(low, high)
        return observations, actions

    def _autoreset_mode(self) -> AutoresetMode:
        return declared_mode(self.first) if _declares_mode(self.first) else AutoresetMode.SAME_STEP


class ManiSkillEnvironments(_Simulator):
    """ManiSkill's environments, which reset only on request unless a ManiSkillVectorEnv does it."""

    def _autoreset_mode(self) -> AutoresetMode:
        # The metadata is shared by the whole class, and every ManiSkillVectorEnv overwrites it.
        is_automatic = attribute(self.first, "auto_reset")
        return AutoresetMode.SAME_STEP if is_automatic else AutoresetMode.DISABLED

    def _call_reset_some(self, which: Array) -> tuple[Any, Any]:
        indices = on_device(np.flatnonzero(which), self._device)
        return self.first.reset(options={"env_idx": indices})  # type: ignore[no-any-return]


class PufferEnvironments(ResettingSimulator):
    """PufferLib's environments and its vectors of them. Each of `num_agents` is one stream."""

    def _size_of(self, env: Any, count: int) -> tuple[int, int]:
        if getattr(env, "agents_per_batch", env.num_agents) != env.num_agents:
            raise RefusedError(
                "This PufferLib vector is asynchronous, but an actor steps all its environments "
                "together. Leave out batch_size, and pass --actors for more at once."
            )
        return int(env.num_agents), 1

    def _autoreset_mode(self) -> AutoresetMode:
        env = self.first
        if not getattr(env, "emulated", False):
            return AutoresetMode.SAME_STEP
        driver = getattr(env, "driver_env", env)
        if hasattr(driver, "possible_agents"):
            raise RefusedError(
                "PufferLib pads the agents that have left a PettingZoo environment. Give --env the "
                "PettingZoo environment itself."
            )
        return AutoresetMode.DISABLED if driver is env else AutoresetMode.NEXT_STEP

    def _call_reset(self, seed: int | None) -> tuple[Any, Any]:
        # The environments that are written in C need a seed at every reset.
        self._last_seed: int = (self._last_seed + self.count) % 2**30 if seed is None else seed
        return self.first.reset(seed=self._last_seed)[0], {}

    def _call_reset_some(self, which: Array) -> tuple[Any, Any]:
        return self.first.reset()[0], {}

    def _call_step(self, actions: Any) -> tuple[Any, ...]:
        results = super()._call_step(map_parts(_narrowed, actions))
        if not np.all(getattr(self.first, "masks", True)):
            raise RingrlError(
                "This PufferLib environment masks out some agents, whose steps would be stored as "
                "real. Give it PettingZoo's parallel interface, where agents may come and go."
            )
        return results


def _narrowed(actions: Any) -> Any:
    return actions.astype(np.int32) if getattr(actions, "dtype", None) == np.int64 else actions
