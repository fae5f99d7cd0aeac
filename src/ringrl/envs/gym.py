"""Steps a list of Gymnasium or old-gym environments one after another."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array
from ringrl.core.system import heartbeat
from ringrl.envs.gym_calls import GymCalls
from ringrl.envs.hosted import HostedEnvironments
from ringrl.envs.masks import mask_method
from ringrl.envs.results import as_reward, final_observation, numbers_in


class GymEnvironments(HostedEnvironments):
    def time_calls(self, timing: Callable[..., Callable[[Any], Any]]) -> None:
        """Wraps each environment's own `step` and `reset` in `timing(call, is_step=...)`."""
        for calls in self._envs:
            timed = timing(calls.step, is_step=True), timing(calls.reset, is_step=False)
            calls.step, calls.reset = timed  # type: ignore[method-assign,assignment]

    def _spaces_of(self, env: Any) -> tuple[Any, Any]:
        for name in ("observation_space", "action_space", "reset", "step"):
            if not hasattr(env, name):
                raise RefusedError(
                    f"The environment is a {type(env).__name__}, which has no {name}."
                )
        return env.observation_space, env.action_space

    def _begin(self) -> None:
        self._envs = list(map(GymCalls, self._made))

    @cached_property
    def _mask_methods(self) -> list[Callable[[], Any]]:
        return list(map(mask_method, self._made))

    def _ask_for_mask(self, index: int) -> Any:
        return self._mask_methods[index]()

    def _reset(self, which: Array, seeds: Sequence[int] | None) -> Array:
        for n, i in enumerate(np.flatnonzero(which).tolist()):
            heartbeat.beat()
            calls = self._envs[i]
            observation, info = calls.reset(None if seeds is None else seeds[n])
            if calls.has_new_action_space():
                self._require_same_spaces(calls.env, "The environment changed its spaces in reset")
            self._store.put(i, observation)
            self._store_mask(i, info, is_first=True)
            self.infos[i] = {}
        self._store.check_values()
        return which

    def _step(self, actions: Array) -> None:
        limit = self._max_episode_steps
        for i, action in enumerate(self._each_action(actions)):
            heartbeat.beat()
            observation, reward, terminated, truncated, info = self._envs[i].step(action)
            self.terminated[i], self.truncated[i] = terminated, truncated
            if info and (terminated or truncated):
                # An environment that resets itself has returned the next episode's observation.
                observation = final_observation(info, observation)
            self._store.put(i, observation)
            self._store_mask(i, info, is_first=False)
            self.rewards[i] = as_reward(reward)
            if info:
                self._store_override(i, info, actions)
            # Read the info now, since the next environment may reuse the same dict.
            if info and (terminated or truncated or (limit and self.episode_steps[i] + 1 >= limit)):
                self.infos[i] = numbers_in(info)
        self._check_step()
