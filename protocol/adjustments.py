"""What callbacks have changed in a live run: its settings, and the calls to its environments."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ringrl.core.errors import RefusedError
from ringrl.core.user_code import pickled_arguments

MOST_CALL_BYTES = 160 * 1024
"""Of all the calls that are kept, so that they fit one message."""
_CALL_OVERHEAD_BYTES = 16


class Call(NamedTuple):
    version: int
    method: str
    arguments: bytes
    """Pickled, as the code that is given from Python is."""

    def values(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments."""
        args, kwargs = pickled_arguments.loads(self.arguments)
        return args, kwargs

    @property
    def size(self) -> int:
        return len(self.method.encode()) + len(self.arguments) + _CALL_OVERHEAD_BYTES


@dataclass(frozen=True)
class Adjustments:
    """A new process gets them all before its first step, and a live one those that it lacks."""

    version: int = 0
    """Rises with each change."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The latest value of each that was changed."""
    calls: list[Call] = field(default_factory=list)
    forgotten_calls: int = 0

    def after(self, version: int) -> Adjustments:
        return replace(self, calls=[call for call in self.calls if call.version > version])

    def merged(self, newer: Adjustments) -> Adjustments:
        """Makes room by forgetting the oldest calls of methods that were called again."""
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
