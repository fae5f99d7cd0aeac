"""Times a real-time environment's steps, and keeps the acting thread ahead of other work."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from ringrl.protocol.actor_report import StepTimes

_BUSIEST_FRACTION, _BUSY_WINDOW_S = 0.9, 0.5
"""A loop that computes for more than this fraction of so long gives its priority up. Its
environment does not sleep, so it would starve the learner and everything else on its core."""


class StepClock:
    def __init__(self) -> None:
        self.is_inside = False
        """Whether the environment's `step` or `reset` is running."""
        self._has_priority = False
        self._returned: tuple[float, float] | None = None
        self._began: tuple[float, float] | None = None
        """These two are pairs of the wall time and the thread's CPU time."""
        self._periods = self._calls = 0
        self._periods_s = self._worst_period_s = self._window_s = self._window_cpu_s = 0.0
        self._added_s = self._worst_added_s = self._worst_added_cpu_s = 0.0

    @property
    def period_s(self) -> float:
        return self._periods_s / max(self._periods, 1)

    def times(self) -> StepTimes:
        return StepTimes(
            period_s=self.period_s,
            worst_period_s=self._worst_period_s,
            added_s=self._added_s / max(self._calls, 1),
            worst_added_s=self._worst_added_s,
            worst_added_cpu_s=self._worst_added_cpu_s,
            has_priority=self._has_priority,
        )

    def take_priority(self) -> None:
        """Gives this thread the lowest real-time priority, if the system allows it and the user
        has not chosen one. Threads and processes that it starts do not inherit that."""
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_RR | os.SCHED_RESET_ON_FORK, os.sched_param(1))
            self._has_priority = os.sched_getparam(0).sched_priority > 0

    def timing(self, call: Callable[[Any], Any], *, is_step: bool) -> Callable[[Any], Any]:
        def timed(argument: Any) -> Any:
            now = time.monotonic(), time.thread_time()
            self._count(*now)
            self._began, self.is_inside = now if is_step else None, True
            try:
                return call(argument)
            finally:
                self._returned, self.is_inside = (time.monotonic(), time.thread_time()), False

        return timed

    def _count(self, now_s: float, cpu_s: float) -> None:
        if self._returned:
            added_s = now_s - self._returned[0]
            self._calls, self._added_s = self._calls + 1, self._added_s + added_s
            self._worst_added_s = max(self._worst_added_s, added_s)
            self._worst_added_cpu_s = max(self._worst_added_cpu_s, cpu_s - self._returned[1])
        if self._began:
            period_s = now_s - self._began[0]
            self._periods, self._periods_s = self._periods + 1, self._periods_s + period_s
            self._worst_period_s = max(self._worst_period_s, period_s)
            self._window_s += period_s
            self._window_cpu_s += cpu_s - self._began[1]
        if self._window_s >= _BUSY_WINDOW_S:
            if self._has_priority and self._window_cpu_s > _BUSIEST_FRACTION * self._window_s:
                ordinary = os.SCHED_OTHER | os.SCHED_RESET_ON_FORK
                os.sched_setscheduler(0, ordinary, os.sched_param(0))
                self._has_priority = False
            self._window_s = self._window_cpu_s = 0.0
