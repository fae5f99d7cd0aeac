"""Runs Atari in ALE's C++ vector environment, with the preprocessing of Mnih et al. 2015."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from ale_py.env import AtariEnv
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec as Registration

from ringrl.core.errors import RefusedError, unknown_name
from ringrl.core.settings import ATARI_PREFIX, apply_settings, require
from ringrl.core.spaces import Array, Space
from ringrl.core.specs import EnvSpec
from ringrl.core.user_code.loading import parameters_of
from ringrl.envs.batched import Environments
from ringrl.envs.gym import GymEnvironments
from ringrl.envs.wrappers import layers

_VECTOR_OPTIONS = ("game", "repeat_action_probability", "full_action_space")
_NO_FRAME_LIMIT = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class AtariSettings:
    size: int = 84
    grayscale: bool = True
    frame_skip: int = 4
    frame_stack: int = 4
    noop_max: int = 30
    """The most no-op frames at the start of an episode."""
    terminal_on_life_loss: bool = True
    """Whether the agent sees each life as an episode. Reported scores are always per game."""
    eval_epsilon: float = 0.05
    """The probability of a random action in evaluation, as in Mnih et al. 2015.

    Without random actions, a Breakout policy that never presses FIRE waits until the episode is
    truncated.
    """

    def __post_init__(self) -> None:
        positive = ("size", "frame_skip", "frame_stack")
        require(self, "1 or more", lambda value: value >= 1, *positive, prefix=ATARI_PREFIX)
        require(self, "from 0 to 1", lambda p: 0 <= p <= 1, "eval_epsilon", prefix=ATARI_PREFIX)


def is_atari(registration: Registration) -> bool:
    return registration.entry_point in ("ale_py.env:AtariEnv", "ale_py:AtariEnv", AtariEnv)


def game_options(registration: Registration, env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every argument that `gymnasium.make` would pass to ALE's `AtariEnv`."""
    defaults = {name: parameter.default for name, parameter in parameters_of(AtariEnv).items()}
    for key in env_kwargs.keys() - defaults.keys():
        raise unknown_name(f"key in --env-kwargs for {registration.id}:", key, defaults)
    options = defaults | registration.kwargs | dict(env_kwargs)
    if "frameskip" in env_kwargs and options["obs_type"] != "ram":
        raise RefusedError(
            "An Atari id cannot take 'frameskip' in --env-kwargs: frames are skipped once, in "
            "preprocessing. Pass --set atari.frame_skip=N."
        )
    return options


def atari_settings(options: Mapping[str, Any], given: Mapping[str, Any]) -> AtariSettings:
    skip = options["frameskip"]
    defaults = AtariSettings(frame_skip=skip if isinstance(skip, int) and skip > 1 else 4)
    return apply_settings(defaults, given, ATARI_PREFIX)


def fits_vector_env(registration: Registration, options: Mapping[str, Any]) -> bool:
    """Whether ALE's fast vector environment can run the id: a default mode, with no wrappers."""
    return not (
        registration.additional_wrappers
        or any(options[key] for key in ("continuous", "sound_obs"))
        or any(options[key] is not None for key in ("mode", "difficulty"))
    )


def make_preprocessed(
    registration: Registration, settings: AtariSettings, **options: Any
) -> gymnasium.Env[Any, Any]:
    """Makes one preprocessed game, for the cases that the vector environment cannot run."""
    options |= {"frameskip": 1, "disable_env_checker": True, "max_episode_steps": -1}
    bare = Registration(registration.id, registration.entry_point)
    env: gymnasium.Env[Any, Any] = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(bare, **options),
        noop_max=0 if options["continuous"] else settings.noop_max,
        frame_skip=settings.frame_skip,
        screen_size=settings.size,
        grayscale_obs=settings.grayscale,
    )
    for wrapper in registration.additional_wrappers:
        creator: Any = gymnasium.envs.registration.load_env_creator(wrapper.entry_point)
        env = creator(env=env, **wrapper.kwargs or {})
    return env


class Games(Environments):
    """Atari games, in which an episode is a whole game and the reward is the game's own score.

    With `terminal_on_life_loss`, a stream's episode also ends at each lost life. Its next episode
    continues the same game.
    """

    def _track_lives(self, settings: AtariSettings) -> None:
        self.frames_per_s = 60 / settings.frame_skip
        self.has_stream_episodes = settings.terminal_on_life_loss
        self._lives, self._lost_life = np.zeros(self.count, np.int64), np.zeros(self.count, bool)

    def reset(self, which: Array, seeds: Sequence[int] | None = None) -> Array:
        begun: Array = super().reset(which, seeds) | self._lost_life
        self._lives[which], self._lost_life[:] = 0, False
        return begun

    def step(self, actions: Array) -> Array:
        game_over = super().step(actions)
        if self.has_stream_episodes:
            lives = self._lives_left()
            self._lost_life, self._lives = lives < self._lives, lives
            self.terminated |= self._lost_life
        return game_over

    @abstractmethod
    def _lives_left(self) -> Array: ...


class HostedGames(Games, GymEnvironments):
    """Games made by `make_preprocessed` and stepped one at a time."""

    def __init__(
        self,
        make: Callable[[], Any],
        settings: AtariSettings,
        count: int,
        max_episode_steps: int | None,
        first_index: int,
    ) -> None:
        super().__init__(make, count, max_episode_steps, first_index, settings.frame_stack)
        self.spec = replace(self.spec, is_atari=True)
        self._track_lives(settings)

    def _lives_left(self) -> Array:
        return np.array([layers(env)[-1].ale.lives() for env in self._made])


class VectorGames(Games):
    def __init__(
        self,
        options: Mapping[str, Any],
        settings: AtariSettings,
        count: int,
        max_episode_steps: int | None,
        rendering: bool = False,
    ) -> None:
        make = partial(
            AtariVectorEnv,
            num_envs=count,
            num_threads=1,
            frameskip=settings.frame_skip,
            maxpool=settings.frame_skip > 1,
            noop_max=settings.noop_max,
            stack_num=1,  # The ring stores single frames, and the actor stacks them.
            reward_clipping=False,
            use_fire_reset=False,
            # In `AtariEnv`, 0 means no limit. Here it would truncate every step.
            max_num_frames_per_episode=options["max_num_frames_per_episode"] or _NO_FRAME_LIMIT,
            **{key: options[key] for key in _VECTOR_OPTIONS},
        )
        self._ale = make(
            img_height=settings.size, img_width=settings.size, grayscale=settings.grayscale
        )
        # ALE returns only preprocessed frames, so a full-size twin plays the same game for videos.
        self._twin = make(img_height=210, img_width=160, grayscale=False) if rendering else None
        self._screens: Any = None
        frame_shape = (settings.size, settings.size) + (() if settings.grayscale else (3,))
        spec = EnvSpec(
            observation=Space(frame_shape, "uint8", low=(0,), high=(255,)),
            action=Space.discrete(int(self._ale.single_action_space.n)),  # type: ignore[attr-defined]
            frame_stack=settings.frame_stack,
            is_atari=True,
        )
        super().__init__(spec, count, max_episode_steps)
        self._track_lives(settings)

    def render(self) -> Array | None:
        return None if self._screens is None else np.asarray(self._screens[0, 0])

    def close(self) -> None:
        for ale in filter(None, (self._ale, self._twin)):
            ale.close()

    def _reset(self, which: Array, seeds: Sequence[int] | None) -> Array:
        if not which.any():
            return which
        frames: Any
        seed = None if seeds is None else np.array(seeds)
        frames, _ = self._ale.reset(seed=seed, options={"reset_mask": which})
        self.observations[which] = frames[which, 0]
        if self._twin is not None:
            self._screens, _ = self._twin.reset(seed=seed, options={"reset_mask": which})
        return which

    def _step(self, actions: Array) -> None:
        actions = actions.astype(np.int64, copy=False)
        frames, *results, self._info = self._ale.step(actions)
        self.rewards[:], self.terminated[:], self.truncated[:] = results
        self.observations[:] = frames[:, 0]
        if self._twin is not None:
            self._screens = self._twin.step(actions)[0]

    def _lives_left(self) -> Array:
        return np.array(self._info["lives"])
