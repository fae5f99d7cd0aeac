"""Inspects an environment's wrappers and the objects that it holds."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from ringrl.core.errors import RefusedError, RingrlWarning

_PASSIVE_WRAPPERS = {"OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "Monitor"}


def layers(env: Any) -> list[Any]:
    """Returns the wrappers, outermost first, and then the environment itself."""
    found = [env]
    while can_step(inner := _inner(found[-1])) and len(found) < 100:
        found.append(inner)
    return found


def members(env: Any) -> list[Any]:
    """Returns a vector environment's members, if it steps them in this process."""
    inner = attributes_of(vector := layers(env)[-1]).get("envs")
    is_one_each = isinstance(inner, list) and len(inner) == getattr(vector, "num_envs", None)
    return inner if is_one_each and all(map(can_step, inner)) else []  # type: ignore[arg-type, return-value]


def layers_to_first_member(env: Any) -> list[Any]:
    """Returns `layers(env)`, followed by the layers of a vector environment's first member."""
    return layers(env) + [layer for member in members(env)[:1] for layer in layers(member)]


def owner_of(name: str, found: list[Any]) -> Any:
    """Returns the outermost layer that defines the attribute itself, or None.

    `hasattr` is not enough, because old-gym and Stable-Baselines3 wrappers forward attribute
    lookups.
    """
    own = (layer for layer in found if name in attributes_of(layer) or hasattr(type(layer), name))
    answering = (layer for layer in found if hasattr(layer, name))
    return next(itertools.chain(own, answering), None)


def attribute(env: Any, name: str) -> Any:
    """Returns an attribute of the outermost layer that has it, or None."""
    return getattr(owner_of(name, layers(env)), name, None)


@contextlib.contextmanager
def intercepting(layer: Any, name: str, change: Callable[[Any], Any]) -> Iterator[None]:
    """Passes each result of one object's method through `change`."""
    method, attributes = getattr(layer, name), vars(layer)
    was_own = name in attributes
    attributes[name] = lambda *args, **kwargs: change(method(*args, **kwargs))
    try:
        yield
    finally:
        del attributes[name]
        if was_own:
            attributes[name] = method


def _inner(wrapper: Any) -> Any:
    attributes = attributes_of(wrapper)
    return attributes.get("env", attributes.get("venv"))  # Stable-Baselines3 calls it `venv`.


def stepped_objects(env: Any) -> dict[int, Any]:
    """Returns the environment and every object in it that has `reset` and `step`, keyed by id."""
    found, unseen = {}, [env]
    while unseen:
        if id(item := unseen.pop()) not in found:
            found[id(item)] = item
            unseen += filter(can_step, attributes_of(item).values())
    return found


def require_unshared(own: dict[int, Any], others: dict[int, Any]) -> str | None:
    """Compares the `stepped_objects` of a new environment with those of the others.

    A shared environment is refused. A shared simulator may keep their states apart, so it only gets
    a warning, and its class name is returned.
    """
    name = None
    for shared in (item for key, item in own.items() if key in others):
        name = type(shared).__name__
        if hasattr(shared, "action_space"):
            raise RefusedError(
                f"Two environments are the same {name} instance, so their steps would mix. Make "
                f"it inside the factory, as in `lambda: {name}()`, or copy it there with "
                "copy.deepcopy."
            )
        warnings.warn(
            f"An actor's environments share one {name} instance. Unless it keeps their states "
            "apart, make it inside the factory, or pass --envs-per-actor 1.",
            RingrlWarning,
            stacklevel=1,
        )
    return name


def solved_return(env: Any, *, by_factory: bool) -> float | None:
    """Returns the id's `reward_threshold`, unless a factory has changed the task."""
    made = getattr(layers(env)[-1], "spec", None)
    if made is None or getattr(made, "reward_threshold", None) is None:
        return None
    registered = gymnasium.registry.get(getattr(made, "id", ""))
    if by_factory and registered and not _is_as_registered(env, registered):
        return None
    return float(made.reward_threshold)


def _is_as_registered(env: Any, registered: gymnasium.envs.registration.EnvSpec) -> bool:
    """Whether a factory's environment matches a freshly made one of the same id.

    Only Gymnasium's own environments are known to be cheap and safe to make a second time.
    """
    if not str(registered.entry_point).startswith("gymnasium."):
        return False

    def outline(env: Any) -> object:
        *wrappers, inner = layers(env)
        names = [type(w).__name__ for w in wrappers if type(w).__name__ not in _PASSIVE_WRAPPERS]
        state = {
            name: numbers_as_bytes(value) for name, value in vars(inner).items() if name != "spec"
        }
        return names, state, repr(inner.spec.kwargs), env.spec.max_episode_steps

    with contextlib.closing(gymnasium.make(registered)) as plain:
        return outline(plain) == outline(env)


def numbers_as_bytes(value: Any, depth: int = 2) -> bytes:
    """Returns the numbers in a value and its attributes as bytes, for comparison."""
    if isinstance(value, int | float | np.generic | np.ndarray) or hasattr(value, "detach"):
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value).tobytes()
    items = value if isinstance(value, dict) else attributes_of(value)
    parts = value if isinstance(value, list | tuple) else items.values()
    return b"".join(numbers_as_bytes(part, depth - 1) for part in parts) if depth else b""


def attributes_of(value: Any) -> dict[str, Any]:
    return {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})


def can_step(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("reset", "step"))
