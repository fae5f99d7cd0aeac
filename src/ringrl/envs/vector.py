"""Adapts the vector environments of Gymnasium, EnvPool and Stable-Baselines3.

Each library and autoreset mode resets an ended episode differently. This module hides that.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ringrl.core.action_masks import MASK_KEY
from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.spaces import Array, part_name, pick
from ringrl.envs.autoreset import OverwrittenFinals, declared_mode, overwritten, wrong_mode
from ringrl.envs.executed_actions import EXECUTED_KEYS
from ringrl.envs.hosted import HostedEnvironments
from ringrl.envs.masks import INFO_KEYS, MASK_METHOD, MaskPlace, has_mask_method, mask_method
from ringrl.envs.results import (
    FINAL_OBSERVATION_KEYS,
    LARGEST_REWARD,
    as_reward,
    final_observation,
    numbers_in,
)
from ringrl.envs.tensors import device_of, on_device, on_host
from ringrl.envs.vector_infos import has_any_key, info_of, only_masks
from ringrl.envs.wrappers import attribute, attributes_of, intercepting, layers, members, owner_of

_ALL = slice(None)
_UNREPORTED_KEYS = (*FINAL_OBSERVATION_KEYS, "TimeLimit.truncated")
_ENVPOOLS_IDS = ("env_id", "players")


class VectorEnvironments(HostedEnvironments):
    is_vector = True
    _has_members = True

    def method(self, name: str) -> Callable[..., Any] | None:
        """Returns the vector environment's own method, or else that of its first member."""
        if own := super().method(name):
            return own
        if self._members:
            return getattr(owner_of(name, layers(self._members[0])), name, None)
        if not self._subprocess_members_have(name):
            return None
        only_first = {"indices": 0} if self._is_sb3 else {}
        return lambda *args: self._call_members(name, *args, **only_first)[0]

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls the vector environment's own method, or else that of each member."""
        if super().method(method) or self._call_members is None:
            super().call(method, *args, **kwargs)
        else:
            self._call_members(method, *args, **kwargs)

    def release(self) -> None:
        super().release()
        self._interceptions.close()

    def render(self) -> Array | None:
        pictures = self.first.render()
        return pictures[0] if isinstance(pictures, tuple | list) else pictures  # type: ignore[no-any-return]

    def _spaces_of(self, env: Any) -> tuple[Any, Any]:
        if hasattr(env, "env_method") and not hasattr(env, "single_observation_space"):
            return env.observation_space, env.action_space
        return attribute(env, "single_observation_space"), attribute(env, "single_action_space")

    def _size_of(self, env: Any, count: int) -> tuple[int, int]:
        return int(attribute(env, "num_envs")), 1

    def _autoreset_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP if self._is_sb3 else declared_mode(self.first)

    def _begin(self) -> None:
        env, inner = self.first, layers(self.first)[-1]
        self._is_sb3 = hasattr(env, "env_method")
        is_envpool = any(hasattr(layer, "all_env_ids") for layer in layers(env))
        self._mode = self._autoreset_mode()
        self._device: Any = None
        """The device of the environment's tensors, if its observations are tensors."""
        if is_envpool and inner.is_async:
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
        self._all_streams = np.ones(self.count, bool)
        self._has_ended = np.zeros(self.count, bool)
        self._is_ready = np.zeros(self.count, bool)
        """Marks the streams whose next episode's first observation is already known."""
        self._firsts = self.observations.copy() if self._mode == AutoresetMode.SAME_STEP else None
        self._first_masks = self.action_masks.copy()
        self._is_wrapped = env is not inner
        """A wrapper may change an idle stream's results, so they are checked only if unwrapped."""
        self._unreported_keys = _UNREPORTED_KEYS + _ENVPOOLS_IDS * is_envpool
        self._statistics_keys = {attributes_of(x).get("_stats_key", "episode") for x in layers(env)}
        """The info keys under which vector wrappers put an ended episode's statistics.

        They are in the next episode's first info, not in `final_info`.
        """

        self._members = members(env) if self._has_members else []
        call = "env_method" if self._is_sb3 else "call"
        self._call_members: Any = super().method(call) if self._has_members else None
        self._asked_masks: Any = None
        self._final_masks: dict[int, Any] = {}
        self._interceptions = contextlib.ExitStack()
        self._overwritten = OverwrittenFinals(self.spec.observation, inner)
        for i, member in enumerate(self._members if self._firsts is not None else ()):
            keep = partial(self._keep_final_results, i)
            self._interceptions.enter_context(intercepting(member, "step", keep))

    def _keep_final_results(self, i: int, results: Any) -> Any:
        """Copies a member's final results before its reset can overwrite their arrays."""
        observation, reward, *ends, info = results
        if not any(ends):
            return results
        if self._mask_place is MaskPlace.METHOD and self._member_mask_methods:
            self._final_masks[i] = copy.deepcopy(self._asked_mask(i, is_terminated=ends[0]))
        masks = {key: copy.deepcopy(info[key]) for key in INFO_KEYS.values() if key in info}
        return copy.deepcopy(observation), reward, *ends, {**info, **masks}

    # Members in subprocesses

    def _subprocess_members_have(self, name: str) -> bool:
        """Checks for an attribute safely. Reading a missing one would kill the subprocesses."""
        if self._members or self._call_members is None:
            return False
        with contextlib.suppress(AttributeError, NotImplementedError):
            if self._is_sb3:
                return bool(self.first.has_attr(name))
            return bool(self._call_members("has_wrapper_attr", name)[0])
        return False

    def _subprocess_attribute(self, name: str) -> Any:
        if not self._subprocess_members_have(name):
            return None
        values = self.first.get_attr(name, 0) if self._is_sb3 else self._call_members(name)
        return values[0] if values else None

    # Masks

    def _has_mask_method(self) -> bool:
        is_local = any(map(has_mask_method, [self.first, *self._members[:1]]))
        return is_local or self._subprocess_members_have(MASK_METHOD)

    @cached_property
    def _member_mask_methods(self) -> list[Callable[[], Any]]:
        return [] if has_mask_method(self.first) else list(map(mask_method, self._members))

    def _ask_for_mask(self, index: int) -> Any:
        if self._member_mask_methods:
            return self._member_mask_methods[index]()
        if self._asked_masks is None:
            is_own = has_mask_method(self.first)
            masks = mask_method(self.first)() if is_own else self._call_members(MASK_METHOD)
            self._asked_masks = masks.detach().cpu() if hasattr(masks, "detach") else masks
        return self._asked_masks[index]

    def _plain_masks(self, info: Any) -> Array | None:
        """Reads every stream's mask at once, if they are one array. That is many times quicker."""
        place, masks = self._mask_place, None
        if self._masks is None:
            return None
        if place is MaskPlace.OBSERVATION:
            masks = self.observations[MASK_KEY]
        elif place is MaskPlace.METHOD and has_mask_method(self.first):
            with contextlib.suppress(Exception):  # `_asked_mask` decides which errors matter.
                self._ask_for_mask(0)
            masks = self._asked_masks
        elif place in INFO_KEYS and isinstance(info, Mapping):
            is_valid = np.all(on_host(info.get(f"_{INFO_KEYS[place]}", True)))
            masks = info.get(INFO_KEYS[place]) if is_valid else None
        return self._masks.read_plain(on_host(masks), self.count)

    # The environment's own methods, which return their results as Gymnasium's vectors do

    def _call_reset(self, seed: int | None) -> tuple[Any, Any]:
        env = self.first
        if self._is_sb3:
            if seed is not None:
                env.seed(seed)
            return env.reset(), getattr(layers(env)[-1], "reset_infos", [])
        with warnings.catch_warnings():  # EnvPool keeps the seed that it was made with.
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
            return env.reset(seed=seed)  # type: ignore[no-any-return]

    def _call_reset_some(self, which: Array) -> tuple[Any, Any]:
        mask = on_device(which.copy(), self._device)
        return self.first.reset(options={"reset_mask": mask})  # type: ignore[no-any-return]

    def _call_step(self, actions: Any) -> tuple[Any, ...]:
        observations, rewards, *ends, info = self.first.step(on_device(actions, self._device))
        rewards, *ends = (np.asarray(on_host(each)).reshape(-1) for each in (rewards, *ends))
        if self._is_sb3:
            cut = np.array([each.get("TimeLimit.truncated", False) for each in info], bool)
            ends = [ends[0] & ~cut, ends[0] & cut]
        if self._device is not None:
            observations = on_host(observations)
            # An info is split by environment at an episode's end, which is slow on a device.
            info = on_host(info) if any(each.any() for each in ends) else info
        return observations, rewards, *ends, info

    # Stepping

    def _reset(self, which: Array, seeds: Sequence[int] | None) -> Array:
        # Only evaluation cuts an episode short. With autoreset, that needs a reset of all members.
        is_cut = np.count_nonzero(which > self._has_ended) and self._mode != AutoresetMode.DISABLED
        if is_cut or seeds is not None:
            return self._reset_all(None if seeds is None else seeds[0])
        if self._mode == AutoresetMode.DISABLED:
            return self._reset_some(which) if which.any() else which
        begun, self._is_ready = self._is_ready, np.zeros(self.count, bool)
        if self._firsts is not None:
            self.observations[begun] = self._firsts[begun]
            self.action_masks[begun] = self._first_masks[begun]
            self._store.check_values()
        return begun

    def _reset_some(self, which: Array) -> Array:
        others = self.observations[~which]
        observations, info = self._call_reset_some(which)
        self._store_results(observations, info, is_first=which, streams=which)
        if not self._is_wrapped and (self.observations[~which] != others).any():
            raise wrong_mode(self._mode, "reset() changed environments outside its 'reset_mask'")
        self.observations[~which] = others
        self._store.check_values()
        return which

    def _reset_all(self, seed: int | None) -> Array:
        observations, info = self._call_reset(seed)
        self._device = device_of(observations)
        self._store_results(observations, info, is_first=self._all_streams)
        self._store.check_values()
        self._has_ended[:] = self._is_ready[:] = False
        self.episode_returns[:] = self.episode_steps[:] = 0
        return np.ones(self.count, bool)

    def _step(self, actions: Array) -> None:
        results = self._call_step(self.spec.action.unpack(self._env_actions(actions)))
        observations, self.rewards[:], self.terminated[:], self.truncated[:], info = results
        if np.count_nonzero(np.abs(self.rewards) <= LARGEST_REWARD) < self.count:
            list(map(as_reward, self.rewards.tolist()))
        if self.has_stream_episodes:
            self._mark_idle(self._has_ended)
        self._has_ended = ended = self.terminated | self.truncated
        if len(info) and has_any_key(info, EXECUTED_KEYS):
            for i in np.flatnonzero(self.acted).tolist():
                own = info_of(info, i, self.count)
                self._store_override(i, (ended[i] and own.get("final_info")) or own, actions)
        if self._firsts is not None and ended.any():
            self._store_episode_ends(observations, info, ended)
        else:
            self._store_results(observations, info, is_first=self._is_ready)
            limit = self._max_episode_steps
            is_last = ended | (self.episode_steps + 1 >= limit) if limit else ended
            for i in np.flatnonzero(is_last).tolist() if len(info) else ():
                last = info_of(info, i, self.count)
                self._require_no_reset_yet(i, last)
                self._report(i, last)
        self._check_step()

    def _mark_idle(self, idle: Array) -> None:
        """Marks the streams whose step only performed a next-step autoreset."""
        self._is_ready = idle
        np.logical_not(idle, out=self.acted)
        if not np.count_nonzero(idle):
            return
        if np.count_nonzero(self.outcomes[1:, idle]):
            raise wrong_mode(self._mode, "a step that should only reset ended an episode")
        if not self._is_wrapped and np.count_nonzero(self.rewards[idle]):
            raise wrong_mode(self._mode, "a step that should only reset paid a reward")
        self.rewards[idle] = 0

    def _store_results(
        self, observations: Any, info: Any, is_first: Array, streams: Any = None
    ) -> None:
        """Stores all observations, and the masks of `streams`, which defaults to every stream."""
        self._store.put(_ALL, observations)
        self._asked_masks = None
        masks = only_masks(info, INFO_KEYS.values(), self.count) if len(info) else info
        if streams is None and (plain := self._plain_masks(masks)) is not None:
            self.action_masks[:] = plain
        elif len(masks) or self.gives_action_masks or not self._has_looked_for_masks:
            for i in np.flatnonzero(self._all_streams if streams is None else streams).tolist():
                self._store_mask(i, info_of(masks, i, self.count), is_first[i])

    def _require_no_reset_yet(self, i: int, info: Mapping[str, Any]) -> None:
        if (final := final_observation(info)) is not None:
            returned = self.observations[i].tobytes()
            self._store.put(i, final)
            if self.observations[i].tobytes() != returned:
                raise wrong_mode(self._mode, "its info has a final observation, as in SAME_STEP")

    def _report(self, i: int, info: Mapping[str, Any]) -> None:
        self.infos[i] = numbers_in(
            {k: v for k, v in info.items() if k not in self._unreported_keys}
        )

    # Same-step autoreset

    def _store_episode_ends(self, observations: Any, info: Any, ended: Array) -> None:
        """Stores the final observations and masks, and sets aside the next episodes' first ones."""
        assert self._firsts is not None
        is_judged = not self._members and self._overwritten.is_undecided
        before = self.observations.copy() if is_judged else None
        present = info
        if self._is_sb3:
            firsts = getattr(layers(self.first)[-1], "reset_infos", [{}] * self.count)
            present = [firsts[i] if ended[i] else info[i] for i in range(self.count)]
        self._store_results(observations, present, is_first=ended)
        self._is_ready = ended.copy()
        self._firsts[ended] = self.observations[ended]
        self._first_masks[ended] = self.action_masks[ended]
        for i in np.flatnonzero(ended).tolist():
            own = info_of(info, i, self.count)
            self._store.put(i, final := self._final_in(own))
            if before is not None:
                self._require_separate_buffer(final, observations)
                seen = before[i], self.observations[i], self._firsts[i]
                self._overwritten.judge(*seen, self.terminated[i])
            if isinstance(last := own.get("final_info"), Mapping):
                self._store_final_mask(i, last)
                self._report(i, {**last, **{k: own[k] for k in self._statistics_keys & own.keys()}})
            else:
                self._store_final_mask(i, own if self._is_sb3 else {})
                self._report(i, own)

    def _final_in(self, info: Mapping[str, Any]) -> Any:
        if (final := final_observation(info)) is None:
            key = "terminal_observation" if self._is_sb3 else "final_obs"
            raise RingrlError(
                f"The vector environment ended an episode with no info[{key!r}], so its final "
                "observation is lost. Give it there, or correct metadata['autoreset_mode']."
            )
        return final

    def _require_separate_buffer(self, final: Any, observations: Any) -> None:
        for path, _ in self.spec.observation.leaves():
            parts = pick(final, path), pick(observations, path)
            if all(isinstance(part, np.ndarray) for part in parts) and np.shares_memory(*parts):
                raise overwritten(part_name(path))

    def _store_final_mask(self, i: int, info: Mapping[str, Any]) -> None:
        if self._masks is None or self._mask_place is not MaskPlace.METHOD:
            self._store_mask(i, info, is_first=False)
        elif i in self._final_masks or self.terminated[i] or MASK_KEY in info:
            self.action_masks[i] = self._masks.read(self._final_masks.pop(i, info.get(MASK_KEY)))
        else:
            raise RingrlError(
                "The vector environment reset a truncated episode before action_masks() could be "
                "asked for its last mask, which the target needs. Give the mask in "
                "info['action_mask'], or use DummyVecEnv or SyncVectorEnv with more --actors."
            )
