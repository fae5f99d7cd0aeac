"""Calls a Gymnasium or old-gym environment, and returns results in Gymnasium's format."""

from collections.abc import Mapping
from typing import Any

from ringrl.core.errors import RingrlError
from ringrl.core.user_code.loading import parameters_of
from ringrl.envs.tensors import device_of, on_device


class GymCalls:
    def __init__(self, env: Any) -> None:
        self.env = env
        self._action_space = env.action_space
        self._device: Any = None
        # Old wrappers forward any keyword, so only the innermost `reset` shows if `seed` is taken.
        innermost = parameters_of(getattr(env, "unwrapped", env).reset)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in innermost.values())
        self._takes_seed = "seed" in innermost or takes_any
        parts = getattr(env.observation_space, "spaces", None)
        self._looks_like_a_pair = (
            isinstance(parts, tuple) and len(parts) == 2 and type(parts[1]).__name__ == "Dict"
        )

    def has_new_action_space(self) -> bool:
        before, self._action_space = self._action_space, self.env.action_space
        return self._action_space is not before and self._action_space != before

    def reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        if seed is not None and not self._takes_seed and hasattr(self.env, "seed"):
            self.env.seed(seed)
        result = self.env.reset(seed=seed) if self._takes_seed else self.env.reset()
        if self._looks_like_a_pair and not self._takes_seed:
            result = result, {}
        match result:
            case (observation, Mapping() | None as info):
                pass
            case observation:
                info = None
        self._device = device_of(observation)
        return observation, info or {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Mapping[str, Any]]:
        match self.env.step(on_device(action, self._device)):
            case (observation, reward, terminated, truncated, info):
                return observation, reward, terminated, truncated, info or {}
            case (observation, reward, done, Mapping() | None as info):
                truncated = bool(done and info and info.get("TimeLimit.truncated"))
                return observation, reward, done and not truncated, truncated, info or {}
        raise RingrlError(
            "The environment's step() must return (observation, reward, terminated, truncated, "
            "info), or the old gym's (observation, reward, done, info)."
        )
