"""From `--env` in any of its forms to running environments."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from ringrl.actors.atari import AtariEnvironments, AtariSettings, game_options, is_atari
from ringrl.actors.gym import GymEnvironments
from ringrl.actors.vector import Environments
from ringrl.errors import RefusedError, unknown_name
from ringrl.loading import import_source, public_names
from ringrl.settings import ATARI_PREFIX, apply_settings, list_settings, split_settings


@dataclass(frozen=True)
class EnvSource:
    make: Callable[[int], Environments]
    """Takes the number of environments."""
    settings: dict[str, Any]
    """The `--set` keys that it uses, defaults included."""


def find_env(
    env: str,
    env_kwargs: Mapping[str, Any],
    settings: Mapping[str, Any],
    max_episode_steps: int | None,
) -> EnvSource:
    _, atari_settings = split_settings(settings)
    with _refusing_missing_packages(env):
        found = _find(env)
    if isinstance(found, Registration) and is_atari(found):
        atari = apply_settings(AtariSettings(), atari_settings, ATARI_PREFIX)
        options = game_options(found, env_kwargs)
        return EnvSource(
            lambda count: AtariEnvironments(options, atari, count, max_episode_steps),
            list_settings(atari, ATARI_PREFIX),
        )
    if atari_settings:
        raise RefusedError(f"--set {next(iter(atari_settings))} needs an Atari id, not {env!r}.")
    if isinstance(found, Registration):
        # The limit goes to `make` too, so that it can be longer than the id's own.
        found = partial(gymnasium.make, found.id, max_episode_steps, disable_env_checker=True)
    factory = partial(found, **env_kwargs)

    def make(count: int) -> Environments:
        with _refusing_missing_packages(env):
            return GymEnvironments(factory, count, max_episode_steps)

    return EnvSource(make, {})


def _find(env: str) -> Registration | Callable[..., Any]:
    source, _, name = env.rpartition(":")
    factories = []
    if source:
        module = import_source(source)
        if callable(factory := getattr(module, name, None)):
            return factory  # type: ignore[no-any-return]
        factories = public_names(module)
    if name not in gymnasium.registry:
        raise unknown_name("environment", name, [*gymnasium.registry, *factories])
    return gymnasium.registry[name]


@contextlib.contextmanager
def _refusing_missing_packages(env: str) -> Iterator[None]:
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise RefusedError(f"{env} needs a package: {error}") from None
    except ModuleNotFoundError as error:
        raise RefusedError(
            f"{env} needs a module that is missing ({error}). Install the package that has it, "
            "or put its folder on PYTHONPATH."
        ) from None
