"""The process-wide defaults of torch and numpy, which users' code may set for itself.

A physics package calls `torch.set_default_dtype(torch.float64)` as it is imported. Its environment
needs that default, and ringrl's networks in the same process must not get it. So users' defaults
hold while their modules are imported and their environments run, and at no other time.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from ringrl.core.errors import RefusedError

Arguments = ParamSpec("Arguments")
Made = TypeVar("Made")


class _Default(NamedTuple):
    usual: Any
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    """Both take the library's module. Values are plain, so they can be sent without torch."""


_DEFAULTS = {
    "torch.set_default_dtype": _Default(
        "float32",
        lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "torch.set_default_device": _Default(
        "cpu",
        lambda torch: str(torch.get_default_device()),
        lambda torch, name: torch.set_default_device(None if name == "cpu" else name),
    ),
    "torch.set_grad_enabled": _Default(
        True, lambda torch: torch.is_grad_enabled(), lambda torch, on: torch.set_grad_enabled(on)
    ),
    "numpy.seterr": _Default(
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        lambda _: np.geterr(),
        lambda _, modes: np.seterr(**modes),
    ),
}
NAMES = tuple(_DEFAULTS)
_CALLS_INTO_AN_ENVIRONMENT = ("reset", "step", "call", "render", "close")

of_users: dict[str, Any] = {}
"""The defaults that users' code has changed, by the function that sets each."""
_is_users_turn = False


def unusual() -> dict[str, Any]:
    return {name: value for name, value in _present().items() if value != _DEFAULTS[name].usual}


def as_users_see(name: str) -> Any:
    return (_present() | of_users).get(name)


@contextlib.contextmanager
def users() -> Iterator[None]:
    """Runs users' code under its own defaults, and keeps the changes that it makes for later."""
    global _is_users_turn
    if _is_users_turn:
        yield
        return
    with _holding(of_users):
        at_start, _is_users_turn = _present(), True
        try:
            yield
        finally:
            _is_users_turn = False
            for name, value in _present().items():
                if value != at_start.get(name, _DEFAULTS[name].usual):
                    of_users[name] = value


def usual() -> contextlib.AbstractContextManager[None]:
    """For ringrl's own code in a user's process."""
    return _holding({name: default.usual for name, default in _DEFAULTS.items()})


def for_environments(make: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Decorates what makes `Environments`. If no default was changed, steps cost nothing more."""

    @functools.wraps(make)
    def make_as_user(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        with users():
            environments = make(*args, **kwargs)
        for method in _CALLS_INTO_AN_ENVIRONMENT if of_users else ():
            setattr(environments, method, users()(getattr(environments, method)))
        return environments

    return make_as_user


@contextlib.contextmanager
def refusing_late_changes() -> Iterator[None]:
    """Names a default that was set where `users` could not keep it from ringrl's networks."""
    at_start = _present()
    try:
        yield
    finally:
        for name, value in _present().items():
            if value != at_start.get(name, value):
                raise RefusedError(
                    f"A step, a reset or a network called {name}, which would change that default "
                    "for ringrl's own networks too. Call it at the top of the module, or in the "
                    "environment's constructor. It then holds for the environment alone."
                )


def _present() -> dict[str, Any]:
    return {
        name: default.get(library)
        for name, default in _DEFAULTS.items()
        if (library := sys.modules.get(name.partition(".")[0]))
    }


@contextlib.contextmanager
def _holding(values: Mapping[str, Any]) -> Iterator[None]:
    before = _present()
    _change(before, values)
    try:
        yield
    finally:
        _change(_present(), before)


def _change(present: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name, value in wanted.items():
        if present.get(name, value) != value:
            _DEFAULTS[name].put(sys.modules[name.partition(".")[0]], value)
