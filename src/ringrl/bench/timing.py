"""Timing a loop."""

import ctypes
import time
from collections.abc import Callable


def calls_per_s(call: Callable[[], object], duration_s: float) -> float:
    """Measures the call rate, after one untimed call that warms the caches."""
    call()
    calls, began_s = 0, time.perf_counter()
    while (elapsed_s := time.perf_counter() - began_s) < duration_s or not calls:
        call()
        calls += 1
    return calls / elapsed_s


def calls_per_cpu_s(call: Callable[[], object], duration_s: float) -> float:
    """Measures the call rate in this thread's CPU time, which other processes hardly disturb."""
    call()
    calls, burst, began_s = 0, 1, time.thread_time()
    while (elapsed_s := time.thread_time() - began_s) < duration_s or not calls:
        for _ in range(burst):  # Reading this clock takes as long as the quickest calls.
            call()
        calls, burst = calls + burst, calls // 4 + 1
    return calls / elapsed_s


def cpu_time_s(pid: int) -> float:
    """Returns the CPU time of all of a process's threads, to the nanosecond."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)
