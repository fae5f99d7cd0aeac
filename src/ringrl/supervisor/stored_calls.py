"""Storing callbacks' calls to the environments, and repeating them after a resume."""

import time
import warnings
from dataclasses import replace

from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.protocol.adjustments import Adjustments
from ringrl.storage.calls_file import CALLS, read_calls, write_calls
from ringrl.storage.damage import set_aside
from ringrl.storage.run_folder import RunFolder

_WRITING_TIME_FRACTION = 0.05
_OLD_CALLS = "calls-old.json"


def calls_to_repeat(folder: RunFolder, env: str, has_callbacks: bool) -> Adjustments:
    """Returns the stored calls that a resume on `env` repeats. Nothing is written, since the run
    may yet be refused."""
    path = folder.path / CALLS
    adjustments, unstored = read_calls(path)
    if _name_of(folder.config().env) != _name_of(env):
        if adjustments.calls:
            _warn("--env has changed, so the calls that callbacks made to the old one are dropped.")
        return Adjustments(adjustments.version)
    if unstored:
        cause = (
            f"A callback called {', '.join(map(repr, unstored))} with code or objects, which a "
            "run does not store, so those calls cannot be repeated."
        )
        if not has_callbacks:
            raise RefusedError(
                f"{cause} Resume with ringrl.train and a callback that makes them again, or "
                f"remove them from {path}."
            )
        _warn(f"{cause} Make them again.")
    return replace(adjustments, settings={})  # the settings are among the resumed run's flags


class StoredCalls:
    """Writes the calls to the run's folder. The methods raise OSError if a write fails."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._version: int | None = None
        self._next_s = 0.0

    def store(self, adjustments: Adjustments, *, at_once: bool = False) -> bool:
        """Returns False if the write was postponed. Writes are spaced out unless `at_once`, since
        a callback may call at every episode."""
        if not adjustments.version or adjustments.version == self._version:
            return True
        if (began_s := time.monotonic()) < self._next_s and not at_once:
            return False
        path = self._folder.path / CALLS
        try:
            if self._version is None:
                earlier, unstored = read_calls(path)
                if unstored or earlier.calls != adjustments.calls:  # the resume has dropped some
                    self._keep_old()
            write_calls(path, adjustments)
        finally:
            self._next_s = began_s + (time.monotonic() - began_s) / _WRITING_TIME_FRACTION
        self._version = adjustments.version
        return True

    def forget_failed(self, adjustments: Adjustments, error: str) -> str | None:
        """Drops the call that ended the run, and all later calls, so that a resume does not fail
        too. Returns a warning for the user, if a call was dropped."""
        for index, call in enumerate(adjustments.calls):
            if call.failure_note in error:
                self._keep_old()
                earlier = replace(adjustments, calls=adjustments.calls[:index])
                write_calls(self._folder.path / CALLS, earlier)
                return f"A resume repeats only the calls before the failed call of {call.method!r}."
        return None

    def _keep_old(self) -> None:
        if (path := self._folder.path / CALLS).exists():
            set_aside(path, _OLD_CALLS)


def _name_of(env: str) -> str:
    """Strips the module and the checksum, since moved or edited code still takes the same calls."""
    return env.partition("#")[0].rpartition(":")[2]


def _warn(text: str) -> None:
    warnings.warn(text, RingrlWarning, stacklevel=1)
