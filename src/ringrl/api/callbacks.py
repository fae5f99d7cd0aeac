"""Callbacks, which receive a run's events in the calling program and can steer the run."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringrl.api.run import HistoryKind
from ringrl.core.errors import RefusedError, RingrlError, unknown_name
from ringrl.core.events import RunEvent
from ringrl.core.schedules import over_steps
from ringrl.core.specs import RunSpec
from ringrl.core.user_code import pickled_arguments
from ringrl.core.user_code.loading import signature_of
from ringrl.protocol.adjustments import Adjustments, Call
from ringrl.protocol.link import Link
from ringrl.storage.calls_file import CALLS, read_calls
from ringrl.storage.history import read_history


class RunControl:
    """The object behind `event.run`. Each process applies a change between two steps or updates."""

    dir: Path

    def __init__(
        self, run_dir: Path, spec: RunSpec, objects: Mapping[str, Any], link: Link
    ) -> None:
        self.dir = run_dir
        self._spec, self._objects, self._link = spec, objects, link
        self._sent, _ = read_calls(run_dir / CALLS)  # A resumed run begins with its stored calls.

    def set(self, **settings: Any) -> None:
        """Changes settings of the algorithm. The change persists across restarts and resumes.

        Raises RefusedError if a setting cannot change during a run, or if its value is invalid.
        """
        # The import is lazy because it loads torch.
        from ringrl.agents.registry import find_algorithm

        config, env = self._spec.config, self._spec.env
        settings = over_steps({k: _plain(v) for k, v in settings.items()}, config.steps)
        with pickled_arguments.providing(self._objects):
            algorithm = find_algorithm(config.algo, config.set, env)
            for name in settings:
                if name not in algorithm.tunable:
                    raise _not_tunable(name, algorithm)
            changed = find_algorithm(config.algo, config.set | self._sent.settings | settings, env)
        for name in settings:
            if isinstance(parsed := getattr(changed, name), int | float | str):
                settings[name] = parsed
        self._send(Adjustments(self._sent.version + 1, settings))

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method on every training environment, and discards the results.

        The call is repeated on environments that are made later, even after a resume. The run fails
        if the method does not exist.
        """
        if not isinstance(method, str):
            raise RefusedError(f'event.run.call takes a name, such as "set_level", not {method!r}.')
        version = self._sent.version + 1
        self._send(Adjustments(version, calls=[Call.of(version, method, args, kwargs)]))

    def history(self, kind: HistoryKind = "episodes") -> dict[str, list[Any]]:
        """Works like `Run.history`. The episodes of the last two seconds may be missing."""
        return read_history(self.dir, kind)

    def _send(self, change: Adjustments) -> None:
        if self._link.fileno() < 0:
            raise RingrlError("This run has ended, so nothing in it can be changed.")
        self._sent = self._sent.merged(change)
        self._link.send(change)


@dataclass(frozen=True)
class Event(RunEvent):
    """The argument that a callback receives."""

    run: RunControl


Callback = Callable[[Event], object]
Callbacks = Callback | Sequence[Callback] | None


def checked_callbacks(given: Callbacks) -> list[Callback]:
    callbacks: list[Any] = [*given] if isinstance(given, list | tuple) else [given]
    for callback in (callbacks := [each for each in callbacks if each is not None]):
        if not _takes_an_event(callback):
            raise RefusedError(
                f"callback got {callback!r}, but takes a plain function of one argument, such as "
                "`def watch(event): ...`, or a list of those."
            )
    return callbacks


def asks_to_stop(result: object) -> bool:
    """Returns whether `result` is False, including NumPy's and torch's. None and 0 do not count."""
    return _plain(result) is False


def _takes_an_event(callback: Any) -> bool:
    # Calling a coroutine or generator function would not run its body.
    if inspect.iscoroutinefunction(callback) or inspect.isgeneratorfunction(callback):
        return False
    try:
        signature_of(callback).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some callables have no readable signature.
        pass
    return True


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _not_tunable(name: str, algorithm: Any) -> RefusedError:
    tunable = ", ".join(algorithm.tunable) or "nothing"
    cause = (
        f"{name} is fixed once the run has begun."
        if hasattr(algorithm, name)
        else unknown_name("setting", name, algorithm.tunable)
    )
    return RefusedError(f"{cause} In {type(algorithm).__name__}, event.run.set changes {tunable}.")
