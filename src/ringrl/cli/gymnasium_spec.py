"""Describes a run's environment as a Gymnasium `EnvSpec`, so that Minari can recreate it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from ringrl.core.config import RunConfig
from ringrl.core.errors import RingrlError
from ringrl.core.settings import ATARI_PREFIX
from ringrl.core.user_code import pickled_arguments, privacy
from ringrl.core.user_code.loading import import_source
from ringrl.envs.atari import is_atari
from ringrl.reporting.sharing import hidden_kwargs


def private_kwargs(config: RunConfig) -> list[str]:
    """Returns the arguments that hold strings. Those may be API keys, and data sets get shared."""
    hidden = hidden_kwargs(config.env_kwargs, config.show_kwarg)
    return [
        name
        for name, value in hidden.items()
        if any(privacy.texts_in(value)) and not pickled_arguments.is_reference(value)
    ]


def gymnasium_spec(config: RunConfig) -> EnvSpec | None:
    """Returns None if JSON cannot describe the environment, or if it has private arguments."""
    given = [config.env, *config.wrapper, *config.env_kwargs.values()]
    if any(map(pickled_arguments.is_reference, given)) or private_kwargs(config):
        return None
    source, _, name = config.env.rpartition(":")
    try:
        if source and callable(getattr(import_source(source), name, None)):
            spec = EnvSpec(f"{name}-v0", _entry_point(config.env))
        else:
            namespace, name, version = registration.parse_env_id(name)
            if version is None:
                version = registration.find_highest_version(namespace, name)
            spec = gymnasium.spec(registration.get_env_id(namespace, name, version))
        spec = replace(
            spec,
            kwargs=spec.kwargs | dict(config.env_kwargs),
            max_episode_steps=config.max_episode_steps or spec.max_episode_steps,
        )
        if is_atari(spec):
            if config.action_repeat > 1:  # The repeat would have to go inside the frame stack.
                return None
            spec = _with_atari_preprocessing(spec, config)
        for wrapper in config.wrapper:
            spec.additional_wrappers += (_wrapper(_entry_point(wrapper)),)
        if config.action_repeat > 1:
            repeating = "gymnasium.wrappers:RepeatAction"
            spec.additional_wrappers += (_wrapper(repeating, num_repeats=config.action_repeat),)
        spec.to_json()
    except (RingrlError, gymnasium.error.Error, ImportError, TypeError, ValueError):
        return None
    return spec


def _with_atari_preprocessing(spec: EnvSpec, config: RunConfig) -> EnvSpec:
    atari = {key.removeprefix(ATARI_PREFIX): value for key, value in config.set.items()}
    wrappers = [
        _wrapper(
            "gymnasium.wrappers:AtariPreprocessing",
            noop_max=atari["noop_max"],
            frame_skip=atari["frame_skip"],
            screen_size=atari["size"],
            grayscale_obs=atari["grayscale"],
        )
    ]
    if (stack := config.frame_stack or atari["frame_stack"]) > 1:
        stacking = "gymnasium.wrappers:FrameStackObservation"
        wrappers.append(_wrapper(stacking, stack_size=stack, padding_type="zero"))
    # Gymnasium applies the time limit inside the wrappers, where it counts frames.
    limit = spec.max_episode_steps and spec.max_episode_steps * atari["frame_skip"]
    kwargs = spec.kwargs | {"frameskip": 1}
    return replace(spec, kwargs=kwargs, max_episode_steps=limit, additional_wrappers=(*wrappers,))


def _wrapper(entry_point: str, **kwargs: Any) -> WrapperSpec:
    return WrapperSpec(entry_point.rpartition(":")[2], entry_point, kwargs)


def _entry_point(reference: str) -> str:
    """Converts a file reference to a module name, which resolves if its folder is on the path."""
    source, _, name = reference.rpartition(":")
    return f"{Path(source).stem if source.endswith('.py') else source}:{name}"
