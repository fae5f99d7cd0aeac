"""The changes that callbacks make to a live run: new settings, and calls to its environments."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.user_code import pickled_arguments
from ringrl.protocol import plain_data

MOST_CALL_BYTES = 160 * 1024
"""The limit on the total size of the kept calls, which must fit in one message."""
_CALL_OVERHEAD_BYTES = 16


class Call(NamedTuple):
    version: int
    method: str
    arguments: bytes
    """The arguments as JSON if they are plain data, which a run can store. Otherwise they are
    pickled, like code that is passed from Python."""

    @classmethod
    def of(cls, version: int, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            plain = json.dumps(plain_data.to_json([[*args], kwargs]), separators=(",", ":"))
            if (call := cls(version, method, plain.encode())).size <= MOST_CALL_BYTES:
                return call
        what = f"An argument of {method!r}"
        return cls(version, method, pickled_arguments.dumps(what, (args, kwargs)))

    @property
    def is_plain(self) -> bool:
        return self.arguments.startswith(b"[")  # no pickle begins with this byte

    @property
    def failure_note(self) -> str:
        """A note for this call's error, from which the supervisor learns which call failed."""
        return f"(In the call of {self.method!r} that was the run's adjustment {self.version}.)"

    def apply(self, call_method: Callable[..., object]) -> None:
        """Makes the call through `call_method`, which takes the method's name and its arguments."""
        try:
            args, kwargs = self.values()
            call_method(self.method, *args, **kwargs)
        except RingrlError as error:  # it is shown without a traceback, which would hide a note
            raise type(error)(f"{error} {self.failure_note}") from None
        except Exception as error:
            error.add_note(self.failure_note)
            raise

    def values(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the positional and the keyword arguments."""
        if self.is_plain:
            args, kwargs = plain_data.from_json(json.loads(self.arguments))
        else:
            args, kwargs = pickled_arguments.loads(self.arguments)
        return tuple(args), dict(kwargs)

    @property
    def size(self) -> int:
        return len(self.method.encode()) + len(self.arguments) + _CALL_OVERHEAD_BYTES


@dataclass(frozen=True)
class Adjustments:
    """The changes so far. A new process applies all of them before its first step, and a live
    process applies the ones that it lacks."""

    version: int = 0
    """A counter that rises with each change."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The latest value of each changed setting."""
    calls: list[Call] = field(default_factory=list)
    forgotten_calls: int = 0

    def after(self, version: int) -> Adjustments:
        return replace(self, calls=[call for call in self.calls if call.version > version])

    def merged(self, newer: Adjustments) -> Adjustments:
        """Adds newer changes. To stay within the size limit, it drops the oldest calls of methods
        that have been called again since."""
        if newer.version <= self.version:
            return self
        calls = self.calls + newer.after(self.version).calls
        excess = sum(call.size for call in calls) - MOST_CALL_BYTES
        latest = {call.method: call for call in calls}
        kept = []
        for call in calls:
            if excess > 0 and latest[call.method] is not call:
                excess -= call.size
            else:
                kept.append(call)
        if excess > 0:
            raise RefusedError(
                f"The arguments of {calls[-1].method!r} take {calls[-1].size:,} bytes, but the "
                f"latest calls of all methods may take {MOST_CALL_BYTES:,} together. Give large "
                "data to the environment in env_kwargs, and pass a key or an index here."
            )
        forgotten = max(self.forgotten_calls + len(calls) - len(kept), newer.forgotten_calls)
        return Adjustments(newer.version, self.settings | newer.settings, kept, forgotten)
