"""The environment variables that a run's task depends on.

A run's own processes inherit them. `ringrl eval`, a resume and an actor that joins do not, and
would play another task without a sign. So the probe notes which variables the user's code reads,
the run stores their names and checksums, and every later process compares its own with those.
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
"""Begins a variable's key in a run's `script_state`."""
NOT_READ = ", not seen to be read"
"""Follows the checksum of a variable that only a C library or a child process may have read."""

_LOOKUPS = ("get", "getenv", "getenvb", "__contains__")
_NOT_THE_TASK = ("ringrl", "torch", "numpy", "numba", "llvmlite", *sys.stdlib_module_names)

set_by_script: dict[str, bool] = {}
"""Each variable that the calling script set, and whether the script's own code spells its name."""


class Reads:
    """Which modules looked up which variables by name."""

    def __init__(self) -> None:
        self._at_start = dict(os.environ)
        self._readers: dict[str, set[str]] = {}

    def note(self, name: str, frame: FrameType | None) -> None:
        while frame and frame.f_code.co_name in _LOOKUPS and _is_plumbing(frame):
            frame = frame.f_back
        if frame and not _is_plumbing(frame):  # or it copies or lists all the variables
            self._readers.setdefault(name, set()).add(frame.f_globals.get("__name__", ""))

    def stored_form(self, users_modules: Collection[str]) -> dict[str, str]:
        """What the run stores. Other packages count only for a variable that the script set."""
        marks = {name: NOT_READ for name, is_spelt in set_by_script.items() if is_spelt}
        for name, modules in self._readers.items():
            outside = [module for module in modules if module.split(".")[0] not in _NOT_THE_TASK]
            if modules & {"__main__", *users_modules} or (outside and name in set_by_script):
                marks[name] = ""
        return {
            PREFIX + name: _checksum(name) + mark
            for name, mark in sorted(marks.items())
            # One that the environment sets for itself, such as a port, is no input.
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
    """The values of the variables that `--send-env` names."""
    values = {}
    for name in names:
        if name not in os.environ:
            raise RefusedError(
                f"--send-env names {name}, which is not set here. Set it, if only to empty text."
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


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc")
