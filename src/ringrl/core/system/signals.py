"""SIGINT, SIGTERM and SIGHUP ask a run to save and stop. Only a second Ctrl-C ends it at once.

One request often arrives twice: `make`, `timeout` and `uv run` pass on a signal that their whole
process group got, and a closing terminal and its shell both send SIGHUP.
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ABANDON = signal.SIGQUIT
"""Ends a run without a checkpoint, as a second Ctrl-C does."""
_SAME_REQUEST_S = 1.0


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


class Terminated(SystemExit):
    """Raised for SIGTERM or SIGHUP in a user's program, which exits once its run has saved."""


class _Requests:
    def __init__(self) -> None:
        self._last_s: dict[int, float] = {}

    def has_come(self, number: int) -> bool:
        return number in self._last_s

    def is_new(self, number: int) -> bool:
        """Records a signal. Returns False if it only repeats a request that has just arrived."""
        now_s = time.monotonic()
        if now_s - self._last_s.get(number, -math.inf) < _SAME_REQUEST_S:
            return False
        self._last_s[number] = now_s
        return True


class StopSignals:
    """Handles stop signals in ringrl's own processes by raising Interrupted. See `deferred`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.has_checkpoint = False
        """Whether all that the run has learnt is saved, as the exit code of a stop promises."""
        self._is_deferring = False
        self._requests = _Requests()
        for number in (*STOP_SIGNALS, ABANDON):
            # Nohup ignores SIGHUP.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._handle)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside this block a stop signal only sets `received`. Interrupted is raised at its
        end."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        if self.received is not None:
            raise Interrupted(self.received)

    def _handle(self, number: int, _: object) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self._requests.has_come(number)
        is_first, self.received = self.received is None, self.received or number
        if not self._requests.is_new(number):
            return
        if is_second_ctrl_c or number == ABANDON or (is_first and not self._is_deferring):
            raise Interrupted(self.received)


@contextlib.contextmanager
def stop_requests() -> Iterator[None]:
    """Handles stop signals in a user's program while it has a run. Each Ctrl-C raises one
    KeyboardInterrupt, and the first SIGTERM or SIGHUP raises Terminated. The program's own handlers
    stay in place."""
    requests = _Requests()

    def handle(number: int, _: object) -> None:
        is_stopping = any(map(requests.has_come, STOP_SIGNALS))
        if requests.is_new(number) and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not is_stopping:
            raise Terminated(128 + number)

    defaults = {
        number: handler
        for number in STOP_SIGNALS
        if (handler := signal.getsignal(number)) in (signal.SIG_DFL, signal.default_int_handler)
        and threading.current_thread() is threading.main_thread()
    }
    for number in defaults:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in defaults.items():
            with contextlib.suppress(ValueError):  # the block was left from another thread
                if signal.getsignal(number) is handle:
                    signal.signal(number, handler)
