"""The base class for environments that users' Python code makes, whatever their interface.

It checks what the environments return against the spaces that they declare.
"""

import contextlib
import warnings
import weakref
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled

from ringrl.core.action_masks import MASK_KEY, MaskReader
from ringrl.core.errors import RefusedError, RingrlError, RingrlWarning, unknown_name
from ringrl.core.gym_spaces import read_action_space, read_observation_space
from ringrl.core.spaces import Array
from ringrl.core.specs import EnvSpec, first_difference
from ringrl.core.system import heartbeat
from ringrl.core.user_code.environment_index import making
from ringrl.envs.batched import Environments
from ringrl.envs.executed_actions import EXECUTED_KEYS, overriding_action
from ringrl.envs.masks import INFO_KEYS, MaskPlace, has_mask_method
from ringrl.envs.observations import ObservationStore
from ringrl.envs.running_statistics import StatisticsWatch
from ringrl.envs.wrappers import layers, layers_to_first_member, require_unshared, stepped_objects

_open: "weakref.WeakSet[HostedEnvironments]" = weakref.WeakSet()


class HostedEnvironments(Environments):
    def __init__(
        self,
        make: Callable[[], Any],
        count: int,
        max_episode_steps: int | None,
        first_index: int = 0,
        frame_stack: int = 1,
    ) -> None:
        self._made: list[Any] = []
        self._is_closed = False
        self._stepped: dict[int, Any] = {}
        shared = None
        for index in range(first_index, first_index + (1 if self.is_vector else count)):
            heartbeat.beat()
            with making(index):
                env = make()
            stepped = stepped_objects(env)
            for batch in (self, *_open):
                shared = require_unshared(stepped, batch._stepped) or shared
            self._stepped |= stepped
            if not self._made:
                spec, (envs, agents) = self._spec_of(env, frame_stack), self._size_of(env, count)
                super().__init__(spec, envs, max_episode_steps, agents)
            else:
                self._require_same_spaces(env, f"Environment {index} differs from the first")
            self._made.append(env)
        self.shared_simulator = shared
        self.frames_per_s = getattr(env, "metadata", {}).get("render_fps") or self.frames_per_s
        self._store = ObservationStore(spec.observation, self.observations)
        self._masks: MaskReader | None = None
        self._mask_place: MaskPlace | None = None
        self._has_looked_for_masks = False
        self._watch: StatisticsWatch | None = None
        self._has_action_table = spec.action_coding.is_one_choice
        if self._has_action_table:
            self._actions = spec.env_actions(np.arange(spec.action_count))
        self._begin()
        self._watch = StatisticsWatch(self.first, self._subprocess_attribute)
        _open.add(self)

    @property
    def first(self) -> Any:
        return self._made[0]

    def layers(self) -> list[Any]:
        return layers_to_first_member(self.first)

    def method(self, name: str) -> Callable[..., Any] | None:
        found = (getattr(layer, name, None) for layer in layers(self.first))
        return next(filter(callable, found), None)

    def has_masks_before_reset(self) -> bool:
        """Whether the space or a method shows that there are masks. One in `info` shows later."""
        is_declared = MASK_KEY in self.spec.observation.parts or self._has_mask_method()
        return is_declared and not self.spec.is_continuous

    def take_statistics_watch(self) -> StatisticsWatch:
        """Hands over the watch to a caller that checks it, which suppresses the first warning."""
        watch, self._watch = self._watch, None
        assert watch is not None
        return watch

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        for env in self._made:
            heartbeat.beat()
            found = layers(env)
            owner = next((layer for layer in found if hasattr(layer, method)), None)
            if not callable(bound := getattr(owner, method, None)):
                names = {name for layer in found for name in dir(type(layer)) if name[0] != "_"}
                unknown = unknown_name("method", method, names)
                raise RefusedError(f"event.run.call cannot call the environment. {unknown}")
            bound(*args, **kwargs)

    def render(self) -> Array | None:
        env = self.first
        try:
            is_old = "render.modes" in getattr(env, "metadata", {})
            picture = env.render(mode="rgb_array") if is_old else env.render()
        except (AttributeError, NotImplementedError):
            return None
        except DependencyNotInstalled as error:
            raise ImportError(error) from None
        return picture if isinstance(picture, np.ndarray) else None

    def release(self) -> None:
        """Stops tracking the environments without closing them, so their owner can reuse them."""
        _open.discard(self)

    def close(self) -> None:
        self.release()
        was_closed, self._is_closed = self._is_closed, True
        for env in () if was_closed else self._made:
            if hasattr(env, "close"):
                env.close()

    @abstractmethod
    def _spaces_of(self, env: Any) -> tuple[Any, Any]:
        """Returns one stream's observation space and action space."""

    def _size_of(self, env: Any, count: int) -> tuple[int, int]:
        """Returns the number of environments, and the number of agents in each."""
        return count, 1

    @abstractmethod
    def _begin(self) -> None:
        """Sets up the subclass's state, after the environments have been made."""

    def _subprocess_attribute(self, name: str) -> Any:
        """Returns an attribute of a vector's first member if it is in a subprocess, or None."""
        return None

    def _spec_of(self, env: Any, frame_stack: int) -> EnvSpec:
        observations, actions = self._spaces_of(env)
        return EnvSpec(
            observation=read_observation_space(observations),
            action=read_action_space(actions),
            frame_stack=frame_stack,
        )

    def _env_actions(self, chosen: Array) -> Array:
        return self._actions[chosen] if self._has_action_table else self.spec.env_actions(chosen)

    def _each_action(self, chosen: Array) -> Any:
        """Returns one action per stream, in the form that a single environment takes."""
        actions, space = self._env_actions(chosen), self.spec.action
        if space.parts:
            return list(map(space.unpack, actions))
        return actions.tolist() if actions.ndim == 1 else actions

    def _store_override(self, index: int, info: Mapping[str, Any], chosen: Array) -> None:
        """`chosen` has every stream's action, in the policy's form."""
        if EXECUTED_KEYS.isdisjoint(info):
            return
        if (action := overriding_action(info, chosen[index], self.spec)) is not None:
            self.overrides[index], self.was_ever_overridden = action, True

    def _check_step(self) -> None:
        self._store.check_values()
        if self._watch:
            self._watch.warn_of_normalizers()
            self._watch = None

    def _store_mask(self, index: int, info: Mapping[str, Any], is_first: bool) -> None:
        """Stores a stream's mask. Call it after storing the observation and `terminated`."""
        if self._mask_place is None and (is_first or MASK_KEY in info):
            self._find_masks(info, is_first)
        if self._masks is None or self._mask_place is None:
            return
        if self._mask_place is MaskPlace.OBSERVATION:
            self.action_masks[index] = self._masks.read_observation(self.observations[index])
        elif self._mask_place is MaskPlace.METHOD:
            is_over = not is_first and self.terminated[index]
            self.action_masks[index] = self._masks.read(self._asked_mask(index, is_over))
        else:
            self.action_masks[index] = self._masks.read(info.get(INFO_KEYS[self._mask_place]))

    def _asked_mask(self, index: int, is_terminated: bool) -> Any:
        """Calls `action_masks()`.

        Errors are ignored in a terminal state, where sb3-contrib never calls it, so a correct
        method may fail.
        """
        with contextlib.suppress(Exception) if is_terminated else contextlib.nullcontext():
            return self._ask_for_mask(index)
        return None

    def _has_mask_method(self) -> bool:
        return has_mask_method(self.first)

    @abstractmethod
    def _ask_for_mask(self, index: int) -> Any:
        """Returns the result of `action_masks()` for one stream."""

    def _find_masks(self, info: Mapping[str, Any], is_first: bool) -> None:
        """Locates the masks at the first reset. A mask that first appears in a step is an error."""
        if self.spec.is_continuous:
            return
        place = next((at for at, key in INFO_KEYS.items() if info.get(key) is not None), None)
        if not self._has_looked_for_masks:
            self._has_looked_for_masks = True
            if place is None and MASK_KEY in self.spec.observation.parts:
                place = MaskPlace.OBSERVATION
            elif place is None and self._has_mask_method():
                place = MaskPlace.METHOD
        if place is None:
            return
        if self._reads_only_info_masks and place is not MaskPlace.INFO:
            warnings.warn(
                f"The environment has a mask in {place.value}, but this run was trained without "
                "it, and continues without it. To use the mask, start a new run with --init-from.",
                RingrlWarning,
                stacklevel=1,
            )
            return
        if not is_first:
            raise RingrlError(
                f"The environment's step() gave {place.value}, but its reset() did not. "
                "Give it there too: the first action needs one."
            )
        self._mask_place, self.gives_action_masks = place, True
        self._masks = MaskReader(self.spec, is_end_to_end=place is MaskPlace.METHOD)

    def _require_same_spaces(self, env: Any, what: str) -> None:
        now = self._spec_of(env, self.spec.frame_stack)
        if difference := first_difference(now.spaces(), self.spec.spaces()):
            raise RefusedError(f"{what}: it has {difference}.")
