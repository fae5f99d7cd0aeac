"""Makes environments from `--env` in any of its forms."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration

from ringrl.core.config import NO_ENV, RunConfig
from ringrl.core.errors import RefusedError, unknown_name
from ringrl.core.settings import ATARI_PREFIX, list_settings, split_settings
from ringrl.core.specs import EnvSpec, first_difference
from ringrl.core.user_code import library_defaults, pickled_arguments, script_modules
from ringrl.core.user_code.loading import import_source, load_object, parameters_of, public_names
from ringrl.envs import atari, registrations
from ringrl.envs.batched import Environments
from ringrl.envs.interfaces import host
from ringrl.envs.wrappers import layers, solved_return

_ATARI_DEFAULTS = list_settings(atari.AtariSettings(), ATARI_PREFIX)


@dataclass(frozen=True, kw_only=True)
class EnvFlags:
    """The flags of a run that determine its environments."""

    env: str
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrapper: Sequence[str] = ()
    set: Mapping[str, Any] = field(default_factory=dict)
    max_episode_steps: int | None = None
    frame_stack: int | None = None
    action_repeat: int = 1
    eval_env: str | None = None
    eval_env_kwargs: Mapping[str, Any] | None = None
    eval_max_steps: int = RunConfig.eval_max_steps
    script_state: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, flags: object) -> Self:
        return cls(
            **{f.name: getattr(flags, f.name) for f in fields(cls) if hasattr(flags, f.name)}
        )

    @property
    def has_validation(self) -> bool:
        return self.eval_env is not None or self.eval_env_kwargs is not None

    def for_evaluation(self) -> Self:
        """Returns the evaluation environment's flags.

        If it is the training environment, it inherits the arguments that `eval_env_kwargs` does not
        override.
        """
        env = self.eval_env or self.env
        kwargs = {**(self.env_kwargs if env == self.env else {}), **(self.eval_env_kwargs or {})}
        return replace(self, env=env, env_kwargs=kwargs, eval_env=None, eval_env_kwargs=None)


class EnvSource:
    def __init__(self, flags: object, *, evaluation: bool = False) -> None:
        """`flags` is any object that has the fields of EnvFlags, such as a RunConfig."""
        given = EnvFlags.of(flags)
        self._flags = flags = given.for_evaluation() if evaluation else given
        self._is_evaluation = evaluation
        if flags.env == NO_ENV:
            raise RefusedError(
                "This run was trained on a data set alone. Pass --env to name an environment."
            )
        self._kwargs = {
            key: pickled_arguments.look_up(value)
            if pickled_arguments.is_reference(value)
            else value
            for key, value in flags.env_kwargs.items()
        }
        self._stored = dict(flags.script_state)
        with _refusing_missing_packages(flags.env):
            if ":" in flags.env and not pickled_arguments.is_reference(flags.env):
                source, _, name = flags.env.rpartition(":")
                import_source(source)
                # A file that registers the id replaces a registration that could not be stored.
                key = registrations.PREFIX + name
                if name in gymnasium.registry and not registrations.is_stored_whole(
                    self._stored.get(key, "")
                ):
                    self._stored.pop(key, None)
            self._own_ids = registrations.own_registry()
            with registrations.registering(self._stored) as self._stored_ids:
                self._found = _find(flags.env)
        self._wrappers = [_find_wrapper(reference) for reference in flags.wrapper]
        self._game: dict[str, Any] = {}
        self._atari = self._read_atari_settings()
        self.settings = list_settings(self._atari, ATARI_PREFIX) if self._atari else {}
        """The `--set` keys that this environment uses, with their defaults filled in."""

    @library_defaults.for_environments
    def make(self, count: int, first_index: int = 0, *, rendering: bool = False) -> Environments:
        with _refusing_missing_packages(self._flags.env), registrations.registering(self._stored):
            if self._atari:
                environments = self._make_atari(self._atari, count, first_index, rendering)
            else:
                environments = self._make_gym(count, first_index, rendering)
        environments.spec = replace(environments.spec, action_repeat=self._flags.action_repeat)
        return environments

    def check_evaluation(self, training: EnvSpec) -> None:
        """Refuses a validation environment that the policy could not play."""
        if self._flags.has_validation:
            require_same_spaces(EnvSource(self._flags, evaluation=True), training)

    def script_state(self) -> dict[str, str]:
        """Returns the `script_state` entries for the script's ids and module changes.

        Call it after making the environments and the policy. It warns of stored changes that this
        process lacks.
        """
        script_modules.warn_of_differences(registrations.without_ids(self._stored))
        ids = registrations.used_ids(self._own_ids) | self._stored_ids
        return ids | script_modules.changed

    def _read_atari_settings(self) -> atari.AtariSettings | None:
        flags, (_, given) = self._flags, split_settings(self._flags.set)
        if isinstance(self._found, Registration) and atari.is_atari(self._found):
            self._game = atari.game_options(self._found, self._kwargs)
            if self._game["obs_type"] != "ram":
                if flags.frame_stack is not None:
                    given[f"{ATARI_PREFIX}frame_stack"] = flags.frame_stack
                return atari.atari_settings(self._game, given)
        # A stored config lists every setting, so Atari settings at their defaults are ignored.
        for key in (key for key, value in given.items() if value != _ATARI_DEFAULTS.get(key)):
            raise RefusedError(f"--set {key} needs an Atari id with images, not {flags.env!r}.")
        return None

    def _make_gym(self, count: int, first_index: int, rendering: bool) -> Environments:
        flags, make = self._flags, partial(self._wrapped, self._factory(rendering))
        environments = host(
            make, count, flags.max_episode_steps, first_index, flags.frame_stack or 1
        )
        if rendering:
            _enable_rendering(environments.first)
        elif not self._is_evaluation and self._is_registered_task():
            by_factory = not isinstance(self._found, Registration)
            solved = solved_return(environments.first, by_factory=by_factory)
            environments.spec = replace(environments.spec, solved_return=solved)
        return environments

    def _make_atari(
        self, settings: atari.AtariSettings, count: int, first_index: int, rendering: bool
    ) -> Environments:
        registration = self._found
        assert isinstance(registration, Registration)
        limit = self._flags.max_episode_steps or registration.max_episode_steps
        environments: Environments
        if not self._wrappers and atari.fits_vector_env(registration, self._game):
            environments = atari.VectorGames(self._game, settings, count, limit, rendering)
        else:
            options = self._game | ({"render_mode": "rgb_array"} if rendering else {})
            game = partial(atari.make_preprocessed, registration, settings, **options)
            make = partial(self._wrapped, game)
            environments = atari.HostedGames(make, settings, count, limit, first_index)
        if self._is_evaluation:
            environments.epsilon = settings.eval_epsilon
        return environments

    def _factory(self, rendering: bool) -> Callable[[], Any]:
        found, kwargs = self._found, self._kwargs
        creator: Any = found
        if isinstance(found, Registration):
            creator = found.entry_point
            if isinstance(creator, str):
                creator = gymnasium.envs.registration.load_env_creator(creator)
            # Passing the limit to `make` lets it exceed the id's own limit.
            limit = self._flags.max_episode_steps
            found = partial(gymnasium.make, found, limit, disable_env_checker=True)
        flag = "--eval-env-kwargs" if self._is_evaluation else "--env-kwargs"
        parameters = _check_arguments(f"{flag} for {self._flags.env}", creator, kwargs)
        # MuJoCo's environments take `render_mode` through **kwargs.
        if rendering and (
            "render_mode" in parameters or ("**" in parameters and _can_render(creator))
        ):
            kwargs = {**kwargs, "render_mode": "rgb_array"}
        return partial(found, **kwargs)

    def _wrapped(self, make: Callable[[], Any]) -> Any:
        env = make()
        for reference, wrap in zip(self._flags.wrapper, self._wrappers, strict=True):
            if not hasattr(env := wrap(env), "step"):
                raise RefusedError(f"--wrapper {reference} gave {env!r}, not an environment.")
        return env

    def _is_registered_task(self) -> bool:
        """Whether the flags leave the task unchanged, so that its `reward_threshold` applies."""
        flags = self._flags
        own_limit = getattr(self._found, "max_episode_steps", None)
        return not (
            self._kwargs.keys() - {"render_mode"}
            or self._wrappers
            or any(name.startswith("gymnasium.envs.") for name in script_modules.changed)
            or flags.has_validation
            or flags.max_episode_steps not in (None, own_limit)
            or flags.eval_max_steps < min(own_limit or sys.maxsize, RunConfig.eval_max_steps)
        )


def require_same_spaces(validation: EnvSource, training: EnvSpec) -> None:
    with contextlib.closing(validation.make(1)) as environments:
        spec = replace(environments.spec, has_action_masks=training.has_action_masks)
        if difference := first_difference(spec.spaces(), training.spaces()):
            raise RefusedError(
                f"The validation environment has {difference}. Give --eval-env and "
                "--eval-env-kwargs an environment with the same spaces as --env."
            )
        environments.reset_all([0])


def _find(env: str) -> Registration | Callable[..., Any]:
    if pickled_arguments.is_reference(env):
        return pickled_arguments.look_up(env)  # type: ignore[no-any-return]
    source, _, name = env.rpartition(":")
    factories = []
    if source:
        module = import_source(source)
        if callable(factory := getattr(module, name, None)):
            return factory  # type: ignore[no-any-return]
        factories = public_names(module)
    # As in `gymnasium.make`, an id with no version means the newest.
    named = [spec for key, spec in gymnasium.registry.items() if name in (key, _unversioned(spec))]
    if named:
        return max(named, key=lambda spec: spec.version or 0)
    # The module may have registered the id with the old gym.
    if (old_gym := sys.modules.get("gym")) is not None:
        with contextlib.suppress(old_gym.error.Error):
            return partial(old_gym.make, old_gym.spec(name).id)
    unknown = unknown_name("environment", name, [*gymnasium.registry, *factories])
    raise RefusedError(
        f"{unknown} If a package registers it, install that, and write PACKAGE:{name}."
    )


def _unversioned(spec: Registration) -> str:
    return gymnasium.envs.registration.get_env_id(spec.namespace, spec.name, None)


def _find_wrapper(reference: str) -> Callable[[Any], Any]:
    with _refusing_missing_packages(f"--wrapper {reference}"):
        wrap = load_object(reference)
    if not callable(wrap):
        raise RefusedError(f"--wrapper {reference} is neither a class nor a function.")
    required = [
        name
        for name, parameter in list(parameters_of(wrap).items())[1:]
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if required:
        raise RefusedError(
            f"--wrapper {reference} requires {', '.join(required)}, but is given only the "
            "environment. Name a function that passes them, or from Python use functools.partial."
        )
    return wrap  # type: ignore[no-any-return]


def _check_arguments(what: str, creator: Any, kwargs: Mapping[str, Any]) -> list[str]:
    """Refuses an unknown argument. Returns the parameter names, with "**" for **kwargs."""
    try:
        parameters = parameters_of(creator)
    except (TypeError, ValueError):
        return []
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return [*parameters, "**"]
    for key in kwargs.keys() - parameters.keys():
        raise unknown_name(f"key in {what}:", key, parameters)
    return list(parameters)


def _can_render(env: Any) -> bool:
    metadata = getattr(env, "metadata", None)
    return isinstance(metadata, Mapping) and "rgb_array" in metadata.get("render_modes", ())


def _enable_rendering(env: Any) -> None:
    """Sets `render_mode` when the factory cannot. Most environments read it only in `render`."""
    inner = layers(env)[-1]
    if _can_render(inner) and getattr(inner, "render_mode", None) is None:
        with contextlib.suppress(AttributeError):
            inner.render_mode = "rgb_array"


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
