"""Tracks the environment variables that a run's task depends on.

A run's own processes inherit the variables. `ringrl eval`, a resumed run and a joining actor do
not, and could silently run a different task. The probe therefore records which variables the user's
code reads, the run stores their names and checksums, and later processes compare their own values.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, cast

from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.user_code import privacy

PREFIX = "the variable "
"""The prefix of a variable's key in a run's `script_state`."""
NOT_READ = ", not seen to be read"
"""The checksum suffix for a variable that only a C library or a child process can have read."""

_LOOKUPS = ("get", "getenv", "getenvb", "__contains__")
_IGNORED_READERS = ("ringrl", "torch", "numpy", "numba", "llvmlite", *sys.stdlib_module_names)

set_by_script: dict[str, bool] = {}
"""Maps each variable that the script set to whether its name appears in the script's own code."""


class Reads:
    """Records which modules looked up which variables by name."""

    def __init__(self) -> None:
        self._at_start = dict(os.environ)
        self._readers: dict[str, set[str]] = {}

    def note(self, name: str, frame: FrameType | None) -> None:
        while frame and frame.f_code.co_name in _LOOKUPS and _is_inside_environ(frame):
            frame = frame.f_back
        # A lookup from within `os` is only copying or listing all the variables.
        if frame and not _is_inside_environ(frame):
            self._readers.setdefault(name, set()).add(frame.f_globals.get("__name__", ""))

    def stored_form(self, users_modules: Collection[str]) -> dict[str, str]:
        """Returns the entries for `script_state`.

        A read by a third-party package counts only if the script set that variable.
        """
        marks = {name: NOT_READ for name, is_named in set_by_script.items() if is_named}
        for name, modules in self._readers.items():
            outside = [module for module in modules if module.split(".")[0] not in _IGNORED_READERS]
            if modules & {"__main__", *users_modules} or (outside and name in set_by_script):
                marks[name] = ""
        return {
            PREFIX + name: _checksum(name) + mark
            for name, mark in sorted(marks.items())
            # A variable that the environment sets itself, such as a port, is not an input.
            if name.isprintable() and os.environ.get(name) == self._at_start.get(name)
        }


@contextlib.contextmanager
def watching() -> Iterator[Reads]:
    reads, kind = Reads(), cast(Any, type(os.environ))
    look_up = kind.__getitem__

    def noting(environ: object, name: str | bytes) -> object:
        reads.note(os.fsdecode(name), sys._getframe(1))
        return look_up(environ, name)

    kind.__getitem__ = noting
    try:
        yield reads
    finally:
        kind.__getitem__ = look_up


def names_in(script_state: Mapping[str, str], *, only_read: bool = False) -> list[str]:
    return [
        key.removeprefix(PREFIX)
        for key, stored in script_state.items()
        if key.startswith(PREFIX) and not (only_read and stored.endswith(NOT_READ))
    ]


def warn_of_differences(
    script_state: Mapping[str, str], advice: str, *, only_read: bool = False
) -> None:
    for name in names_in(script_state, only_read=only_read):
        privacy.remember(name, os.environ.get(name))
        if not script_state[PREFIX + name].startswith(_checksum(name)):
            here = "has another value" if name in os.environ else "is not set"
            warnings.warn(
                f"The variable {name} {here} here, unlike where the run was started, so this may "
                f"be another task. {advice.format(name=name)}",
                RingrlWarning,
                stacklevel=1,
            )


def to_send(names: Iterable[str]) -> dict[str, str]:
    """Returns the values of the variables that `--send-env` names."""
    values = {}
    for name in names:
        if name not in os.environ:
            raise RefusedError(
                f"--send-env names {name}, which is not set here. Set it. It may be empty."
            )
        values[name] = os.environ[name]
        try:
            values[name].encode()
        except UnicodeError:
            raise RefusedError(
                f"--send-env names {name}, whose value is not UTF-8. Set it where the actors start."
            ) from None
    return values


def receive(values: Mapping[str, str]) -> None:
    os.environ.update(values)
    for name, value in values.items():
        privacy.remember(name, value)


def _checksum(name: str) -> str:
    return privacy.checksum(name, repr(os.environ.get(name)))


def _is_inside_environ(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc")
