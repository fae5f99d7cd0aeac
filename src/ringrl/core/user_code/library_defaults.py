"""Isolates the process-wide defaults of torch and numpy that users' code changes.

A physics package may call `torch.set_default_dtype(torch.float64)` on import. Its environment needs
that default, but ringrl's networks in the same process must not get it. The user's defaults
therefore apply only while the user's modules are imported or the user's environments run.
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
    """`get` and `put` take the library's module.

    Values are plain data, so sending needs no torch.
    """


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
_ENVIRONMENT_METHODS = ("reset", "step", "call", "render", "close")

of_users: dict[str, Any] = {}
"""The defaults that users' code has changed, keyed by the name of the function that sets each."""
_in_user_code = False


def unusual() -> dict[str, Any]:
    """Returns the current defaults that differ from the libraries' own."""
    return {name: value for name, value in _current().items() if value != _DEFAULTS[name].usual}


def as_users_see(name: str) -> Any:
    return (_current() | of_users).get(name)


@contextlib.contextmanager
def users() -> Iterator[None]:
    """Runs users' code under the user's defaults, and records any that the code changes."""
    global _in_user_code
    if _in_user_code:
        yield
        return
    with _applying(of_users):
        at_start, _in_user_code = _current(), True
        try:
            yield
        finally:
            _in_user_code = False
            for name, value in _current().items():
                if value != at_start.get(name, _DEFAULTS[name].usual):
                    of_users[name] = value


def usual() -> contextlib.AbstractContextManager[None]:
    """Runs ringrl's code under the libraries' own defaults, inside a user's process."""
    return _applying({name: default.usual for name, default in _DEFAULTS.items()})


def for_environments(make: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Decorates a factory of `Environments`, so that they run under the user's defaults.

    If the user has changed no default, this adds nothing to the cost of a step.
    """

    @functools.wraps(make)
    def make_as_user(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        with users():
            environments = make(*args, **kwargs)
        for method in _ENVIRONMENT_METHODS if of_users else ():
            setattr(environments, method, users()(getattr(environments, method)))
        return environments

    return make_as_user


@contextlib.contextmanager
def refusing_late_changes() -> Iterator[None]:
    """Raises if a default is changed outside `users`, where it would affect ringrl's networks."""
    at_start = _current()
    try:
        yield
    finally:
        for name, value in _current().items():
            if value != at_start.get(name, value):
                raise RefusedError(
                    f"A step, a reset or a network called {name}, which would change that default "
                    "for ringrl's own networks too. Call it at the top of the module, or in the "
                    "environment's constructor. It then holds for the environment alone."
                )


def _current() -> dict[str, Any]:
    return {
        name: default.get(library)
        for name, default in _DEFAULTS.items()
        if (library := sys.modules.get(name.partition(".")[0]))
    }


@contextlib.contextmanager
def _applying(values: Mapping[str, Any]) -> Iterator[None]:
    before = _current()
    _change(before, values)
    try:
        yield
    finally:
        _change(_current(), before)


def _change(current: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name, value in wanted.items():
        if current.get(name, value) != value:
            _DEFAULTS[name].put(sys.modules[name.partition(".")[0]], value)
