"""A vector environment: Gymnasium's in each autoreset mode, EnvPool's, or Stable-Baselines3's.

Each resets an ended episode in its own way, which this hides:

    disabled    when it is asked to
    same step   at once. It returns the new observation, and has the final one in its info
    next step   in the step after, whose action it ignores. The stream sits that step out
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.spaces import Array
from ringrl.envs.hosted import HostedEnvironments
from ringrl.envs.results import LARGEST_REWARD, as_reward, numbers_in
from ringrl.envs.wrappers import layers

_ALL = slice(None)


class VectorEnvironments(HostedEnvironments):
    is_vector = True

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """The vector environment's own method, or else that of each environment in it."""
        forward = self.method("env_method" if self._is_sb3 else "call")
        if self.method(method) or forward is None:
            super().call(method, *args, **kwargs)
        else:
            forward(method, *args, **kwargs)

    def render(self) -> Array | None:
        pictures = self.first.render()
        return pictures[0] if isinstance(pictures, tuple | list) else pictures  # type: ignore[no-any-return]

    def _spaces_of(self, env: Any) -> tuple[Any, Any]:
        if hasattr(env, "single_observation_space"):
            return env.single_observation_space, env.single_action_space
        return env.observation_space, env.action_space

    def _size_of(self, env: Any, count: int) -> tuple[int, int]:
        return int(env.num_envs), 1

    def _begin(self) -> None:
        env = self.first
        self._is_sb3 = hasattr(env, "env_method")
        self._is_envpool = any(hasattr(layer, "all_env_ids") for layer in layers(env))
        self._mode = AutoresetMode.SAME_STEP if self._is_sb3 else _declared_mode(env)
        if self._is_envpool and layers(env)[-1].is_async:
            raise RefusedError(
                "This EnvPool is asynchronous, but an actor steps all its environments together. "
                "Leave out batch_size, and pass --actors for more at once."
            )
        if self._max_episode_steps and self._mode != AutoresetMode.DISABLED:
            raise RefusedError(
                "--max-episode-steps cannot cut one episode of a vector environment that resets "
                "itself. Give that environment the limit, as its own max_episode_steps."
            )
        self.has_stream_episodes = self._mode == AutoresetMode.NEXT_STEP
        self._has_ended = np.zeros(self.count, bool)
        self._is_ready = np.zeros(self.count, bool)
        """Whether the next episode's first observation is known."""
        self._firsts = self.observations.copy() if self._mode == AutoresetMode.SAME_STEP else None
        self._first_masks = self.action_masks.copy()

    def _reset(self, which: Array, seeds: Sequence[int] | None) -> Array:
        # Only evaluation cuts an episode short, and then there is no way but to reset them all.
        is_cut = (which > self._has_ended).any() and self._mode != AutoresetMode.DISABLED
        if is_cut or seeds is not None:
            return self._reset_all(None if seeds is None else seeds[0])
        if self._mode == AutoresetMode.DISABLED:
            observations, info = self.first.reset(options={"reset_mask": which.copy()})
            self._take(observations, info, is_first=True)
            self._store.check_values()
            return which
        begun, self._is_ready = self._is_ready, np.zeros(self.count, bool)
        if self._firsts is not None:
            self.observations[begun] = self._firsts[begun]
            self.action_masks[begun] = self._first_masks[begun]
            self._store.check_values()
        return begun

    def _reset_all(self, seed: int | None) -> Array:
        env = self.first
        if self._is_sb3:
            if seed is not None:
                env.seed(seed)
            observations, info = env.reset(), getattr(layers(env)[-1], "reset_infos", [])
        else:
            with warnings.catch_warnings():  # the seed that it was made with stands
                warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
                observations, info = env.reset(seed=seed)
        self._take(observations, info, is_first=True)
        self._store.check_values()
        self._warn_of_unread_mask(observations, info if isinstance(info, Mapping) else {})
        self._has_ended[:] = self._is_ready[:] = False
        self.episode_returns[:] = self.episode_steps[:] = 0
        return np.ones(self.count, bool)

    def _step(self, actions: Array) -> None:
        observations, rewards, *ends, info = self.first.step(
            self.spec.action.unpack(self._env_actions(actions))
        )
        if self._is_sb3:
            cut = np.array([each.get("TimeLimit.truncated", False) for each in info], bool)
            ends = [ends[0] & ~cut, ends[0] & cut]
        self.terminated[:], self.truncated[:] = map(_as_array, ends)
        self.rewards[:] = _as_array(rewards)
        if not np.abs(self.rewards).max() <= LARGEST_REWARD:
            list(map(as_reward, self.rewards.tolist()))
        self._take(observations, info, is_first=False)
        if self.has_stream_episodes:
            self._is_ready, idle = self._has_ended, self._has_ended
            np.logical_not(idle, out=self.acted)
            self.rewards[idle] = self.terminated[idle] = self.truncated[idle] = 0
        self._has_ended = ended = self.terminated | self.truncated
        if self._firsts is not None:
            self._is_ready = ended.copy()
            self._firsts[ended] = self.observations[ended]
            self._first_masks[ended] = self.action_masks[ended]
        limit = self._max_episode_steps
        is_last = ended | (self.episode_steps + 1 >= limit) if limit else ended
        for i in np.flatnonzero(is_last).tolist() if len(info) or self._firsts is not None else ():
            last = _info_of(info, i)
            self.infos[i] = numbers_in(last if self._firsts is None else self._take_final(i, last))
        self._check_step()

    def _take(self, observations: Any, info: Any, is_first: bool) -> None:
        self._store.put(_ALL, observations)
        has_masks = "action_mask" in (info if isinstance(info, Mapping) else [*info, {}][0])
        for i in range(self.count) if has_masks else ():
            # After a partial reset, the others' masks stand.
            if "action_mask" in (own := _info_of(info, i)) or not is_first:
                self._store_mask(i, own, is_first)

    def _take_final(self, i: int, info: dict[str, Any]) -> Mapping[str, Any]:
        """Puts an ended episode's last observation and mask in place, and gives its last info."""
        key = "terminal_observation" if self._is_sb3 else "final_obs"
        if key not in info:
            raise RingrlError(
                f"The vector environment ended an episode with no info[{key!r}], so its final "
                "observation is lost. Give it there, or correct metadata['autoreset_mode']."
            )
        self._store.put(i, info.pop(key))
        if self._is_sb3:
            info.pop("TimeLimit.truncated", None)
            if self._masks and self.gives_action_masks:
                first = layers(self.first)[-1].reset_infos[i]
                self._first_masks[i] = self._masks.read(first.get("action_mask"))
            return info
        last: Mapping[str, Any] = info.get("final_info", {})
        self._store_mask(i, last, is_first=False)
        return last


def _declared_mode(env: Any) -> AutoresetMode:
    try:
        return AutoresetMode(env.metadata["autoreset_mode"])
    except (AttributeError, KeyError, ValueError):
        raise RefusedError(
            f"The vector environment, a {type(env).__name__}, does not say when it resets an ended "
            "episode. Set its metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        ) from None


def _as_array(values: Any) -> Array:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values).reshape(-1)


def _info_of(info: Any, i: int) -> dict[str, Any]:
    """Gymnasium keeps an array for each key, and under "_key" which of its entries are real."""
    if not isinstance(info, Mapping):
        return dict(info[i])
    own = {}
    for key, values in info.items():
        if str(key)[:1] != "_" and (f"_{key}" not in info or info[f"_{key}"][i]):
            if isinstance(values, Mapping):
                own[key] = _info_of(values, i)
            elif np.ndim(values):
                own[key] = values[i]
    return own
